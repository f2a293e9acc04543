"""A pool of servers that need more memory than their GPU has."""

import math
from statistics import median

from benchmarks.figures import times
from benchmarks.figures.rows import MIB, Row, identical, if_sound
from benchmarks.processes import Json


def correctness(parts: Json) -> str:
    pool = parts["pool"]
    right, woke = (sum(each[key] for each in pool["requests"]) for key in ("identical", "woke"))
    count, held = len(pool["requests"]), pool["device_bytes"] / 1e9
    figure = f"{right} of {count}, of which {woke} woke a server; {held:.0f} GB"
    return if_sound(right == count, figure)


def latency(parts: Json) -> str:
    requests = parts["pool"]["requests"]
    seconds = sorted(each["wall_s"] for each in requests)
    slow = seconds[math.ceil(0.99 * len(seconds)) - 1]
    woken = median(each["wall_s"] for each in requests if each["woke"])
    figure = f"{slow:.3f} s (worst {seconds[-1]:.3f}; median of those that woke one {woken:.3f})"
    return if_sound(identical(requests), figure)


def peers_swap(parts: Json) -> str:
    suspend = median(cycle["suspend"]["wall_s"] for cycle in parts["peer"]["cycles"])
    return f"{suspend + times.resume_of(parts['peer']):.1f} s"


def idle_memory(parts: Json) -> str:
    held = parts["pool"]["idle"]["device_bytes"] / MIB
    return f"{held:.1f} MiB each"


def idle_cpu(parts: Json) -> str:
    library, others = (parts["pool"]["idle"]["cpu_shares"][key] for key in ("library", "others"))
    return f"{library:.4%} of a CPU; the program and the driver {others:.4%}"


ROWS = [
    Row("Replies of a pool", correctness),
    Row("Their 99th percentile", latency),
    Row("The peer's suspend and resume to a reply", peers_swap),
    Row("GPU memory of an idle pool", idle_memory),
    Row("Its busiest member's CPU", idle_cpu),
]
