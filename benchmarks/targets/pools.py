"""A pool of servers that need more memory than their GPU has."""

import math
from statistics import median

from benchmarks import times
from benchmarks.processes import Json
from benchmarks.targets.rows import MIB, Finding, Row, identical, if_sound

CPU_SHARE_MAX = 0.001


def correctness(parts: Json) -> Finding:
    pool = parts["pool"]
    right, woke = (sum(each[key] for each in pool["requests"]) for key in ("identical", "woke"))
    count, held = len(pool["requests"]), pool["device_bytes"] / 1e9
    return f"{right} of {count}, of which {woke} woke a server; {held:.0f} GB", right == count


def latency(parts: Json) -> Finding:
    requests = parts["pool"]["requests"]
    seconds = sorted(each["wall_s"] for each in requests)
    slow = seconds[math.ceil(0.99 * len(seconds)) - 1]
    woken = median(each["wall_s"] for each in requests if each["woke"])
    figure = f"{slow:.3f} s (worst {seconds[-1]:.3f}; median of those that woke one {woken:.3f})"
    return if_sound(identical(requests), figure, slow < 1.5)


def peers_swap(parts: Json) -> Finding:
    suspend = median(cycle["suspend"]["wall_s"] for cycle in parts["peer"]["cycles"])
    return f"{suspend + times.resume_of(parts['peer']):.1f} s", True


def idle_memory(parts: Json) -> Finding:
    held = parts["pool"]["idle"]["device_bytes"] / MIB
    return f"{held:.1f} MiB each", held <= 10


def idle_cpu(parts: Json) -> Finding:
    library, others = (parts["pool"]["idle"]["cpu_shares"][key] for key in ("library", "others"))
    figure = f"{library:.4%} of a CPU; the program and the driver {others:.4%}"
    return figure, library + others <= CPU_SHARE_MAX


ROWS = [
    Row("Replies of a pool", "all correct", correctness),
    Row("Their 99th percentile", "< 1.5 s", latency),
    Row("The peer's suspend and resume to a reply", None, peers_swap),
    Row("GPU memory of an idle pool", "<= 10 MiB each", idle_memory),
    Row("Its busiest member's CPU", f"<= {CPU_SHARE_MAX:.1%}", idle_cpu),
]
