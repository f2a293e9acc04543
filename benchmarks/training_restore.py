"""A training job that is dumped by a signal, killed and restored, beside one that is left alone."""

import re
import signal

from benchmarks.bench import Bench, say, say_json
from benchmarks.processes import START_TIMEOUT_S, Job, Json, example, wait_for

STEPS = 40  # before each dump, and before the kill; an epoch has 32
DUMPS = 2
STEPS_AFTER = 100


def losses(output: str) -> list[tuple[int, str]]:
    lines = re.findall(r"^step (\d+) loss (\S+)\n", output, re.MULTILINE)
    return [(int(step), loss) for step, loss in lines]


def last_step(job: Job) -> int:
    return max(losses(job.output()), default=(0, ""))[0]


def await_step(job: Job, step: int) -> None:
    job.await_output(f"^step {step} loss .*\n")


def restore(bench: Bench, result: Json) -> None:
    gpusnap = bench.gpusnap("trainer")
    command = example("train.py", "--shape", "small" if bench.shape == "small" else "gpt2")
    environment = gpusnap.environment() | {"GPUSNAP_ON_SIGNAL": "dump"}
    ours = bench.adopt(Job(command, bench.log("trainer"), environment))
    plain = bench.adopt(Job(command, bench.log("plain-trainer"), {}))

    await_step(ours, STEPS)
    for number in range(1, DUMPS + 1):
        ours.process.send_signal(signal.SIGUSR2)
        ours.await_output(rf"(?s)(^gpusnap: .*?){{{number}}}")
        await_step(ours, last_step(ours) + STEPS)
    ours.close()
    result["killed_at"] = last_step(ours)
    earlier = ours.output()
    say("\n".join(re.findall(r"^gpusnap: .*", earlier, re.MULTILINE)))

    end = result["killed_at"] + STEPS_AFTER
    with gpusnap.restored("latest") as result["restore"]:
        say_json("restore", result["restore"])
        wait_for(lambda: last_step(ours) >= end, f"the copy's step {end}", START_TIMEOUT_S)
    copied = losses(ours.output().removeprefix(earlier))
    await_step(plain, copied[-1][0])
    expected = dict(losses(plain.output()))

    result["restored_at"] = copied[0][0]
    result["steps"] = len(copied)
    result["differing"] = [
        step for step, loss in losses(earlier) + copied if loss != expected[step]
    ]
    result["losses"] = [float.fromhex(expected[step]) for step in (1, end)]
    say_json("training", {name: value for name, value in result.items() if name != "restore"})
