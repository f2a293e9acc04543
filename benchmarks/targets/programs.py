"""Programs other than the server: the corpus, JAX, and the server that is shaped like vLLM."""

from collections.abc import Callable
from statistics import median

from benchmarks.processes import Json
from benchmarks.targets.rows import Finding, Row
from benchmarks.vllm_shaped import STATES

CORPUS_MIN = 30


def identical_in(parts: Json, side: str) -> list[Json]:
    columns = [trial[side] for trial in parts["corpus"]["trials"].values()]
    return [column for column in columns if column["verdict"] == "identical"]


def corpus(parts: Json) -> Finding:
    trials, good = parts["corpus"]["trials"].values(), len(identical_in(parts, "ours"))
    ours, peer = (
        sum(trial[side]["verdict"] not in ("not run", "unfinished") for trial in trials)
        for side in ("ours", "peer")
    )
    figure = f"{good} of {len(trials)} identical"
    if peer:
        figure += f" (peer {len(identical_in(parts, 'peer'))} of {peer})"
    if good < ours:
        return figure, False
    return figure, True if good == len(trials) >= CORPUS_MIN else None


def corpus_by_replay(parts: Json) -> Finding:
    count = len(parts["corpus"]["trials"])
    replayed = sum(column["engines"] == ["replay"] for column in identical_in(parts, "ours"))
    figure = f"{replayed / count:.0%} ({replayed} of {count})"
    return figure, replayed >= 0.8 * count if count >= CORPUS_MIN else None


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


def vllm_restores(parts: Json) -> Finding:
    part = parts["vllm_shaped"]
    good = {state: each["wall_s"] for state, each in part["restores"].items() if each["identical"]}
    listed = ", ".join(f"{state} {seconds:.2f} s" for state, seconds in good.items())
    figure = f"{len(good)} of {len(STATES)}" + (f" ({listed})" if good else "")
    if len(good) < len(STATES):
        return figure, False
    if not part["original"]["identical"]:
        return f"{figure}, but the original was WRONG", False
    if part["cache_share"] < 0.89:
        return f"{figure}, but with a cache of {part['cache_share']:.0%}", None
    return figure, True


def vllm_graphs(parts: Json) -> Finding:
    """The second figure is what the first launch of them all costs more than the next."""
    part = parts["vllm_shaped"]
    added = median_resume(part["with_graphs"]) - median_resume(part["without_graphs"])
    later = median(cycle["sweeps_s"][0] - cycle["sweeps_s"][1] for cycle in part["with_graphs"])
    figure = f"{added:+.3f} s, and {later:+.3f} s at first use"
    if not part["original"]["identical"]:
        return f"{figure}, but WRONG", False
    return figure, added <= 0.3


ROWS = [
    Row("The corpus through suspend and resume", "identical", corpus),
    Row("The same, by replay", ">= 80%", corpus_by_replay),
    Row("First suspend of JAX, preallocated", "<= 1.5x without", jax_suspend),
    Row("Its resume", "<= 1.5x without", jax_resume),
    Row("What it stores", "<= 1.1x without", jax_stored),
    Row("Restores of a server like vLLM", "identical", vllm_restores),
    Row("Added to its resume by 100 graphs", "<= 0.3 s", vllm_graphs),
]
