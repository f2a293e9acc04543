"""Snapshots of the server, and the pauses that it sees."""

from statistics import median

from benchmarks.figures.rows import MIB, Row, if_sound
from benchmarks.processes import Json

PHASES_WHILE_RUNNING = "prepare", "ahead"


def stored(parts: Json) -> str:
    largest = sorted(parts["snapshot"]["snapshots"], key=lambda each: each["stored_bytes"])[-1]
    share = largest["stored_bytes"] / largest["device_bytes"]
    return f"{share:.2%} ({largest['stored_bytes'] / MIB:.1f} MiB)"


def hashing(parts: Json) -> str:
    snapshots = parts["snapshot"]["snapshots"]
    rate = median(each["device_bytes"] / each["phases"]["hash"] for each in snapshots)
    share = rate / parts["limits"]["device_read"]
    return f"{share:.1%} of a read ({rate / 1e12:.2f} TB/s)"


def pause(parts: Json) -> str:
    """The control is what the server pauses for with no snapshot."""
    part = parts["pause"]
    seen, control = ([each["longest_s"] * 1e3 for each in part[n]] for n in ("later", "controls"))
    stalls = [each["snapshot"]["stall_s"] * 1e3 for each in part["later"]]
    figure = (
        f"{max(seen):.1f} ms, median {median(seen):.1f} "
        f"(stall_s {max(stalls):.1f}, {median(stalls):.1f}; "
        f"control {max(control):.1f}, {median(control):.1f})"
    )
    return if_sound(part["identical"], figure)


def pause_limit(parts: Json) -> str:
    size = parts["pause"]["base"]["snapshot"]["device_bytes"]
    return f"{size / parts['limits']['device_read'] * 1e3:.1f} ms to read device memory"


def first_pause(parts: Json) -> str:
    seen = parts["pause"]["first"]
    stall_s, wall_s = (seen["snapshot"][name] for name in ("stall_s", "wall_s"))
    figure = f"{seen['longest_s'] * 1e3:.1f} ms (stall_s {stall_s * 1e3:.1f}), of {wall_s:.2f} s"
    return if_sound(parts["pause"]["identical"], figure)


def busy_suspend(parts: Json) -> str:
    seen = parts["pause"]["busy"]
    phases, wall_s = seen["suspend"]["phases"], seen["suspend"]["wall_s"]
    stopped_s = sum(each for name, each in phases.items() if name not in PHASES_WHILE_RUNNING)
    figure = f"{seen['stopped_s']:.3f} s (by its phases {stopped_s:.3f}), of {wall_s:.2f} s"
    return if_sound(parts["pause"]["identical"], figure)


ROWS = [
    Row("Stored by a snapshot after a request", stored),
    Row(
        "Hashing",
        hashing,
        lambda parts: f"{parts['limits']['device_read'] / 1e12:.2f} TB/s to read device memory",
    ),
    Row("Longest pause in a later snapshot", pause, pause_limit),
    Row("The same, into an empty store", first_pause, pause_limit),
    Row("Stop of a busy server's first suspend", busy_suspend),
]
