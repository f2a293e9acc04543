"""Each command, and each call of the API, on programs that the other parts do not use."""

import shutil
import sys
from contextlib import closing

from benchmarks.bench import Bench, say_json
from benchmarks.gpusnap import Gpusnap
from benchmarks.processes import ROOT, Command, Json, Program
from benchmarks.workloads import WORKLOADS


def time_on_process(gpusnap: Gpusnap, program: Program, reports: Json) -> None:
    """A step comes before each save, so that it has something new to store."""
    for label in "first snapshot", "later snapshot", "suspend":
        reports["step"] = program.ask_json("step")
        reports[label] = gpusnap.snapctl(label.split()[-1], program.pid)
    for command in "resume", "status":
        reports[command] = gpusnap.snapctl(command, program.pid)
    reports["step after a resume"] = program.ask_json("step")
    for call in "snapshot", "suspend", "resume":
        reports[f"{call}()"] = program.ask_json(call)
    program.ask_json("step")
    reports["dump()"] = program.ask_json("dump")


def time_on_store(gpusnap: Gpusnap, remote: object, reports: Json) -> None:
    older, newer = (reports[f"{which} snapshot"]["id"] for which in ("first", "later"))
    lines: list[Command] = [
        *[[command] for command in ("ps", "list", "du", "metrics", "doctor")],
        *[[command, newer] for command in ("show", "log", "verify")],
        ["diff", older, newer],
        ["push", newer, remote],
        ["forget", older, newer],
        ["prune"],
        ["pull", remote],
    ]
    for words in lines:
        reports[str(words[0])] = {"wall_s": gpusnap.time(*words)}


def time_workload(bench: Bench, gpusnap: Gpusnap, program: Program, reports: Json) -> None:
    program.ask_json("step")
    time_on_process(gpusnap, program, reports)
    with bench.empty_store() as remote:
        time_on_store(gpusnap, remote.store, reports)
    program.ask_json("step")
    reports["dump"] = gpusnap.dump(program)
    with gpusnap.restored(reports["dump"]["id"]) as reports["restore"]:
        say_json(program.log.stem, {name: each["wall_s"] for name, each in reports.items()})


def measure(bench: Bench, result: Json) -> None:
    """They import their libraries at once, and then take turns on the GPU."""
    path = {"PYTHONPATH": ":".join([str(ROOT), str(ROOT / "tools/python"), *sys.path[1:]])}
    programs = {
        name: Program(
            [sys.executable, "-m", "benchmarks.workloads", name],
            bench.log(name),
            bench.gpusnap(name).environment() | path,
        )
        for name in WORKLOADS
    }
    for program in programs.values():
        bench.adopt(program)
    for program in programs.values():
        program.ask_json("is_loaded")
    for name, program in programs.items():
        with closing(program):
            result[name] = {}
            time_workload(bench, bench.gpusnap(name), program, result[name])
        shutil.rmtree(bench.gpusnap(name).store)
