"""Suspends, resumes and snapshots of vLLM, and its own sleep mode measured by the same code."""

import itertools
import random
import time
from dataclasses import dataclass

from benchmarks.bench import Bench, say_json
from benchmarks.cycles import Suspender
from benchmarks.engines import PROMPTS, Engine
from benchmarks.gpusnap import Gpusnap
from benchmarks.processes import Json
from benchmarks.suspend_resume import WithOptions

CYCLES = 5
SNAPSHOTS = 3
REQUESTS = 200
LONGEST_PROMPT = 1024  # twice the largest batch for which vLLM has a graph
MOST_PROMPTS = 64
BATCHES = 4
BATCH_TOKENS = 128
SWAPS = 6
SWAP_PAUSE_S = 1.1  # a member that is wanted again sooner is taken to be only pausing


@dataclass(frozen=True)
class SleepMode:
    server: Engine

    def _timed(self, path: str) -> Json:
        start = time.perf_counter()
        self.server.ask(path, {})
        return {"wall_s": time.perf_counter() - start}

    def suspend(self, pid: int) -> Json:
        return self._timed("/sleep?level=1")

    def resume(self, pid: int) -> Json:
        return self._timed("/wake_up")


def cycles(tool: Suspender, pid: int, server: Engine, expected: list[Json]) -> list[Json]:
    samples = []
    for _ in range(CYCLES):
        cycle: Json = {"suspend": tool.suspend(pid)}
        start = time.perf_counter()
        cycle["resume"] = tool.resume(pid)
        server.logprobs(PROMPTS[0], 1)
        cycle["first_reply_s"] = time.perf_counter() - start
        samples.append(cycle | {"identical": server.answers() == expected})
    say_json("cycles", samples)
    return samples


def request_times(server: Engine, seed: int) -> list[float]:
    """The sizes are the same for every seed, and the words are not, so no prefix is cached."""
    sizes, words = random.Random(0), random.Random(seed)
    times = []
    for number in range(REQUESTS):
        count = round(MOST_PROMPTS ** sizes.random()) if number % 4 == 3 else 1
        length = max(1, round(LONGEST_PROMPT ** sizes.random()) // count)
        prompts = [words.choices(range(10, 30000), k=length) for _ in range(count)]
        start = time.perf_counter()
        server.ask("/v1/completions", server.completion("", 2) | {"prompt": prompts})
        times.append(time.perf_counter() - start)
    return times


def tokens_per_second(server: Engine) -> list[float]:
    """Of batches whose prompts are too short for the prefix cache. The first only warms up."""
    prompts = [[10 + number, 500 + number] for number in range(MOST_PROMPTS)]
    rates = []
    for _ in range(1 + BATCHES):
        start = time.perf_counter()
        server.ask("/v1/completions", server.completion("", BATCH_TOKENS) | {"prompt": prompts})
        rates.append(MOST_PROMPTS * BATCH_TOKENS / (time.perf_counter() - start))
    return rates[1:]


def swaps(members: list[tuple[Engine, list[Json]]]) -> list[Json]:
    """Each member comes with its answers. The last is awake, and leaves no room for another."""
    samples = []
    for server, expected in itertools.islice(itertools.cycle(members), SWAPS):
        time.sleep(SWAP_PAUSE_S)
        wakes, start = server.output().count("woken by"), time.perf_counter()
        server.logprobs(PROMPTS[0], 1)
        seconds = time.perf_counter() - start
        samples.append({"first_reply_s": seconds, "identical": server.answers() == expected})
        if server.output().count("woken by") == wakes:
            raise RuntimeError("both servers were awake at once")
    say_json("swaps", samples)
    return samples


def measure(bench: Bench, pid: int, server: Engine, expected: list[Json]) -> Json:
    """The first suspend meets an empty store. The requests come last, as they fill the KV cache."""
    result: Json = {}
    with bench.empty_store() as gpusnap:
        for engine in "replay", "memory":
            tool = WithOptions(gpusnap, ("--store", gpusnap.store, "--engine", engine))
            result[engine] = cycles(tool, pid, server, expected)
        result["snapshots"] = [snapshot(gpusnap, pid, server) for _ in range(SNAPSHOTS)]
        say_json("snapshots", result["snapshots"])
        request_times(server, 1)
        gpusnap.suspend(pid, "--store", gpusnap.store)
        gpusnap.resume(pid)
        result["request_s"] = request_times(server, 2)
    return result


def snapshot(gpusnap: Gpusnap, pid: int, server: Engine) -> Json:
    server.answers()
    return gpusnap.snapctl("snapshot", pid, "--store", gpusnap.store)
