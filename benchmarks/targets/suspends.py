"""The server's suspends and resumes."""

from collections.abc import Callable
from statistics import median

from benchmarks import times
from benchmarks.cycles import CYCLES
from benchmarks.processes import Json
from benchmarks.suspend_resume import RAM_CYCLES
from benchmarks.targets.rows import (
    MIB,
    Finding,
    Row,
    beside_peer,
    compare,
    identical,
    if_sound,
    loading_limit,
    saving_limit,
)


def logits(parts: Json) -> Finding:
    cycles = parts["cycles"]["cycles"]
    identical = sum(cycle["identical"] for cycle in cycles)
    in_flight = sum(cycle["in_flight"] for cycle in cycles)
    figure = f"{identical} of {CYCLES} identical, {in_flight} in flight"
    return figure, identical == CYCLES and in_flight > 0


def libraries(parts: Json) -> Finding:
    identical = list(parts["libraries"]["identical"].values())
    return f"{sum(identical)} of {len(identical)} identical", bool(identical) and all(identical)


def suspended_memory(parts: Json) -> Finding:
    held = parts["memory"]["suspended_device_bytes"] / MIB
    return f"{held:.1f} MiB", held <= 10


def device_bytes(part: Json) -> int:
    return int(part["cycles"][0]["resume"]["device_bytes"])


def of_ram_tier(parts: Json, figure: str, met: bool | None) -> Finding:
    cycles = parts["ram"]["cycles"]
    if not all(cycle["suspend"]["ram_bytes"] for cycle in cycles):
        figure, met = f"{figure}, but the tier was empty", None
    elif len(cycles) < RAM_CYCLES:
        figure, met = f"{figure}, but in only {len(cycles)} cycles", None
    return if_sound(identical(cycles), figure, met)


def ram_resume(parts: Json) -> Finding:
    ours, peer = (times.resume_of(parts[name]) for name in ("ram", "peer"))
    return of_ram_tier(parts, *compare(ours, peer, "peer", 5))


def ram_rate(parts: Json) -> Finding:
    cycles = parts["ram"]["cycles"]
    resumes = [cycle["resume"] for cycle in cycles]
    rate = median(each["device_bytes"] / each["phases"]["transfer"] for each in resumes)
    ratio, held = rate / parts["limits"]["to_device"], cycles[-1]["suspend"]["ram_bytes"]
    figure = f"{ratio:.2f}x ({rate / 1e9:.1f} GB/s; the tier holds {held / 1e9:.1f} GB)"
    return of_ram_tier(parts, figure, ratio >= 1.15)


def safetensors(parts: Json) -> Finding:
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


def stored_weights(parts: Json) -> Finding:
    """Zeros and repeats raise the first ratio too, so the stores' sizes must bear it out."""
    auto, none = (parts["compress"][name][0] for name in ("auto", "none"))
    suspend = auto["cycles"][0]["suspend"]
    ratio = suspend["device_bytes"] / suspend["stored_bytes"]
    by_size = none["store_bytes"] / auto["store_bytes"]
    figure = f"{ratio:.3f}:1 ({by_size:.3f}:1 against the uncompressed store)"
    return if_sound(compressed_soundly(parts), figure, min(ratio, by_size) >= 1.35)


def against_none(cycle: int, command: str) -> Callable[[Json], Finding]:
    """If it is slower, but the two sides' samples overlap, that is left open."""

    def find(parts: Json) -> Finding:
        auto, none = (
            [trial["cycles"][cycle][command]["wall_s"] for trial in parts["compress"][name]]
            for name in ("auto", "none")
        )
        figure, met = compare(median(auto), median(none), "none", 1)
        settled = met or min(auto) > max(none)
        return if_sound(compressed_soundly(parts), figure, met if settled else None)

    return find


ROWS = [
    Row("Logits through suspend and resume", "identical", logits),
    Row("The same for the libraries", "identical", libraries),
    Row("GPU memory while suspended", "<= 10 MiB", suspended_memory),
    Row(
        "First suspend",
        ">= 6x the peer",
        beside_peer(times.first_suspend, 6),
        lambda parts: saving_limit(parts, device_bytes(parts["cycles"])),
    ),
    Row("Later suspend", ">= 20x the peer", beside_peer(times.later_suspend, 20)),
    Row(
        "Resume to first reply, from tmpfs",
        ">= 4x the peer",
        beside_peer(times.resume, 4),
        lambda parts: loading_limit(parts, device_bytes(parts["cycles"])),
    ),
    Row(
        "The same, the first time",
        ">= 4x the peer",
        beside_peer(times.first_resume, 4),
        lambda parts: loading_limit(parts, device_bytes(parts["cycles"]), "tmpfs_first_read"),
    ),
    Row(
        "The same, from the RAM tier",
        ">= 5x the peer",
        ram_resume,
        lambda parts: loading_limit(parts, device_bytes(parts["ram"]), None),
    ),
    Row(
        "Its device bytes per second",
        ">= 1.15x a pinned copy",
        ram_rate,
        lambda parts: f"{parts['limits']['to_device'] / 1e9:.1f} GB/s on the link",
    ),
    Row(
        "Safetensors into a live process",
        None,
        safetensors,
        lambda parts: loading_limit(parts, parts["safetensors"]["weights_bytes"]),
    ),
    Row("Stored size of bf16 weights", ">= 1.35:1", stored_weights),
    Row("First suspend, compressed", "no slower than none", against_none(0, "suspend")),
    Row("First resume, compressed", "no slower than none", against_none(0, "resume")),
    Row("Later resume, compressed", "no slower than none", against_none(1, "resume")),
]
