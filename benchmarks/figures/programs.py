"""Programs other than the server: the corpus and JAX."""

from collections import Counter
from collections.abc import Callable
from statistics import median

from benchmarks.figures.rows import Row, identical, if_sound
from benchmarks.processes import Json


def columns(parts: Json, side: str) -> list[Json]:
    """Of the programs whose libraries are installed."""
    trials = parts["corpus"]["trials"].values()
    return [trial[side] for trial in trials if trial["ours"]["verdict"] != "not installed"]


def tally(parts: Json, side: str) -> str:
    verdicts = Counter(column["verdict"] for column in columns(parts, side))
    figure = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    is_sound = side == "peer" or not (verdicts["DIFFERENT"] or verdicts["failed"])
    return if_sound(is_sound, figure)


def corpus(parts: Json) -> str:
    return f"{tally(parts, 'ours')} (peer {tally(parts, 'peer')})"


def corpus_by_replay(parts: Json) -> str:
    ours = columns(parts, "ours")
    replayed = sum(c["verdict"] == "identical" and c["engines"] == ["replay"] for c in ours)
    return f"{replayed / len(ours):.0%} ({replayed} of {len(ours)})"


def preallocated(parts: Json, find: Callable[[list[Json]], float], unit: str) -> str:
    """Against the same program without preallocation, which has only the non-zero bytes."""
    ours, lean = (parts["jax"][name] for name in ("preallocated", "on-demand"))
    figure = f"{find(ours) / find(lean):.2f}x ({find(ours):.3f} {unit}; without {find(lean):.3f})"
    if ours[0]["suspend"]["device_bytes"] < 2 * lean[0]["suspend"]["device_bytes"]:
        figure += ", but little was preallocated"
    return if_sound(identical(ours + lean), figure)


def jax_suspend(parts: Json) -> str:
    return preallocated(parts, lambda cycles: cycles[0]["suspend"]["wall_s"], "s")


def jax_resume(parts: Json) -> str:
    return preallocated(parts, median_resume, "s")


def jax_stored(parts: Json) -> str:
    return preallocated(parts, lambda cycles: cycles[0]["suspend"]["stored_bytes"] / 1e9, "GB")


def median_resume(cycles: list[Json]) -> float:
    return median(float(cycle["resume"]["wall_s"]) for cycle in cycles)


ROWS = [
    Row("The corpus through suspend and resume", corpus),
    Row("The same, by replay", corpus_by_replay),
    Row("The corpus through dump and restore", lambda p: tally(p, "dump")),
    Row("First suspend of JAX, preallocated", jax_suspend),
    Row("Its resume", jax_resume),
    Row("What it stores", jax_stored),
]
