"""Jobs of several ranks, with a GPU for each if the host has enough, and otherwise sharing."""

import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, say, say_json
from benchmarks.cycles import prompt, warm_up
from benchmarks.dump_restore import digests, time_restore
from benchmarks.engines import free_port
from benchmarks.gpusnap import Gpusnap
from benchmarks.processes import (
    ROOT,
    START_TIMEOUT_S,
    Command,
    Job,
    Json,
    Server,
    example,
    wait_for,
)
from benchmarks.training_restore import await_step, last_step, losses

RESTORES = 3
DUMPS = 20
TRAINING_RANKS = 4
DELAY_MAX_S = 0.3
STEPS_AFTER = 5
PHASES_TO_STOP = "check", "prepare", "reread", "ahead", "drain"


def gpu_count() -> int:
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return len(visible.split(","))
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    return len(subprocess.check_output(query).split())


def obstacle(ranks: int) -> str | None:
    if ranks > gpu_count() and not os.environ.get("NCCL_LIBRARY"):
        return f"{ranks} ranks need as many GPUs, or NCCL 2.30 or later in NCCL_LIBRARY"
    return None


def launcher(gpusnap: Gpusnap, ranks: int, plain: bool = False) -> Command:
    """The words before a job's command. A plain job has the same settings, but not the library."""
    if why := obstacle(ranks):
        raise RuntimeError(why)
    preload = "LD_PRELOAD=" + os.environ.get("NCCL_LIBRARY", "")
    settings = ["OMP_NUM_THREADS=1", preload]
    if ranks > gpu_count():
        settings += ["NCCL_MULTI_RANK_GPU_ENABLE=1", "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES=1"]
    run = [gpusnap.program, "run", "--store", gpusnap.store, *["--single-host"] * (gpu_count() > 1)]
    return ["env", *settings, *run, *["env", preload] * plain]


def llama(shape: str, ranks: int) -> Command:
    return example("serve_parallel.py", f"--shape={shape}", f"--ranks={ranks}")


def restore(bench: Bench, result: Json) -> None:
    for ranks in 1, 2, 4:
        with bench.empty_store() as gpusnap:
            command = [*launcher(gpusnap, ranks), *llama(bench.shape, ranks)]
            server = bench.adopt(Server(command, bench.log(f"ranks-{ranks}"), {}))
            warm_up(server)
            expected = [digests(server, number) for number in range(RESTORES)]
            part = result[str(ranks)] = {"reply_s": server.generate(prompt(0), 1)["seconds"]}
            part["dump"] = gpusnap.dump(server)
            say_json(f"{ranks} ranks", part)
            part["restores"] = [
                time_restore(partial(gpusnap.restored, "latest"), server, number, each)
                for number, each in enumerate(expected)
            ]


@contextmanager
def training(gpusnap: Gpusnap, shape: str, log: Path, plain: bool = False) -> Iterator[Job]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={TRAINING_RANKS}"]
    script = [f"--master-port={free_port()}", ROOT / "examples/train.py", f"--shape={shape}"]
    command = [*launcher(gpusnap, TRAINING_RANKS, plain), *torchrun, *script]
    with closing(Job(command, log, {"GPUSNAP_KEEP": "2"})) as job:
        try:
            yield job
        except Exception:
            say(job.describe())
            raise


def dump_training(gpusnap: Gpusnap, shape: str, logs: Path, result: Json) -> None:
    """Dumps FSDP training at random moments, kills it, and restores the last dump. The plain run
    comes afterwards, so that it does not slow the dumps."""
    moments, result["dumps"] = random.Random(0), []
    with training(gpusnap, shape, logs / "fsdp.log") as ours:
        await_step(ours, 2)
        for number in range(1, DUMPS + 1):
            time.sleep(moments.uniform(0, DELAY_MAX_S))
            dump = gpusnap.snapctl("dump", ours.pid, "--leave-running")
            dump["stopped_s"] = sum(dump["phases"].get(name, 0) for name in PHASES_TO_STOP)
            result["dumps"].append(dump)
            say_json(f"dump {number}: {dump['wall_s']:.3f} s", dump["phases"])
            await_step(ours, last_step(ours) + 2)
        ours.close()
        earlier, end = ours.output(), last_step(ours) + STEPS_AFTER
        with gpusnap.restored("latest") as result["restore"]:
            wait_for(lambda: last_step(ours) >= end, f"the copy's step {end}", START_TIMEOUT_S)
    copied = losses(ours.output().removeprefix(earlier))
    result["restored_at"], result["steps"] = copied[0][0], copied[-1][0]
    with training(gpusnap, shape, logs / "plain-fsdp.log", plain=True) as plain:
        plain.await_output(f"^step {result['steps']} loss .*\n", 2 * START_TIMEOUT_S)
    expected = dict(losses(plain.output()))
    result["differing"] = [step for step, loss in losses(ours.output()) if loss != expected[step]]


def train(bench: Bench, result: Json) -> None:
    with bench.empty_store() as gpusnap:
        dump_training(gpusnap, "small" if bench.shape == "small" else "gpt2", bench.disk, result)
