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


def start(bench: Bench, name: str, through: Command, can_sleep: bool) -> Engine:
    """All share the compilers' caches, which the first finds empty."""
    if not shutil.which("vllm"):
        raise FileNotFoundError("vllm is not installed; leave it out with --skip serving")
    model = bench.tmpfs / "model"
    if not model.exists():
        engines.write_model(bench.shape, model)
    environment = {each: str(bench.disk / each) for each in [*CACHES, "VLLM_CACHE_ROOT"]}
    environment |= engines.SLEEP_MODE if can_sleep else {}
    options = ["--enable-sleep-mode"] * can_sleep
    return bench.adopt(
        engines.start_vllm(model, bench.log(name), *options, through=through, **environment)
    )


def time_start(server: Engine, result: Json) -> None:
    server.await_health()
    server.logprobs(engines.PROMPTS[0], 1)
    result["start_s"] = time.perf_counter() - server.started
    say(f"the first token came after {result['start_s']:.1f} s")


def peer(bench: Bench, result: Json) -> None:
    """Asleep, or it would save the empty KV cache too. It is lent our way round io_uring."""
    through = "env", f"LD_PRELOAD={bench.build}/benchmarks/libwithout_io_uring.so"
    with closing(start(bench, "plain", through, can_sleep=True)) as server:
        time_start(server, result)
        expected = server.answers()
        server.ask("/sleep?level=1", {})
        tool = PeerWithCriu(bench.tmpfs / "peer-images")
        try:
            result["dump"] = tool.dump(server)
            result["restores"] = [engines.try_copy(tool.restored(), server, expected, True)]
        finally:
            shutil.rmtree(bench.tmpfs / "peer-images")
    say_json("peer", result)


def dump_and_restore(bench: Bench, result: Json, states: list[str]) -> None:
    sleeps = "asleep" in states
    with bench.empty_store() as gpusnap:
        through = gpusnap.program, "run", "--store", gpusnap.store
        with closing(start(bench, states[0], through, sleeps)) as server:
            if sleeps:  # as the peer's did, so it finds what that one compiled
                time_start(server, result)
            dumps = engines.dump_in_each_state(gpusnap, server, states)
        for state in states:
            restores = [
                engines.try_copy(gpusnap.restored(state), server, dumps["expected"], sleeps)
                for _ in range(RESTORES[state])
            ]
            result[state] = {"dump": dumps[state], "restores": restores}
            say_json(state, result[state])


def awake(bench: Bench, result: Json) -> None:
    dump_and_restore(bench, result, engines.AWAKE)


def asleep(bench: Bench, result: Json) -> None:
    dump_and_restore(bench, result, ["asleep"])
