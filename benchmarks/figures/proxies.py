"""`snapctl serve`."""

from benchmarks.figures.rows import Row, if_sound
from benchmarks.processes import Json
from benchmarks.serve_latency import BURST


def burst(parts: Json) -> str:
    found = parts["serve"]["burst"]
    restores, correct = found["restores"], found["correct"]
    figure = (
        f"{restores} restore{'s' * (restores != 1)}, {correct} correct; "
        f"the first after {found['first_reply_s']:.2f} s"
    )
    return if_sound((found["state_before"], restores, correct) == ("down", 1, BURST), figure)


def added_latency(parts: Json) -> str:
    warm = parts["serve"]["warm"]
    through_ms, direct_ms = warm["through_s"] * 1000, warm["direct_s"] * 1000
    figure = f"{through_ms - direct_ms:.3f} ms ({through_ms:.3f} ms; direct {direct_ms:.3f} ms)"
    return if_sound(warm["identical"], figure)


ROWS = [
    Row(f"{BURST} connections to a server that is down", burst),
    Row("What serve adds to a warm request, median", added_latency),
]
