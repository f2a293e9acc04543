"""A server's dumps and restores, beside its cold start and the peer with CRIU."""

import shutil
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from functools import partial

from benchmarks.bench import Bench, resident_bytes, say, say_json
from benchmarks.cycles import REPLY_TOKENS, prompt
from benchmarks.gpusnap import folder_bytes
from benchmarks.peer import PeerWithCriu
from benchmarks.processes import LISTENING, START_TIMEOUT_S, Job, Json, Server, example

RESTORES = 20
FAILURES_MAX = 3
PEER_RESTORES = 2
REQUESTS_BETWEEN_DUMPS = 10
CHECKED_TOKENS = (1, 4)  # the first reply is the timed one

Restore = Callable[[], AbstractContextManager[Json]]


def digests(server: Server, number: int) -> list[str]:
    return [server.generate(prompt(number), tokens)["digest"] for tokens in CHECKED_TOKENS]


def time_restore(restore: Restore, server: Server, number: int, expected: list[str]) -> Json:
    start = time.perf_counter()
    with restore() as report:
        replies = [server.generate(prompt(number), CHECKED_TOKENS[0])]
        report["first_reply_s"] = time.perf_counter() - start
        replies.append(server.generate(prompt(number), CHECKED_TOKENS[1]))
    report["identical"] = [reply["digest"] for reply in replies] == expected
    say_restore(number, report)
    return report


def say_restore(number: int, report: Json) -> None:
    times = f"{report['wall_s']:.3f} s, reply at {report['first_reply_s']:.3f} s"
    verdict = "identical" if report["identical"] else "DIFFERENT"
    say_json(f"restore {number + 1}: {times}, {verdict}", report["phases"])


def save_weights(bench: Bench) -> None:
    command = example("serve.py", "--shape", bench.shape, "--save", bench.tmpfs / "weights")
    if status := bench.adopt(Job(command, bench.log("save"), {})).process.wait(START_TIMEOUT_S):
        raise RuntimeError(f"saving the weights ended with {status}")


def cold(bench: Bench, result: Json) -> None:
    """Without the library. The program that saved the weights has warmed the page cache."""
    weights = bench.tmpfs / "weights"
    result["weights_bytes"] = folder_bytes(weights)
    try:
        start = time.perf_counter()
        with closing(bench.start_server("cold", {}, "--load", weights)) as server:
            server.await_output(LISTENING)
            result["listening_s"] = time.perf_counter() - start
            server.generate(prompt(0), CHECKED_TOKENS[0])
            result["first_reply_s"] = time.perf_counter() - start
            result["resident_bytes"] = resident_bytes(server)
    finally:
        shutil.rmtree(weights, ignore_errors=True)
    say_json("cold start", result)


def dump(bench: Bench, result: Json) -> None:
    result |= bench.gpusnap().dump(bench.running())
    say_json("dump", result)


def restore(bench: Bench, result: Json) -> None:
    gpusnap, ours, plain = bench.gpusnap(), bench.servers["ours"], bench.servers["plain"]
    if ours.process.poll() is None:
        dump(bench, {})
    restores, failures = result["restores"], result["failures"] = [], []
    for number in range(RESTORES):
        try:
            expected = digests(plain, number)
            restores.append(
                time_restore(partial(gpusnap.restored, "latest"), ours, number, expected)
            )
        except Exception as error:
            failures.append(repr(error))
            say(f"restore {number + 1} FAILED: {error}")
            if len(failures) == FAILURES_MAX:
                raise


def redump(bench: Bench, result: Json) -> None:
    """The store's growth is measured here, so that it does not rest on snapctl's own count."""
    gpusnap, server = bench.gpusnap("second"), bench.running("second")

    def dump_and_go_on(name: str) -> None:
        before = folder_bytes(gpusnap.store)
        report = gpusnap.snapctl("dump", server.pid, "--leave-running")
        result[name] = {**report, "growth_bytes": folder_bytes(gpusnap.store) - before}
        say_json(f"{name} dump", result[name])

    dump_and_go_on("first")
    for number in range(REQUESTS_BETWEEN_DUMPS):
        server.generate(prompt(2000 + number), REPLY_TOKENS)
    dump_and_go_on("second")
    result["identical"] = digests(server, 0) == digests(bench.servers["plain"], 0)
    shutil.rmtree(gpusnap.store, ignore_errors=True)


def peer(bench: Bench, result: Json) -> None:
    server, tool = bench.servers["plain"], PeerWithCriu(bench.tmpfs / "peer-images")
    expected = [digests(server, number) for number in range(PEER_RESTORES)]
    result["dump"] = tool.dump(server)
    say_json("dump", result["dump"])
    result["restores"] = []
    for number in range(PEER_RESTORES):
        result["restores"].append(time_restore(tool.restored, server, number, expected[number]))
