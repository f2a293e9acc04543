"""A first suspend and a resume of scale.c, with more and more bytes or allocations."""

import shutil
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from benchmarks.bench import Bench, say_json
from benchmarks.processes import START_TIMEOUT_S, Json, Program

LARGE_BYTES = 500_000_000
SMALL_BYTES = 64 << 10
ROOM_FACTOR = 1.02  # for the store's own tables
SMALL_SHAPE_DIVISOR = 12


@dataclass(frozen=True)
class Load:
    allocations: int
    each_bytes: int
    runs: int

    @property
    def total_bytes(self) -> int:
        return self.allocations * self.each_bytes


# The short ones are repeated, since making a context varies by as much as they add to it.
LOADS = {
    "empty": Load(1, SMALL_BYTES, 5),
    "few_allocations": Load(10_000, SMALL_BYTES, 5),
    "many_allocations": Load(100_000, SMALL_BYTES, 3),
    "few_bytes": Load(12, LARGE_BYTES, 3),
    "many_bytes": Load(120, LARGE_BYTES, 1),
}


def check_room(folder: Path, load: Load) -> None:
    needed = load.total_bytes * ROOM_FACTOR
    free = {str(folder): shutil.disk_usage(folder).free, "RAM": psutil.virtual_memory().available}
    for place, size in free.items():
        if size < needed:
            raise RuntimeError(
                f"the store needs {needed / 1e9:.1f} GB, and {place} has {size / 1e9:.1f} GB free; "
                "make room, name another tmpfs with --tmpfs, or use --skip scale"
            )


def host_bytes(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return int(dict(line.split(":", 1) for line in lines)[field].split()[0]) << 10


def digest(program: Program) -> str:
    program.send("digest")
    return program.receive(START_TIMEOUT_S)


def run_once(bench: Bench, name: str, load: Load) -> Json:
    command = [bench.build / "benchmarks/scale", load.allocations, load.each_bytes]
    with (
        bench.empty_store() as gpusnap,
        closing(bench.adopt(Program(command, bench.log(name), gpusnap.environment()))) as program,
    ):
        before = digest(program)
        run: Json = {"fresh_resident_bytes": host_bytes(program.pid, "VmRSS")}
        run["suspend"] = gpusnap.suspend(program.pid)
        run["resume"] = gpusnap.resume(program.pid)
        run["identical"] = digest(program) == before
        run["resident_bytes"] = host_bytes(program.pid, "VmRSS")
        run["peak_resident_bytes"] = host_bytes(program.pid, "VmHWM")
    if run["suspend"]["stored_bytes"] < load.total_bytes:
        raise RuntimeError(f"{name} stored less than it held, so its bytes repeat or compress")
    return run


def plain_resident_bytes(bench: Bench, load: Load) -> int:
    command = [bench.build / "benchmarks/scale", load.allocations, load.each_bytes]
    with closing(bench.adopt(Program(command, bench.log("plain"), {}))) as program:
        digest(program)
        return host_bytes(program.pid, "VmRSS")


def say_run(name: str, run: Json, with_phases: bool) -> None:
    shown = {
        key: value["wall_s"] if isinstance(value, dict) else value for key, value in run.items()
    }
    say_json(name, shown)
    if with_phases:
        say_json("phases", [run["suspend"]["phases"], run["resume"]["phases"]])


def scaled(bench: Bench, load: Load) -> Load:
    divisor = SMALL_SHAPE_DIVISOR if bench.shape == "small" else 1
    return replace(load, allocations=max(1, load.allocations // divisor))


def weights(bench: Bench, result: Json) -> None:
    """Two cycles of the largest load, filled with bf16 weights."""
    load = scaled(bench, LOADS["many_bytes"])
    check_room(bench.tmpfs, load)
    command = [bench.build / "benchmarks/scale", load.allocations, load.each_bytes, "weights"]
    with (
        bench.empty_store() as gpusnap,
        closing(
            bench.adopt(Program(command, bench.log("weights"), gpusnap.environment()))
        ) as program,
    ):
        before, result["cycles"] = digest(program), []
        for _ in range(2):
            cycle = {"suspend": gpusnap.suspend(program.pid), "resume": gpusnap.resume(program.pid)}
            result["cycles"].append(cycle | {"identical": digest(program) == before})
            say_run("weights", result["cycles"][-1], with_phases=True)


def measure(bench: Bench, result: Json) -> None:
    """The loads take turns, so that a drift in the machine's speed meets them all."""
    loads = {name: scaled(bench, load) for name, load in LOADS.items()}
    check_room(bench.tmpfs, max(loads.values(), key=lambda load: load.total_bytes))
    for name, load in loads.items():
        result[name] = {"allocations": load.allocations, "bytes": load.total_bytes, "runs": []}
        if name != "empty":
            result[name]["plain_resident_bytes"] = plain_resident_bytes(bench, load)
    for runs_left in range(max(load.runs for load in loads.values()), 0, -1):
        for name, load in loads.items():
            if load.runs >= runs_left:
                result[name]["runs"].append(run_once(bench, name, load))
                say_run(name, result[name]["runs"][-1], with_phases=runs_left == 1)
