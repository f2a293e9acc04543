"""The targets, each with the way that its figure follows from the parts' results."""

from collections.abc import Callable
from statistics import StatisticsError, median

from benchmarks.cycles import CYCLES
from benchmarks.processes import Json

MIB = 1 << 20

# The figure, and whether it meets the target: None if the noise leaves that open.
Finding = tuple[str, bool | None]
VERDICTS = {True: "met", False: "MISSED", None: "NOT SHOWN"}
FAILING = VERDICTS[False], VERDICTS[None]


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


def speed_up(parts: Json, times: Callable[[list[Json]], list[float]], factor: int) -> Finding:
    """Compares medians over the cycles that found the server idle."""
    ours, peer = (
        median(times([cycle for cycle in parts[name]["cycles"] if "first_reply_s" in cycle]))
        for name in ("cycles", "peer")
    )
    return f"{peer / ours:.1f}x ({ours:.3f} s; peer {peer:.2f} s)", peer / ours >= factor


def first_suspend(parts: Json) -> Finding:
    return speed_up(parts, lambda cycles: [cycles[0]["suspend"]["wall_s"]], 6)


def later_suspend(parts: Json) -> Finding:
    return speed_up(parts, lambda cycles: [cycle["suspend"]["wall_s"] for cycle in cycles[1:]], 20)


def first_reply(parts: Json) -> Finding:
    return speed_up(parts, lambda cycles: [cycle["first_reply_s"] for cycle in cycles], 3)


def first_resume(parts: Json) -> Finding:
    return speed_up(parts, lambda cycles: [cycles[0]["first_reply_s"]], 3)


def stored(parts: Json) -> Finding:
    largest = sorted(parts["snapshot"]["snapshots"], key=lambda each: each["stored_bytes"])[-1]
    share = largest["stored_bytes"] / largest["device_bytes"]
    return f"{share:.2%} ({largest['stored_bytes'] / MIB:.1f} MiB)", share <= 0.02


def hashing(parts: Json) -> Finding:
    snapshots = parts["snapshot"]["snapshots"]
    rate = median(each["device_bytes"] / each["phases"]["hash"] for each in snapshots) / 1e12
    return f"{rate:.2f} TB/s", rate >= 2


def launch(parts: Json, when: str) -> Finding:
    timing, noise = parts["launch"][when], parts["launch"]["plain"]["added_ns"]
    figure = f"{timing['added_ns']:+.0f} ns on {timing['driver_ns']:.0f} (noise {noise:+.0f})"
    return figure, timing["added_ns"] <= 100


def decoding(parts: Json, when: str) -> Finding:
    added, noise = (parts["decode"][when][name] for name in ("added", "noise"))
    settled = abs(added - 0.02) >= noise
    return f"{added:+.1%} CPU time (noise {noise:.1%})", added <= 0.02 if settled else None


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


TARGETS: list[tuple[str, str, Callable[[Json], Finding]]] = [
    ("Logits through suspend and resume", "identical", logits),
    ("The same for the libraries", "identical", libraries),
    ("GPU memory while suspended", "<= 10 MiB", suspended_memory),
    ("First suspend", ">= 6x the peer", first_suspend),
    ("Later suspend", ">= 20x the peer", later_suspend),
    ("Resume to first reply", ">= 3x the peer", first_reply),
    ("The same, the first time", ">= 3x the peer", first_resume),
    ("Stored by a snapshot after a request", "<= 2%", stored),
    ("Hashing", ">= 2 TB/s", hashing),
    ("Added to a launch", "<= 100 ns", lambda parts: launch(parts, "fresh")),
    ("Added to a launch, after a resume", "<= 100 ns", lambda parts: launch(parts, "resumed")),
    ("Decoding", "within 2%", lambda parts: decoding(parts, "fresh")),
    ("Decoding, after a resume", "within 2%", lambda parts: decoding(parts, "resumed")),
    ("The same, against itself before", "within 2%", lambda parts: decoding(parts, "resume_alone")),
    ("Host memory added", "<= 400 MiB", host_memory),
    ("Host memory over a million launches", "flat", growth),
]


def judge(parts: Json) -> list[dict[str, str]]:
    rows = []
    for what, target, find in TARGETS:
        try:
            measured, met = find(parts)
            verdict = VERDICTS[met]
        except (LookupError, StatisticsError):  # its part failed, or was not chosen
            measured, verdict = "-", "not measured"
        rows.append({"what": what, "target": target, "measured": measured, "verdict": verdict})
    return rows


def format_table(rows: list[dict[str, str]]) -> str:
    lines = [[name.upper() for name in rows[0]], *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
