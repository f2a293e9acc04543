"""vLLM at its defaults: dumps and restores, beside its cold starts and the peer with CRIU."""

import itertools
import math
import os
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

from benchmarks import engines, vllm_resume
from benchmarks.bench import Bench, say, say_json
from benchmarks.corpus.catalogue import CACHES
from benchmarks.decode_overhead import estimate
from benchmarks.engines import Engine
from benchmarks.gpusnap import Gpusnap
from benchmarks.peer import PeerWithCriu
from benchmarks.processes import Command, Json

RESTORES = {"fresh": 3, "streaming": 1, "used": 1, "asleep": 1}
CACHE_VARIABLES = *CACHES, "VLLM_CACHE_ROOT"
PAIRS = 3
SMALL_CACHE = "--gpu-memory-utilization=0.1", "--kv-cache-memory-bytes=2G", "--max-model-len=2048"
FEW_CPUS = 4, 2
READ_BYTES = 1 << 20


def start(bench: Bench, name: str, through: Command, can_sleep: bool, *more: str) -> Engine:
    """All share the compilers' caches, which the first finds empty."""
    if not shutil.which("vllm"):
        raise FileNotFoundError("vllm is not installed; leave it out with --skip serving")
    model = bench.tmpfs / "model"
    if not model.exists():
        engines.write_model(bench.shape, model)
    environment = {each: str(bench.disk / each) for each in CACHE_VARIABLES}
    environment |= engines.SLEEP_MODE if can_sleep else {}
    options = [*more, *["--enable-sleep-mode"] * can_sleep]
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
        result["sleep"] = vllm_resume.cycles(vllm_resume.SleepMode(server), 0, server, expected)
        vllm_resume.request_times(server, 1)
        result["request_s"] = vllm_resume.request_times(server, 2)
        server.ask("/sleep?level=1", {})
        tool = PeerWithCriu(bench.tmpfs / "peer-images")
        try:
            result["dump"] = tool.dump(server)
            result["restores"] = [engines.try_copy(tool.restored(), server, expected, True)]
        finally:
            shutil.rmtree(bench.tmpfs / "peer-images")
    say_json("peer", result)


def dump_and_restore(
    bench: Bench, gpusnap: Gpusnap, result: Json, states: list[str]
) -> tuple[Engine, list[Json]]:
    """Gives the server, which has ended, and its answers."""
    sleeps = "asleep" in states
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
    return server, dumps["expected"]


@contextmanager
def on_cpus(count: int) -> Iterator[None]:
    """For this thread, and so for the threads and processes that it starts."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def read_time(store: Path, threads: int) -> float:
    def read(path: Path) -> None:
        buffer = bytearray(READ_BYTES)
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                continue

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, filter(Path.is_file, store.rglob("*"))))
    return time.perf_counter() - start


def redump(bench: Bench, pid: int, server: Engine, expected: list[Json]) -> Json:
    """A dump that ends the server and meets an empty store, and its restores."""
    with bench.empty_store() as gpusnap:

        def restore() -> Json:
            return engines.try_copy(gpusnap.restored("latest"), server, expected)

        result: Json = {"dump": gpusnap.snapctl("dump", pid, "--store", gpusnap.store)}
        result["restores"] = [restore() for _ in range(RESTORES["fresh"])]
        for count in FEW_CPUS:
            with on_cpus(count):
                result[f"{count} CPUs"] = restore() | {"read_s": read_time(gpusnap.store, count)}
    say_json("first dump", result)
    return result


def awake(bench: Bench, result: Json) -> None:
    """Copies of the fresh server stand in for more starts, which take a minute each."""
    with bench.empty_store() as gpusnap:
        server, expected = dump_and_restore(bench, gpusnap, result, engines.AWAKE)
        with gpusnap.restored("fresh") as copy:
            server.answers()
            result["first"] = redump(bench, copy["pid"], server, expected)
        with gpusnap.restored("fresh") as copy:
            server.answers()
            result |= vllm_resume.measure(bench, copy["pid"], server, expected)


def asleep(bench: Bench, result: Json) -> None:
    with bench.empty_store() as gpusnap:
        dump_and_restore(bench, gpusnap, result, ["asleep"])


def pool(bench: Bench, result: Json) -> None:
    """vLLM sizes its cache by what is free, so the first server sleeps while the second starts."""
    with bench.empty_store() as gpusnap, ExitStack() as servers:
        settings = "--store", gpusnap.store, "--pool", bench.tmpfs.name
        through = "env", "GPUSNAP_LOG=info", gpusnap.program, "run", *settings
        members: list[tuple[Engine, list[Json]]] = []
        for name in "first", "second":
            for earlier, _ in members:
                gpusnap.suspend(earlier.pid, "--wake-on-use")
            server = servers.enter_context(closing(start(bench, name, through, can_sleep=False)))
            server.await_health()
            members.append((server, server.answers()))
        result["swaps"] = vllm_resume.swaps(members)


def throughput(bench: Bench, result: Json) -> None:
    """Servers differ from start to start, so several share the card, with small caches."""
    with bench.empty_store() as gpusnap, ExitStack() as servers:
        sides = {"ours": (gpusnap.program, "run", "--store", gpusnap.store), "plain": ()}

        def start_small(name: str, through: Command) -> Engine:
            return servers.enter_context(closing(start(bench, name, through, False, *SMALL_CACHE)))

        pairs = [[start_small(f"{side}-{n}", sides[side]) for side in sides] for n in range(PAIRS)]
        for server in itertools.chain(*pairs):
            server.await_health()
        for state in "fresh", "resumed":
            rates = [
                [median(vllm_resume.tokens_per_second(each)) for each in pair] for pair in pairs
            ]
            result[state] = estimate([math.log(plain / ours) for ours, plain in rates])
            for ours, _ in pairs:
                gpusnap.suspend(ours.pid)
                gpusnap.resume(ours.pid)
    say_json("throughput", result)
