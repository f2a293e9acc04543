"""The obvious alternative to a resume: a warm process loads its safetensors files again."""

import os
import sys
import time
from contextlib import closing

from benchmarks.bench import Bench, say_json
from benchmarks.cycles import prompt
from benchmarks.gpusnap import folder_bytes
from benchmarks.processes import ROOT, Json, Program

BACKENDS = ["mmap", "pread"] * 2  # the ways that safetensors has to read a file
DEVICE = "cuda"


def start(bench: Bench) -> None:
    """It imports while the servers start, and takes no GPU memory until it is told to build."""
    module = [sys.executable, "-m", "benchmarks.safetensors_loader"]
    paths = [ROOT, ROOT / "examples", *filter(None, [os.environ.get("PYTHONPATH")])]
    program = Program(
        [*module, bench.shape, bench.tmpfs / "weights", DEVICE],
        bench.log("reloader"),
        {"PYTHONPATH": os.pathsep.join(map(str, paths))},
    )
    bench.programs["reloader"] = bench.adopt(program)


def measure(bench: Bench, result: Json) -> None:
    result["weights_bytes"] = folder_bytes(bench.tmpfs / "weights")
    result["loads"] = []
    with closing(bench.programs["reloader"]) as program:
        program.ask_json(f"build {prompt(9999)}")
        for number, backend in enumerate(BACKENDS):
            expected = bench.servers["plain"].generate(prompt(number), 1)["digest"]
            load = {"backend": backend, **program.ask_json("free")}
            if load["held_bytes"] > result["weights_bytes"] / 2:
                raise RuntimeError(f"it still holds {load['held_bytes']} bytes of the GPU's")
            start_s = time.perf_counter()
            reply = program.ask_json(f"load {backend} {prompt(number)}")
            load["first_reply_s"] = time.perf_counter() - start_s
            load |= {"load_s": reply["load_s"], "identical": reply["digest"] == expected}
            result["loads"].append(load)
            say_json(f"load {number + 1}", load)
