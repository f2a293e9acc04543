"""vLLM at its defaults: dumps and restores, beside its cold starts and the peer with CRIU."""

import shutil
import time
from contextlib import closing

from benchmarks import engines
from benchmarks.bench import Bench, say, say_json
from benchmarks.corpus.catalogue import CACHES
from benchmarks.engines import Engine
from benchmarks.peer import PeerWithCriu
from benchmarks.processes import Command, Json

RESTORES = {"fresh": 3, "streaming": 1, "used": 1, "asleep": 1}


def start(bench: Bench, name: str, *options: str, through: Command, **environment: str) -> Engine:
    """All share the compilers' caches, which the first finds empty."""
    caches = {each: str(bench.disk / each) for each in [*CACHES, "VLLM_CACHE_ROOT"]}
    model, log = bench.tmpfs / "model", bench.log(name)
    return bench.adopt(
        engines.start_vllm(model, log, *options, through=through, **caches, **environment)
    )


def ours(bench: Bench, result: Json, asleep: bool) -> None:
    with bench.empty_store() as gpusnap:
        through = gpusnap.program, "run", "--store", gpusnap.store
        if asleep:
            server = start(
                bench, "asleep", "--enable-sleep-mode", through=through, **engines.SLEEP_MODE
            )
        else:
            server = start(bench, "awake", through=through)
            server.await_health()
            result["first_start_s"] = time.perf_counter() - server.started
            say(f"a start with empty caches: {result['first_start_s']:.1f} s")
        dumps = engines.dump_in_each_state(gpusnap, server, ["asleep"] if asleep else engines.AWAKE)
        expected = dumps.pop("expected")
        for state, dump in dumps.items():
            say_json(f"dump, {state}", dump)
            restores = [
                engines.try_copy(gpusnap.restored(state), server, expected, asleep)
                for _ in range(RESTORES[state])
            ]
            result[state] = {"dump": dump, "restores": restores}
            say_json(f"restores, {state}", restores)


def peer(bench: Bench, result: Json) -> None:
    """Asleep, or it would save the empty KV cache too. It is lent our way round io_uring."""
    preload = {"LD_PRELOAD": str(bench.build / "benchmarks/libwithout_io_uring.so")}
    server = start(
        bench, "plain", "--enable-sleep-mode", through=(), **engines.SLEEP_MODE, **preload
    )
    with closing(server):
        server.await_health()
        server.logprobs(engines.PROMPTS[0], 1)
        result["later_start_s"] = time.perf_counter() - server.started
        say(f"a start with filled caches: {result['later_start_s']:.1f} s")
        expected = server.answers()
        server.ask("/sleep?level=1", {})
        tool = PeerWithCriu(bench.tmpfs / "peer-images")
        result["peer"] = {"dump": tool.dump(server)}
        result["peer"]["restores"] = [engines.try_copy(tool.restored(), server, expected, True)]
        say_json("peer", result["peer"])


def vllm(bench: Bench, result: Json) -> None:
    if not shutil.which("vllm"):
        say("vllm is not installed, so its figures are not measured")
        return
    engines.write_model(bench.shape, bench.tmpfs / "model")
    ours(bench, result, asleep=False)
    ours(bench, result, asleep=True)
    peer(bench, result)
