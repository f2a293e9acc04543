"""What the library costs a running program."""

from functools import partial

from benchmarks.processes import Json
from benchmarks.targets.rows import MIB, Finding, Row, at_most

LAUNCH_MAX_NS = 30
DECODING_MAX = 0.01


def launch(parts: Json, when: str, timing: str) -> Finding:
    """The noise is the samples' own, or what the method gives without the library if more."""
    ours, plain = (parts["launch"][name][timing] for name in (when, "plain"))
    noise = max(ours["noise_ns"], abs(plain["added_ns"]))
    figure = f"{ours['added_ns']:+.0f} ns on {ours['driver_ns']:.0f} (noise {noise:.0f})"
    return figure, at_most(LAUNCH_MAX_NS, ours["added_ns"], noise)


def threaded_launch(parts: Json, when: str) -> Finding:
    """The driver's lock hides a small cost in a crowd, so that figure can only show a miss."""
    (turns, met), (crowd, crowd_met) = (launch(parts, when, each) for each in ("turns", "crowd"))
    return f"in turns {turns}; at once {crowd}", False if crowd_met is False else met


def decoding(parts: Json, when: str) -> Finding:
    added, noise = (parts["decode"][when][name] for name in ("added", "noise"))
    return f"{added:+.1%} CPU time (noise {noise:.1%})", at_most(DECODING_MAX, added, noise)


def llama(parts: Json, when: str) -> Finding:
    added, noise = (parts["llama"][when][name] for name in ("added", "noise"))
    return f"{added:+.1%} (noise {noise:.1%})", at_most(DECODING_MAX, added, noise)


def host_memory(parts: Json) -> Finding:
    memory = parts["memory"]
    added, peak = (
        (memory[name] - memory["plain_resident_bytes"]) / MIB
        for name in ("resident_bytes", "peak_resident_bytes")
    )
    return f"{added:.0f} MiB, {peak:.0f} at the peak", max(added, peak) <= 400


def growth(parts: Json) -> Finding:
    grown = parts["launch"]["flood"]["growth_bytes"] / MIB
    return f"{grown:+.2f} MiB", grown < 0.5  # less than a byte for each launch


LAUNCH, DECODING = f"<= {LAUNCH_MAX_NS} ns", f"within {DECODING_MAX:.0%}"
ROWS = [
    Row("Added to a launch", LAUNCH, partial(launch, when="fresh", timing="time")),
    Row("The same, after a resume", LAUNCH, partial(launch, when="resumed", timing="time")),
    Row("Added to a launch, on 8 threads", LAUNCH, partial(threaded_launch, when="fresh")),
    Row("The same, after a resume", LAUNCH, partial(threaded_launch, when="resumed")),
    Row("Decoding", DECODING, partial(decoding, when="fresh")),
    Row("Decoding, after a resume", DECODING, partial(decoding, when="resumed")),
    Row("The same, against itself before", DECODING, partial(decoding, when="resume_alone")),
    Row("llama.cpp's decoding", DECODING, partial(llama, when="fresh")),
    Row("The same, after a resume", DECODING, partial(llama, when="resumed")),
    Row("Host memory added", "<= 400 MiB", host_memory),
    Row("Host memory over a million launches", "flat", growth),
]
