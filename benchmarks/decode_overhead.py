"""What the library adds to decoding, before and after a resume.

Decoding is bound by the CPU, and two things hide a cost of 2%. The CPU's speed can change by half
between two requests, so each of our servers decodes at the same time as a plain one, on one CPU.
And a process is up to 3% faster or slower than its like for as long as it lives, so there are many
such pairs, and the noise is worked out from how much they differ.
"""

import math
import os
import time
from statistics import mean, median, stdev

from benchmarks.bench import Bench, say, say_json
from benchmarks.cycles import ask_in_background, prompt, warm_up
from benchmarks.processes import Json, Server

PAIRS = 12
STUDENT_T = {3: 4.303, 12: 2.201}  # for 95% confidence, by the number of pairs
TOKENS = 8
PERIOD_S = 15  # no round starts later than this
ROUNDS_MIN = 3

Pair = dict[str, Server]
Samples = list[dict[str, float]]  # one pair's CPU seconds, by round and side


def race(pair: Pair, number: int, cpu: int) -> dict[str, float]:
    replies = {}
    for side in sorted(pair, reverse=number % 2 == 1):
        os.sched_setaffinity(pair[side].pid, {cpu})
        replies[side] = ask_in_background(pair[side], prompt(number), TOKENS)
    if len({reply.result()["digest"] for reply in replies.values()}) != 1:
        raise RuntimeError("the two servers' logits differ")
    return {side: reply.result()["cpu_seconds"] for side, reply in replies.items()}


def run_period(pairs: list[Pair]) -> list[Samples]:
    """The pairs take turns: time spent waiting for a shared GPU would dilute the library's cost."""
    cpus = sorted(os.sched_getaffinity(0))
    samples: list[Samples] = [[] for _ in pairs]
    deadline = time.monotonic() + PERIOD_S
    while (done := len(samples[0])) < ROUNDS_MIN or time.monotonic() < deadline:
        for index, pair in enumerate(pairs):
            samples[index].append(race(pair, done + index, cpus[-1 - done % len(cpus)]))
    for pair in pairs:
        os.sched_setaffinity(pair["ours"].pid, cpus)
    return samples


def log_ratios(period: list[Samples]) -> list[float]:
    return [median(math.log(each["ours"] / each["plain"]) for each in pair) for pair in period]


def estimate(logs: list[float]) -> Json:
    """`noise` is half of the 95% confidence interval."""
    return {
        "added": math.expm1(mean(logs)),
        "noise": STUDENT_T[len(logs)] * stdev(logs) / math.sqrt(len(logs)),
        "pairs": [math.expm1(each) for each in logs],
    }


def measure_period(result: Json, name: str, pairs: list[Pair]) -> list[float]:
    period = run_period(pairs)
    logs = log_ratios(period)
    rate = TOKENS / median(each["plain"] for pair in period for each in pair)
    result[name] = {**estimate(logs), "rounds": len(period[0]), "plain_tokens_per_s": rate}
    say_json(name, result[name])
    result[name]["cpu_seconds"] = period
    return logs


def decode(bench: Bench, result: Json) -> None:
    gpusnap = bench.gpusnap()

    def start(name: str, environment: dict[str, str]) -> Server:
        return bench.start_server(name, {**environment, "OMP_NUM_THREADS": "1"}, "--shape=narrow")

    pairs = [
        {"ours": start(f"ours-{n}", gpusnap.environment()), "plain": start(f"plain-{n}", {})}
        for n in range(PAIRS)
    ]
    warm_up(*bench.servers.values())
    say(f"{len(bench.servers)} servers are warm")
    before = measure_period(result, "fresh", pairs)
    for pair in pairs:
        gpusnap.suspend(pair["ours"].pid)
        gpusnap.resume(pair["ours"].pid)
    say("ours are suspended and resumed")
    after = measure_period(result, "resumed", pairs)
    result["resume_alone"] = estimate([b - a for a, b in zip(before, after, strict=True)])
    say_json("each against itself", result["resume_alone"])
