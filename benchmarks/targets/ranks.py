"""Jobs of several ranks."""

from functools import partial
from statistics import median

from benchmarks.processes import Json
from benchmarks.ranks import DUMPS
from benchmarks.targets.rows import Finding, Row, identical, if_sound
from benchmarks.times import reply_times


def restore(parts: Json, ranks: int) -> Finding:
    job, one = parts["ranks"][str(ranks)], parts["ranks"]["1"]
    job_s, one_s = median(reply_times(job)), median(reply_times(one))
    figure = (
        f"{job_s / one_s:.2f}x ({job_s:.3f} s; one process {one_s:.3f} s; "
        f"a reply alone {job['reply_s']:.3f} and {one['reply_s']:.3f} s)"
    )
    return if_sound(identical(job["restores"] + one["restores"]), figure, job_s <= 1.5 * one_s)


def training(parts: Json) -> Finding:
    part = parts["fsdp"]
    dumps, differing = len(part["dumps"]), len(part["differing"])
    figure = f"{dumps} of {DUMPS} dumps; {differing} of {part['steps']} losses differ"
    return figure, dumps == DUMPS and not differing


def dump_time(parts: Json, key: str) -> Finding:
    seconds = [dump[key] for dump in parts["fsdp"]["dumps"]]
    return f"worst {max(seconds):.3f} s, median {median(seconds):.3f}", max(seconds) <= 2


ROWS = [
    Row("Restore of 2 ranks to first reply", "<= 1.5x one process", partial(restore, ranks=2)),
    Row("The same of 4 ranks", "<= 1.5x one process", partial(restore, ranks=4)),
    Row("FSDP, dumped at random moments", "none fails; the same losses", training),
    Row("From asking until it has stopped", "<= 2 s", partial(dump_time, key="stopped_s")),
    Row("The whole dump", "<= 2 s", partial(dump_time, key="wall_s")),
]
