"""What the library costs llama.cpp's server, before and after a resume."""

import json
import math
import shutil
from statistics import median

from benchmarks.bench import Bench, say_json
from benchmarks.decode_overhead import PAIRS, estimate
from benchmarks.engines import Engine
from benchmarks.processes import Json

ROUNDS = 3
TOKENS = 256


def seconds_to_decode(server: Engine) -> float:
    reply = json.loads(server.ask("/v1/completions", server.completion("a", TOKENS)))
    return float(reply["timings"]["predicted_ms"]) / 1000


def compare(pairs: list[tuple[Engine, Engine]]) -> Json:
    """Each pair's first round only warms it up."""
    logs = []
    for pair in pairs:
        rounds = [[*map(seconds_to_decode, pair)] for _ in range(1 + ROUNDS)]
        logs.append(median(math.log(ours / plain) for ours, plain in rounds[1:]))
    return estimate(logs) | {"plain_tokens_per_s": TOKENS / rounds[-1][1]}


def measure(bench: Bench, result: Json) -> None:
    from benchmarks.gguf_model import write_gguf

    if not shutil.which("llama-server"):
        raise FileNotFoundError("llama-server is not installed; leave it out with --skip llama")
    gpusnap, model = bench.gpusnap(), bench.tmpfs / "model.gguf"
    write_gguf(model)

    def start(name: str, environment: dict[str, str]) -> Engine:
        return bench.adopt(Engine(["llama-server", "--model", model], bench.log(name), environment))

    pairs = [
        (start(f"ours-{n}", gpusnap.environment()), start(f"plain-{n}", {})) for n in range(PAIRS)
    ]
    for pair in pairs:
        for server in pair:
            server.await_health()
    result["fresh"] = compare(pairs)
    for ours, _ in pairs:
        gpusnap.suspend(ours.pid)
        gpusnap.resume(ours.pid)
    result["resumed"] = compare(pairs)
    say_json("llama.cpp", result)
