"""Snapshots of the server, and the pauses that it sees."""

from statistics import median

from benchmarks.processes import Json
from benchmarks.targets.rows import MIB, Finding, Row, if_sound

PAUSE_MAX_MS = 25
PHASES_WHILE_RUNNING = "prepare", "ahead"


def stored(parts: Json) -> Finding:
    largest = sorted(parts["snapshot"]["snapshots"], key=lambda each: each["stored_bytes"])[-1]
    share = largest["stored_bytes"] / largest["device_bytes"]
    return f"{share:.2%} ({largest['stored_bytes'] / MIB:.1f} MiB)", share <= 0.02


def hashing(parts: Json) -> Finding:
    snapshots = parts["snapshot"]["snapshots"]
    rate = median(each["device_bytes"] / each["phases"]["hash"] for each in snapshots)
    share = rate / parts["limits"]["device_read"]
    return f"{share:.1%} ({rate / 1e12:.2f} TB/s)", share >= 0.9


def pause(parts: Json) -> Finding:
    """An odd long one is left open if the server paused as long with no snapshot."""
    part = parts["pause"]
    seen, control = ([each["longest_s"] * 1e3 for each in part[n]] for n in ("later", "controls"))
    stalls = [each["snapshot"]["stall_s"] * 1e3 for each in part["later"]]
    figure = (
        f"{max(seen):.1f} ms, median {median(seen):.1f} "
        f"(stall_s {max(stalls):.1f}, {median(stalls):.1f}; "
        f"control {max(control):.1f}, {median(control):.1f})"
    )
    if "identical" not in part:
        return f"{figure}, but the part failed", None
    is_open = median(seen) <= PAUSE_MAX_MS < max(seen) <= max(control)
    return if_sound(part["identical"], figure, None if is_open else max(seen) <= PAUSE_MAX_MS)


def pause_limit(parts: Json) -> str:
    size = parts["pause"]["base"]["snapshot"]["device_bytes"]
    return f"{size / parts['limits']['device_read'] * 1e3:.1f} ms to read device memory"


def first_pause(parts: Json) -> Finding:
    seen = parts["pause"]["first"]
    stall_s, wall_s = (seen["snapshot"][name] for name in ("stall_s", "wall_s"))
    figure = f"{seen['longest_s'] * 1e3:.1f} ms (stall_s {stall_s * 1e3:.1f}), of {wall_s:.2f} s"
    return if_sound(parts["pause"]["identical"], figure)


def busy_suspend(parts: Json) -> Finding:
    seen = parts["pause"]["busy"]
    phases, wall_s = seen["suspend"]["phases"], seen["suspend"]["wall_s"]
    stopped_s = sum(each for name, each in phases.items() if name not in PHASES_WHILE_RUNNING)
    figure = f"{seen['stopped_s']:.3f} s (by its phases {stopped_s:.3f}), of {wall_s:.2f} s"
    return if_sound(parts["pause"]["identical"], figure)


ROWS = [
    Row("Stored by a snapshot after a request", "<= 2%", stored),
    Row(
        "Hashing",
        ">= 90% of a read",
        hashing,
        lambda parts: f"{parts['limits']['device_read'] / 1e12:.2f} TB/s to read device memory",
    ),
    Row("Longest pause in a later snapshot", f"<= {PAUSE_MAX_MS} ms", pause, pause_limit),
    Row("The same, into an empty store", None, first_pause, pause_limit),
    Row("Stop of a busy server's first suspend", None, busy_suspend),
]
