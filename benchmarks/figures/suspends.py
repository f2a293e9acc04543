"""The server's suspends and resumes."""

from collections.abc import Callable
from statistics import median

from benchmarks.cycles import CYCLES
from benchmarks.figures import times
from benchmarks.figures.rows import (
    MIB,
    Row,
    beside_peer,
    compare,
    identical,
    if_sound,
    loading_limit,
    saving_limit,
)
from benchmarks.processes import Json
from benchmarks.suspend_resume import RAM_CYCLES


def logits(parts: Json) -> str:
    cycles = parts["cycles"]["cycles"]
    identical = sum(cycle["identical"] for cycle in cycles)
    in_flight = sum(cycle["in_flight"] for cycle in cycles)
    figure = f"{identical} of {CYCLES} identical, {in_flight} in flight"
    return if_sound(identical == CYCLES and in_flight > 0, figure)


def libraries(parts: Json) -> str:
    identical = list(parts["libraries"]["identical"].values())
    figure = f"{sum(identical)} of {len(identical)} identical"
    return if_sound(bool(identical) and all(identical), figure)


def suspended_memory(parts: Json) -> str:
    held = parts["memory"]["suspended_device_bytes"] / MIB
    return f"{held:.1f} MiB"


def device_bytes(part: Json) -> int:
    return int(part["cycles"][0]["resume"]["device_bytes"])


def of_ram_tier(parts: Json, figure: str) -> str:
    cycles = parts["ram"]["cycles"]
    if not all(cycle["suspend"]["ram_bytes"] for cycle in cycles):
        figure += ", but the tier was empty"
    elif len(cycles) < RAM_CYCLES:
        figure += f", but in only {len(cycles)} cycles"
    return if_sound(identical(cycles), figure)


def ram_resume(parts: Json) -> str:
    ours, peer = (times.resume_of(parts[name]) for name in ("ram", "peer"))
    return of_ram_tier(parts, compare(ours, peer, "peer"))


def ram_rate(parts: Json) -> str:
    cycles = parts["ram"]["cycles"]
    resumes = [cycle["resume"] for cycle in cycles]
    rate = median(each["device_bytes"] / each["phases"]["transfer"] for each in resumes)
    ratio, held = rate / parts["limits"]["to_device"], cycles[-1]["suspend"]["ram_bytes"]
    figure = f"{ratio:.2f}x a pinned copy ({rate / 1e9:.1f} GB/s; it holds {held / 1e9:.1f} GB)"
    return of_ram_tier(parts, figure)


def safetensors(parts: Json) -> str:
    loads = parts["safetensors"]["loads"]
    seconds = times.best_load(parts["safetensors"])
    figure = f"{seconds:.3f} s at best"
    for name, source in ("cycles", "tmpfs"), ("ram", "the RAM tier"):
        if parts.get(name, {}).get("cycles"):
            figure += f"; {seconds / times.resume_of(parts[name]):.1f}x ours from {source}"
    return if_sound(identical(loads), figure)


def compressed_soundly(parts: Json) -> bool:
    trials = parts["compress"]["auto"] + parts["compress"]["none"]
    return all(identical(trial["cycles"]) for trial in trials)


def stored_weights(parts: Json) -> str:
    """Zeros and repeats raise the first ratio too, so the stores' sizes must bear it out."""
    auto, none = (parts["compress"][name][0] for name in ("auto", "none"))
    suspend = auto["cycles"][0]["suspend"]
    ratio = suspend["device_bytes"] / suspend["stored_bytes"]
    by_size = none["store_bytes"] / auto["store_bytes"]
    figure = f"{ratio:.3f}:1 ({by_size:.3f}:1 against the uncompressed store)"
    return if_sound(compressed_soundly(parts), figure)


def against_none(cycle: int, command: str) -> Callable[[Json], str]:
    def find(parts: Json) -> str:
        auto, none = (
            [trial["cycles"][cycle][command]["wall_s"] for trial in parts["compress"][name]]
            for name in ("auto", "none")
        )
        return compare(median(auto), median(none), "none", compressed_soundly(parts))

    return find


ROWS = [
    Row("Logits through suspend and resume", logits),
    Row("The same for the libraries", libraries),
    Row("GPU memory while suspended", suspended_memory),
    Row(
        "First suspend",
        beside_peer(times.first_suspend),
        lambda parts: saving_limit(parts, device_bytes(parts["cycles"])),
    ),
    Row("Later suspend", beside_peer(times.later_suspend)),
    Row(
        "Resume to first reply, from tmpfs",
        beside_peer(times.resume),
        lambda parts: loading_limit(parts, device_bytes(parts["cycles"])),
    ),
    Row(
        "The same, the first time",
        beside_peer(times.first_resume),
        lambda parts: loading_limit(parts, device_bytes(parts["cycles"]), "tmpfs_first_read"),
    ),
    Row(
        "The same, from the RAM tier",
        ram_resume,
        lambda parts: loading_limit(parts, device_bytes(parts["ram"]), None),
    ),
    Row(
        "Its device bytes per second",
        ram_rate,
        lambda parts: f"{parts['limits']['to_device'] / 1e9:.1f} GB/s on the link",
    ),
    Row(
        "Safetensors into a live process",
        safetensors,
        lambda parts: loading_limit(parts, parts["safetensors"]["weights_bytes"]),
    ),
    Row("Stored size of bf16 weights", stored_weights),
    Row("First suspend, compressed", against_none(0, "suspend")),
    Row("First resume, compressed", against_none(0, "resume")),
    Row("Later resume, compressed", against_none(1, "resume")),
]
