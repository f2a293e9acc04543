"""The order of a run. A stage starts what its chosen parts need, and ends it all afterwards."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import (
    compiling,
    decoding,
    disk,
    dumping,
    limits,
    pausing,
    pooling,
    preallocating,
    proxying,
    reloading,
    scaling,
    serving,
    suspending,
    training,
)
from benchmarks.bench import Bench, PeakWatcher, resident_bytes, say_json
from benchmarks.corpus import part as corpus
from benchmarks.cycles import warm_up
from benchmarks.processes import Json

# The model's files in tmpfs, a process to load them, a watch on the resident memory of `ours`, and
# a heartbeat inside it.
EXTRAS = {"weights", "reloader", "peak", "heartbeat"}

# These are judged against the hardware's limits, so choosing one chooses `limits` too.
NEED_LIMITS = {"snapshot", "ram"}


@dataclass(frozen=True)
class Part:
    """`measure` fills in its result as it goes, so that a failure keeps what came before. `needs`
    names servers, of which `plain` and `twin` lack the library, and EXTRAS."""

    measure: Callable[[Bench, Json], None]
    needs: tuple[str, ...] = ()


STAGES = {
    "hardware": {"limits": Part(limits.measure)},
    "decoding": {"decode": Part(decoding.decode)},
    "suspending": {
        "libraries": Part(corpus.libraries),
        "cycles": Part(suspending.cycles, ("ours", "plain")),  # first, to meet an empty store
        "snapshot": Part(suspending.snapshot, ("ours",)),
        "pause": Part(pausing.measure, ("ours", "plain", "heartbeat")),
        "ram": Part(suspending.ram, ("ours", "plain")),
        "compress": Part(suspending.compress, ("ours", "plain")),
        "memory": Part(suspending.memory, ("ours", "plain", "peak")),  # ends ours
        "launch": Part(suspending.launch),
        "peer": Part(suspending.peer, ("plain", "twin")),
    },
    "pooling": {"pool": Part(pooling.measure)},
    "dumping": {
        "safetensors": Part(reloading.measure, ("weights", "reloader", "plain")),
        "cold": Part(dumping.cold, ("weights",)),  # deletes the weights
        "dump": Part(dumping.dump, ("ours",)),
        "restore": Part(dumping.restore, ("ours", "plain")),
        "serve": Part(proxying.measure, ("ours", "plain")),  # deletes its store
        "redump": Part(dumping.redump, ("second", "plain")),
        "disk": Part(disk.restore, ("second", "plain")),  # ends second
        "peer-criu": Part(dumping.peer, ("plain",)),  # ends plain
    },
    "scaling": {"scale": Part(scaling.measure)},
    "compiling": {"compile": Part(compiling.restore)},
    "training": {"train": Part(training.restore)},
    "carrying": {"corpus": Part(corpus.corpus)},
    "preallocating": {"jax": Part(preallocating.jax)},
    "serving": {
        "vllm-peer": Part(serving.peer),
        "vllm": Part(serving.awake),
        "vllm-asleep": Part(serving.asleep),
    },
}


def set_up(bench: Bench, needs: set[str]) -> None:
    """Starts everything at once, and returns when all is quiet."""
    for name in sorted(needs - EXTRAS):
        environment = {} if name in ("plain", "twin") else bench.gpusnap(name).environment()
        if name == "ours" and "heartbeat" in needs:
            environment = pausing.with_heartbeat(bench, environment)
        bench.start_server(name, environment, "--shape", bench.shape)
    if "reloader" in needs:
        reloading.start(bench)
    try:
        if "weights" in needs:
            dumping.save_weights(bench)
    finally:
        warm_up(*bench.servers.values())
    if "peak" in needs:
        bench.watchers["ours"] = PeakWatcher(bench.servers["ours"])
    if bench.servers:
        say_json("warm, resident", {name: resident_bytes(s) for name, s in bench.servers.items()})
