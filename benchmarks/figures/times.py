"""The headline times, ours and then the peer's."""

from collections.abc import Callable
from statistics import median

from benchmarks.processes import Json

Pair = tuple[float, float]


def idle_cycles(part: Json) -> list[Json]:
    return [cycle for cycle in part["cycles"] if "first_reply_s" in cycle]


def of_cycles(parts: Json, times: Callable[[list[Json]], list[float]]) -> Pair:
    """Medians over the cycles that found the server idle."""
    ours, peer = (median(times(idle_cycles(parts[name]))) for name in ("cycles", "peer"))
    return ours, peer


def first_suspend(parts: Json) -> Pair:
    return of_cycles(parts, lambda cycles: [cycles[0]["suspend"]["wall_s"]])


def later_suspend(parts: Json) -> Pair:
    return of_cycles(parts, lambda cycles: [cycle["suspend"]["wall_s"] for cycle in cycles[1:]])


def best_load(part: Json) -> float:
    return min(float(each["first_reply_s"]) for each in part["loads"])


def resume_of(part: Json) -> float:
    return median(float(cycle["first_reply_s"]) for cycle in idle_cycles(part))


def resume(parts: Json) -> Pair:
    return resume_of(parts["cycles"]), resume_of(parts["peer"])


def first_resume(parts: Json) -> Pair:
    return of_cycles(parts, lambda cycles: [cycles[0]["first_reply_s"]])


def first_dump(parts: Json) -> Pair:
    return parts["dump"]["wall_s"], parts["peer-criu"]["dump"]["wall_s"]


def reply_times(part: Json) -> list[float]:
    return [each["first_reply_s"] for each in part["restores"]]


def restore(parts: Json) -> Pair:
    """Our median, and the peer's best."""
    return median(reply_times(parts["restore"])), sorted(reply_times(parts["peer-criu"]))[0]
