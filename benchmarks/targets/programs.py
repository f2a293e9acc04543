"""Programs other than the server: the corpus and JAX."""

from collections import Counter
from collections.abc import Callable
from statistics import median

from benchmarks.processes import Json
from benchmarks.targets.rows import Finding, Row

CORPUS_MIN = 30


def columns(parts: Json, side: str) -> list[Json]:
    """Of the programs whose libraries are installed."""
    trials = parts["corpus"]["trials"].values()
    return [trial[side] for trial in trials if trial["ours"]["verdict"] != "not installed"]


def tally(parts: Json, side: str) -> Finding:
    verdicts = Counter(column["verdict"] for column in columns(parts, side))
    figure = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    if verdicts["DIFFERENT"] or verdicts["failed"]:
        return figure, False
    return figure, verdicts["identical"] + verdicts[
        "refused"
    ] == verdicts.total() >= CORPUS_MIN or None


def corpus(parts: Json) -> Finding:
    figure, met = tally(parts, "ours")
    return f"{figure} (peer {tally(parts, 'peer')[0]})", met


def corpus_by_replay(parts: Json) -> Finding:
    ours = columns(parts, "ours")
    replayed = sum(c["verdict"] == "identical" and c["engines"] == ["replay"] for c in ours)
    figure = f"{replayed / len(ours):.0%} ({replayed} of {len(ours)})"
    return figure, replayed >= 0.8 * len(ours) if len(ours) >= CORPUS_MIN else None


def preallocated(
    parts: Json, find: Callable[[list[Json]], float], unit: str, most: float
) -> Finding:
    """Against the same program without preallocation, which has only the non-zero bytes."""
    ours, lean = (parts["jax"][name] for name in ("preallocated", "on-demand"))
    figure = f"{find(ours) / find(lean):.2f}x ({find(ours):.3f} {unit}; without {find(lean):.3f})"
    if not all(cycle["identical"] for cycle in ours + lean):
        return f"{figure}, but WRONG", False
    if ours[0]["suspend"]["device_bytes"] < 2 * lean[0]["suspend"]["device_bytes"]:
        return f"{figure}, but little was preallocated", None
    return figure, find(ours) <= most * find(lean)


def jax_suspend(parts: Json) -> Finding:
    return preallocated(parts, lambda cycles: cycles[0]["suspend"]["wall_s"], "s", 1.5)


def jax_resume(parts: Json) -> Finding:
    return preallocated(parts, median_resume, "s", 1.5)


def jax_stored(parts: Json) -> Finding:
    return preallocated(parts, lambda cycles: cycles[0]["suspend"]["stored_bytes"] / 1e9, "GB", 1.1)


def median_resume(cycles: list[Json]) -> float:
    return median(float(cycle["resume"]["wall_s"]) for cycle in cycles)


ROWS = [
    Row("The corpus through suspend and resume", "identical or refused", corpus),
    Row("The same, by replay", ">= 80%", corpus_by_replay),
    Row("The corpus through dump and restore", "identical or refused", lambda p: tally(p, "dump")),
    Row("First suspend of JAX, preallocated", "<= 1.5x without", jax_suspend),
    Row("Its resume", "<= 1.5x without", jax_resume),
    Row("What it stores", "<= 1.1x without", jax_stored),
]
