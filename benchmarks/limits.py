"""What the hardware can do, to set beside the figures that it bounds."""

import json
from contextlib import closing

from benchmarks.bench import Bench, say_json
from benchmarks.processes import START_TIMEOUT_S, Json, Program

READ_GIB = {"8b": 16, "small": 1}  # about what the server holds


def measure(bench: Bench, result: Json) -> None:
    """All are in bytes per second."""
    command = [bench.build / "benchmarks/limits", READ_GIB[bench.shape], bench.tmpfs]
    with closing(bench.adopt(Program(command, bench.log("limits"), {}))) as program:
        result |= json.loads(program.receive(START_TIMEOUT_S))
    say_json("GB/s", {name: round(rate / 1e9, 1) for name, rate in result.items()})
