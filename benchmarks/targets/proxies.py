"""`snapctl serve`."""

from benchmarks.processes import Json
from benchmarks.serve_latency import BURST
from benchmarks.targets.rows import Finding, Row, if_sound


def burst(parts: Json) -> Finding:
    found = parts["serve"]["burst"]
    restores, correct = found["restores"], found["correct"]
    figure = (
        f"{restores} restore{'s' * (restores != 1)}, {correct} correct; "
        f"the first after {found['first_reply_s']:.2f} s"
    )
    return figure, (found["state_before"], restores, correct) == ("down", 1, BURST)


def added_latency(parts: Json) -> Finding:
    warm = parts["serve"]["warm"]
    through_ms, direct_ms = warm["through_s"] * 1000, warm["direct_s"] * 1000
    figure = f"{through_ms - direct_ms:.3f} ms ({through_ms:.3f} ms; direct {direct_ms:.3f} ms)"
    return if_sound(warm["identical"], figure, through_ms - direct_ms < 1)


ROWS = [
    Row(f"{BURST} connections to a server that is down", f"1 restore, {BURST} correct", burst),
    Row("What serve adds to a warm request, median", "under 1 ms", added_latency),
]
