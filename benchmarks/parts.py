"""The order of a run. A stage starts what its chosen parts need, and ends it all afterwards."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import (
    commands,
    compiled_restore,
    decode_overhead,
    disk_restore,
    dump_restore,
    jax_preallocation,
    limits,
    llama_throughput,
    pool_swap,
    ranks,
    safetensors_load,
    scale,
    serve_latency,
    snapshot_pause,
    suspend_resume,
    training_restore,
    vllm_agent,
    vllm_models,
    vllm_restore,
)
from benchmarks.bench import Bench, PeakWatcher, resident_bytes, say_json
from benchmarks.corpus import part as corpus
from benchmarks.cycles import warm_up
from benchmarks.processes import Json

# The model's files in tmpfs, a process to load them, a watch on the resident memory of `ours`, and
# a heartbeat inside it.
EXTRAS = {"weights", "reloader", "peak", "heartbeat"}

# These are shown beside the hardware's limits, so choosing one chooses `limits` too.
NEED_LIMITS = {"snapshot", "ram", "large-model", "vllm"}


@dataclass(frozen=True)
class Part:
    """`measure` fills in its result as it goes, so that a failure keeps what came before. `needs`
    names servers, of which `plain` and `twin` lack the library, and EXTRAS."""

    measure: Callable[[Bench, Json], None]
    needs: tuple[str, ...] = ()


STAGES = {
    "hardware": {"limits": Part(limits.measure)},
    "decoding": {"decode": Part(decode_overhead.decode)},
    "generating": {"llama": Part(llama_throughput.measure)},
    "suspending": {
        "libraries": Part(corpus.libraries),
        "cycles": Part(suspend_resume.cycles, ("ours", "plain")),  # first, to meet an empty store
        "snapshot": Part(suspend_resume.snapshot, ("ours",)),
        "pause": Part(snapshot_pause.measure, ("ours", "plain", "heartbeat")),
        "ram": Part(suspend_resume.ram, ("ours", "plain")),
        "compress": Part(suspend_resume.compress, ("ours", "plain")),
        "memory": Part(suspend_resume.memory, ("ours", "plain", "peak")),  # ends ours
        "launch": Part(suspend_resume.launch),
        "peer": Part(suspend_resume.peer, ("plain", "twin")),
    },
    "pooling": {"pool": Part(pool_swap.measure)},
    "dumping": {
        "safetensors": Part(safetensors_load.measure, ("weights", "reloader", "plain")),
        "cold": Part(dump_restore.cold, ("weights",)),  # deletes the weights
        "dump": Part(dump_restore.dump, ("ours",)),
        "restore": Part(dump_restore.restore, ("ours", "plain")),
        "serve": Part(serve_latency.measure, ("ours", "plain")),  # deletes its store
        "redump": Part(dump_restore.redump, ("second", "plain")),
        "disk": Part(disk_restore.restore, ("second", "plain")),  # ends second
        "peer-criu": Part(dump_restore.peer, ("plain",)),  # ends plain
    },
    "scaling": {"scale": Part(scale.measure), "large-model": Part(scale.weights)},
    "compiling": {"compile": Part(compiled_restore.restore)},
    "training": {"train": Part(training_restore.restore)},
    "sharding": {"ranks": Part(ranks.restore), "fsdp": Part(ranks.train)},
    "carrying": {"corpus": Part(corpus.corpus)},
    "preallocating": {"jax": Part(jax_preallocation.jax)},
    "commanding": {"commands": Part(commands.measure)},
    "serving": {
        "vllm-peer": Part(vllm_restore.peer),
        "vllm": Part(vllm_restore.awake),
        "vllm-asleep": Part(vllm_restore.asleep),
        "vllm-agent": Part(vllm_agent.measure),
        "vllm-pool": Part(vllm_restore.pool),
        "vllm-throughput": Part(vllm_restore.throughput),
        "vllm-models": Part(vllm_models.many),
        "vllm-replicas": Part(vllm_models.replicas),
    },
}


def set_up(bench: Bench, needs: set[str]) -> None:
    """Starts everything at once, and returns when all is quiet."""
    for name in sorted(needs - EXTRAS):
        environment = {} if name in ("plain", "twin") else bench.gpusnap(name).environment()
        if name == "ours" and "heartbeat" in needs:
            environment = snapshot_pause.with_heartbeat(bench, environment)
        bench.start_server(name, environment, "--shape", bench.shape)
    if "reloader" in needs:
        safetensors_load.start(bench)
    try:
        if "weights" in needs:
            dump_restore.save_weights(bench)
    finally:
        warm_up(*bench.servers.values())
    if "peak" in needs:
        bench.watchers["ours"] = PeakWatcher(bench.servers["ours"])
    if bench.servers:
        say_json("warm, resident", {name: resident_bytes(s) for name, s in bench.servers.items()})
