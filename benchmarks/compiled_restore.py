"""A server under torch.compile with CUDA graphs: its first start, and restores with no caches."""

import shutil
import time
from pathlib import Path

from benchmarks.bench import Bench, say_json
from benchmarks.cycles import prompt
from benchmarks.dump_restore import say_restore
from benchmarks.processes import START_TIMEOUT_S, Json

RESTORES = 3
TOKENS = 8  # the first comes from the prompt's pass, which is not compiled
CACHES = ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"]


def cache_environment(folder: Path) -> dict[str, str]:
    return {name: str(folder / name.lower()) for name in CACHES}


def uses_cuda_graphs(compiler: Json) -> bool:
    captured = compiler.get("cudagraph_recorded_non_static_inputs")
    return bool(captured) and not compiler.get("cudagraph_skips")


def count_files(folder: Path) -> int:
    return sum(path.is_file() for path in folder.rglob("*"))


def restore(bench: Bench, result: Json) -> None:
    gpusnap, caches = bench.gpusnap("compiled"), bench.disk / "caches"
    environment = gpusnap.environment() | cache_environment(caches)
    shape = "1b" if bench.shape == "8b" else bench.shape

    start = time.perf_counter()
    server = bench.start_server("compiled", environment, "--shape", shape, "--compile")
    server.generate(prompt(9999), TOKENS, 2 * START_TIMEOUT_S)
    result["first_start_s"] = time.perf_counter() - start

    # Another process might tune its kernels differently, so the original is the reference.
    expected = [server.generate(prompt(number), TOKENS) for number in range(RESTORES + 1)]
    result["compiler"] = expected[-1]["compiler"]
    result["cached_files"] = count_files(caches)
    result["processes"] = 1 + len(server.descendants())
    say_json("compiled", result)
    result["dump"] = gpusnap.dump(server)
    say_json("dump", result["dump"])

    result["restores"] = []
    for number in range(RESTORES):
        shutil.rmtree(caches, ignore_errors=True)
        start = time.perf_counter()
        with gpusnap.restored("latest") as report:
            reply = server.generate(prompt(number), TOKENS, START_TIMEOUT_S)
            report["first_reply_s"] = time.perf_counter() - start
        report["identical"] = reply["digest"] == expected[number]["digest"]
        report["compiled_again"] = reply["compiler"] != result["compiler"]
        report["cached_files"] = count_files(caches)
        result["restores"].append(report)
        say_restore(number, report)
