"""The pauses that a serving process sees, as heartbeat.c measures them from inside it."""

import itertools
import json
import random
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks.bench import Bench, say, say_json
from benchmarks.cycles import REPLY_TOKENS, prompt
from benchmarks.gpusnap import Gpusnap
from benchmarks.processes import TIMEOUT_S, Json, Server

SNAPSHOTS = 10
PROMPTS = 4
AFTERMATH_S = 0.1, 0.2  # watched after a command; it varies, so that requests are met at any point


def socket_path(bench: Bench) -> Path:
    return bench.disk / "heartbeat"


def with_heartbeat(bench: Bench, environment: dict[str, str]) -> dict[str, str]:
    preloaded = f"{environment['LD_PRELOAD']}:{bench.build / 'benchmarks/libheartbeat.so'}"
    return {**environment, "LD_PRELOAD": preloaded, "HEARTBEAT_SOCKET": str(socket_path(bench))}


class Heartbeat:
    """It beats for as long as this is open."""

    def __init__(self, path: Path):
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(TIMEOUT_S)
        self._socket.connect(str(path))
        self._answers = self._socket.makefile()

    def gaps(self) -> Json:
        """Since the last call."""
        self._socket.sendall(b"?")
        gaps: Json = json.loads(self._answers.readline())
        if not gaps.pop("intercepted"):
            raise RuntimeError("the beats did not pass through the library")
        return gaps

    def close(self) -> None:
        self._answers.close()
        self._socket.close()


@contextmanager
def traffic(server: Server, expected: dict[str, str], replies: list[Json]) -> Iterator[None]:
    """Keeps the server decoding the prompts in `expected`, which gives their digests."""
    stop = threading.Event()

    def ask() -> None:
        for text in itertools.cycle(expected):
            reply = server.generate(text, REPLY_TOKENS)
            identical = reply["digest"] == expected[text]
            replies.append({"seconds": reply["seconds"], "identical": identical})
            if stop.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            yield
        finally:
            stop.set()
        asking.result()


def watch_snapshot(heart: Heartbeat, gpusnap: Gpusnap, pid: int) -> Json:
    heart.gaps()
    start = time.perf_counter()
    report = gpusnap.snapctl("snapshot", pid, "--store", gpusnap.store)
    time.sleep(random.uniform(*AFTERMATH_S))
    return {**heart.gaps(), "watched_s": time.perf_counter() - start, "snapshot": report}


def watch_suspend(heart: Heartbeat, gpusnap: Gpusnap, pid: int) -> Json:
    """The longest gap spans the suspension, so it starts when the program was stopped."""
    heart.gaps()
    report = gpusnap.suspend(pid, "--store", gpusnap.store)
    suspended_at = time.monotonic()
    gpusnap.resume(pid)
    return {"stopped_s": suspended_at - heart.gaps()["longest_from_s"], "suspend": report}


def watch_later_snapshots(heart: Heartbeat, gpusnap: Gpusnap, pid: int, result: Json) -> None:
    """Each is followed by a control: as long a time with no snapshot."""
    result["base"] = watch_snapshot(heart, gpusnap, pid)
    result["later"], result["controls"] = [], []
    for number in range(SNAPSHOTS):
        seen = watch_snapshot(heart, gpusnap, pid)
        time.sleep(seen["watched_s"])
        control = heart.gaps()
        result["later"].append(seen)
        result["controls"].append(control)
        say(
            f"snapshot {number + 1}: pause {seen['longest_s'] * 1e3:.1f} ms, "
            f"stall_s {seen['snapshot']['stall_s'] * 1e3:.1f} ms, "
            f"control {control['longest_s'] * 1e3:.1f} ms"
        )
    say_json("the worst", max(result["later"], key=lambda each: each["longest_s"]))


def measure(bench: Bench, result: Json) -> None:
    """The plain server answers beforehand, so that it takes none of the GPU's time."""
    server, plain = bench.running(), bench.servers["plain"]
    texts = [prompt(3000 + number) for number in range(PROMPTS)]
    expected = {text: plain.generate(text, REPLY_TOKENS)["digest"] for text in texts}
    replies = result["replies"] = []

    with closing(Heartbeat(socket_path(bench))) as heart:
        heart.gaps()  # waits until its kernel is loaded
        with traffic(server, expected, replies):
            watch_later_snapshots(heart, bench.gpusnap(), server.pid, result)
            with bench.empty_store() as gpusnap:
                result["first"] = watch_snapshot(heart, gpusnap, server.pid)
            say_json("into an empty store", result["first"])
            with bench.empty_store() as gpusnap:
                result["busy"] = watch_suspend(heart, gpusnap, server.pid)
            say_json("a suspend into an empty store", result["busy"])
    result["identical"] = all(reply["identical"] for reply in replies)
    say(f"{len(replies)} replies, " + ("identical" if result["identical"] else "DIFFERENT"))
