"""What the library costs a running program."""

from functools import partial

from benchmarks.figures.rows import MIB, Row, with_noise
from benchmarks.processes import Json


def launch(parts: Json, when: str, timing: str) -> str:
    """The noise is the samples' own, or what the method gives without the library if more."""
    ours, plain = (parts["launch"][name][timing] for name in (when, "plain"))
    noise = max(ours["noise_ns"], abs(plain["added_ns"]))
    return f"{ours['added_ns']:+.0f} ns on {ours['driver_ns']:.0f} (noise {noise:.0f})"


def threaded_launch(parts: Json, when: str) -> str:
    """The driver's lock hides a small cost in a crowd, so the threads also take turns."""
    return f"in turns {launch(parts, when, 'turns')}; at once {launch(parts, when, 'crowd')}"


def decoding(parts: Json, when: str) -> str:
    return with_noise(parts["decode"][when])


def llama(parts: Json, when: str) -> str:
    return with_noise(parts["llama"][when])


def host_memory(parts: Json) -> str:
    memory = parts["memory"]
    added, peak = (
        (memory[name] - memory["plain_resident_bytes"]) / MIB
        for name in ("resident_bytes", "peak_resident_bytes")
    )
    return f"{added:.0f} MiB, {peak:.0f} at the peak"


def growth(parts: Json) -> str:
    grown = parts["launch"]["flood"]["growth_bytes"] / MIB
    return f"{grown:+.2f} MiB"


ROWS = [
    Row("Added to a launch", partial(launch, when="fresh", timing="time")),
    Row("The same, after a resume", partial(launch, when="resumed", timing="time")),
    Row("Added to a launch, on 8 threads", partial(threaded_launch, when="fresh")),
    Row("The same, after a resume", partial(threaded_launch, when="resumed")),
    Row("Added to decoding's CPU time", partial(decoding, when="fresh")),
    Row("The same, after a resume", partial(decoding, when="resumed")),
    Row("The same, against itself before", partial(decoding, when="resume_alone")),
    Row("Added to llama.cpp's decoding", partial(llama, when="fresh")),
    Row("The same, after a resume", partial(llama, when="resumed")),
    Row("Host memory added", host_memory),
    Row("Host memory over a million launches", growth),
]
