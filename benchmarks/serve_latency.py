"""`snapctl serve`: a burst at a server that is down, and what it adds to a request once warm."""

import http.client
import json
import shutil
import socket
import time
from contextlib import ExitStack, closing
from statistics import median, quantiles
from urllib.parse import urlencode

from benchmarks import dump_restore
from benchmarks.bench import Bench, say_json
from benchmarks.cycles import prompt
from benchmarks.processes import LISTENING, TIMEOUT_S, Job, Json

BURST = 100
TOKENS = 1
PAIRS = 500
CHEAP = "/nothing"  # the server answers it without the GPU


def connect(address: str) -> socket.socket:
    host, port = address.rsplit(":", 1)
    return socket.create_connection((host, int(port)), TIMEOUT_S)


def send(connection: socket.socket, path: str) -> None:
    connection.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())


def receive(connection: socket.socket) -> Json:
    with closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        reply: Json = json.load(response)
        return reply


def ask(address: str, path: str) -> Json:
    with connect(address) as connection:
        send(connection, path)
        return receive(connection)


def burst(front: str, health: str, expected: list[str], result: Json) -> None:
    """Each connection asks something else, so that a reply on the wrong one shows."""
    result["state_before"] = ask(health, "/")["state"]
    with ExitStack() as closer:
        start = time.perf_counter()
        connections = [closer.enter_context(connect(front)) for _ in expected]
        for number, connection in enumerate(connections):
            send(connection, "/generate?" + urlencode({"prompt": prompt(number), "tokens": TOKENS}))
        result |= {"connections": len(connections), "correct": 0, "failures": []}
        result["queued"] = ask(health, "/")["queued"]
        for connection, digest in zip(connections, expected, strict=True):
            try:
                result["correct"] += receive(connection).get("digest") == digest
            except (ConnectionError, http.client.HTTPException) as error:
                result["failures"].append(repr(error))
            result.setdefault("first_reply_s", time.perf_counter() - start)
        result["last_reply_s"] = time.perf_counter() - start
    result["restores"] = ask(health, "/")["restores"]


def latencies(front: str, back: str) -> Json:
    """Each request makes a new connection. The two ways take turns to go first."""
    samples: dict[str, list[float]] = {"through": [], "direct": []}
    ways = [("through", front), ("direct", back)]
    replies = set()
    for _ in range(PAIRS):
        ways.reverse()
        for way, address in ways:
            start = time.perf_counter()
            reply = ask(address, CHEAP)
            samples[way].append(time.perf_counter() - start)
            replies.add(json.dumps(reply))
    figures = {f"{way}_s": median(each_s) for way, each_s in samples.items()}
    figures |= {f"{way}_p99_s": quantiles(each_s, n=100)[-1] for way, each_s in samples.items()}
    return {**figures, "pairs": PAIRS, "identical": len(replies) == 1}


def measure(bench: Bench, result: Json) -> None:
    gpusnap, ours, plain = bench.gpusnap(), bench.servers["ours"], bench.servers["plain"]
    if ours.process.poll() is None:
        dump_restore.dump(bench, {})
    back = ours.await_output(LISTENING)[1]
    expected = [plain.generate(prompt(number), TOKENS)["digest"] for number in range(BURST)]
    command = [gpusnap.program, "serve", "latest", "--store", gpusnap.store]
    options = ["--listen=0", "--health=0", "--to", back]
    try:
        with closing(bench.adopt(Job([*command, *options], bench.log("serve"), {}))) as serve:
            front = serve.await_output(r"^Serving .* on (\S+),", TIMEOUT_S)[1]
            health = serve.await_output(r"^Answering .* on (\S+)\n", TIMEOUT_S)[1]
            burst(front, health, expected, result.setdefault("burst", {}))
            say_json("burst", result["burst"])
            if not result["burst"]["restores"]:
                raise RuntimeError("serve restored nothing")
            result["warm"] = latencies(front, back)
            say_json("warm", result["warm"])
            start = time.perf_counter()
            serve.process.terminate()
            if status := serve.process.wait(TIMEOUT_S):
                raise RuntimeError(f"serve ended with {status}")
            result["stop_s"] = time.perf_counter() - start
    finally:
        shutil.rmtree(gpusnap.store, ignore_errors=True)
