"""Real inference servers, which speak OpenAI's protocol, and the states to dump them in."""

import http.client
import json
import re
import socket
import sys
import threading
import time
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path

from benchmarks.gpusnap import Gpusnap
from benchmarks.processes import ROOT, TIMEOUT_S, Command, Job, Json, run_timed, wait_for

START_TIMEOUT_S = 600
STREAMS = 64

# vLLM caches no prefix of the first, and several blocks of the second.
PROMPTS = [" ".join(f"t{10 + 7 * n * size % 997}" for n in range(size)) for size in (5, 100)]
AWAKE = ["fresh", "streaming", "used"]
SLEEP_MODE = {"VLLM_SERVER_DEV_MODE": "1"}


def write_model(shape: str, folder: Path) -> Path:
    if status := run_timed([sys.executable, "-m", "benchmarks.models", shape, folder], cwd=ROOT)[0]:
        raise RuntimeError(f"writing the model ended with {status}")
    return folder


def free_port() -> int:
    """Below the ephemeral ones, which a client could take while the server is dumped."""
    for port in range(20000 + time.monotonic_ns() // 1000 % 10000, 32768):
        with suppress(OSError), socket.create_server(("", port)):
            return port
    raise RuntimeError("no port is free")


class Engine(Job):
    """Once it is dumped, requests go to its copy, which has its port."""

    def __init__(self, command: Command, log: Path, environment: dict[str, str], model: str = ""):
        self.port, self.model = free_port(), model
        self.health = f"localhost:{self.port}/health"
        self.headers = {"Content-Type": "application/json"}
        self.started = time.perf_counter()
        super().__init__([*command, "--port", self.port], log, environment)

    @contextmanager
    def request(self, path: str, body: Json | None = None) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, 4 * TIMEOUT_S)) as link:
            if body is None:
                link.request("GET", path)
            else:
                link.request("POST", path, json.dumps(body), self.headers)
            response = link.getresponse()
            if response.status != http.HTTPStatus.OK:
                raise ConnectionError(f"{path} answered {response.status}: {response.read()!r}")
            yield response

    def ask(self, path: str, body: Json | None = None) -> str:
        with self.request(path, body) as response:
            return response.read().decode()

    def await_health(self, path: str = "/health") -> None:
        def is_healthy() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(self.describe())
            with suppress(ConnectionError):
                return self.ask(path) is not None
            return False

        wait_for(is_healthy, f"{self.log.stem} to start", START_TIMEOUT_S)

    def completion(self, prompt: str, tokens: int) -> Json:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return {**body, "model": self.model}

    def logprobs(self, prompt: str, tokens: int) -> Json:
        reply = self.ask("/v1/completions", self.completion(prompt, tokens) | {"logprobs": 5})
        logprobs: Json = json.loads(reply)["choices"][0]["logprobs"]
        return logprobs

    def answers(self) -> list[Json]:
        """Each prompt goes twice, since a cached prefix is rounded otherwise than a fresh one."""
        answers = [[self.logprobs(prompt, 8) for _ in range(2)][-1] for prompt in PROMPTS]
        if answers[0] == answers[1]:
            raise RuntimeError(f"different prompts got the same answer: {answers[0]}")
        return answers

    def stream(self, prompt: str, begun: threading.Event) -> None:
        with self.request("/v1/completions", self.completion(prompt, 256) | {"stream": True}) as r:
            lines = [r.readline()]
            begun.set()
            lines += r.readlines()
        text = b"".join(lines).decode()
        if not re.search(r'"finish_reason": ?"length"', text) or "[DONE]" not in text:
            raise RuntimeError(f"a stream was cut short: {text[-300:]}")

    @contextmanager
    def traffic(self) -> Iterator[None]:
        """Keeps 64 streaming requests going until the end of the block. Raises if one fails."""
        over, begun = threading.Event(), [threading.Event() for _ in range(STREAMS)]

        def client(number: int) -> None:
            while not over.is_set():
                self.stream(f"t{number + 3} t{number + 500}", begun[number])

        with ThreadPoolExecutor(STREAMS) as pool:
            clients = [pool.submit(client, number) for number in range(STREAMS)]
            try:
                wait_for(lambda: all(each.is_set() for each in begun), "the streams to begin")
                yield
            finally:
                over.set()
            for each in clients:
                each.result()

    def requests_running(self) -> float:
        """vLLM's own count."""
        counts = re.findall(
            r"^vllm:num_requests_(?:running|waiting)\{.* (\S+)$", self.ask("/metrics"), re.M
        )
        return sum(map(float, counts))


def start_vllm(
    model: Path, log: Path, *options: object, through: Command = (), **environment: str
) -> Engine:
    return Engine([*through, "vllm", "serve", model, *options], log, environment, str(model))


def dump_running(gpusnap: Gpusnap, server: Engine, tag: str, *options: object) -> Json:
    words = "dump", server.pid, "--tag", tag, "--store", gpusnap.store, "--leave-running"
    return gpusnap.snapctl(*words, *options, timeout_s=START_TIMEOUT_S)


def dump_when_ready(gpusnap: Gpusnap, server: Engine) -> Json:
    ready = "--when-ready", server.health, "--timeout", START_TIMEOUT_S
    return dump_running(gpusnap, server, "fresh", *ready)


def dump_in_each_state(gpusnap: Gpusnap, server: Engine, states: Container[str]) -> Json:
    """Dumps a vLLM that has just been started, under a tag for each state, and ends it. Gives the
    reports, and its answers as `expected`. `asleep` takes a server with its sleep mode enabled."""
    result: Json = {}

    def dump(state: str) -> None:
        if state in states:
            result[state] = dump_running(gpusnap, server, state)

    with closing(server):
        if "fresh" in states:
            result["fresh"] = dump_when_ready(gpusnap, server)
        server.await_health()
        result["expected"] = server.answers()
        with server.traffic():
            wait_for(server.requests_running, "requests to be in flight")
            dump("streaming")
        wait_for(lambda: not server.requests_running(), "the server to fall idle")
        if server.answers() != result["expected"]:
            raise RuntimeError("the original's answers have changed")
        dump("used")
        if "asleep" in states:
            server.ask("/sleep?level=1", {})
            result["asleep"] = gpusnap.dump(server, "--tag", "asleep")
    return result


def try_copy(
    restore: AbstractContextManager[Json],
    server: Engine,
    expected: list[Json],
    asleep: bool = False,
) -> Json:
    start = time.perf_counter()
    with restore as report:
        if asleep:
            server.ask("/wake_up", {})
        server.logprobs(PROMPTS[0], 1)
        report["first_reply_s"] = time.perf_counter() - start
        wait_for(lambda: not server.requests_running(), "the copy to fall idle")
        return report | {"identical": server.answers() == expected}
