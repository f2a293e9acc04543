"""Jobs of several ranks."""

from functools import partial
from statistics import median

from benchmarks.figures.rows import Row, identical, if_sound
from benchmarks.figures.times import reply_times
from benchmarks.processes import Json
from benchmarks.ranks import DUMPS


def restore(parts: Json, ranks: int) -> str:
    job, one = parts["ranks"][str(ranks)], parts["ranks"]["1"]
    job_s, one_s = median(reply_times(job)), median(reply_times(one))
    figure = (
        f"{job_s / one_s:.2f}x ({job_s:.3f} s; one process {one_s:.3f} s; "
        f"a reply alone {job['reply_s']:.3f} and {one['reply_s']:.3f} s)"
    )
    return if_sound(identical(job["restores"] + one["restores"]), figure)


def training(parts: Json) -> str:
    part = parts["fsdp"]
    dumps, differing = len(part["dumps"]), len(part["differing"])
    figure = f"{dumps} of {DUMPS} dumps; {differing} of {part['steps']} losses differ"
    return if_sound(dumps == DUMPS and not differing, figure)


def dump_time(parts: Json, key: str) -> str:
    seconds = [dump[key] for dump in parts["fsdp"]["dumps"]]
    return f"worst {max(seconds):.3f} s, median {median(seconds):.3f}"


ROWS = [
    Row("Restore of 2 ranks to first reply", partial(restore, ranks=2)),
    Row("The same of 4 ranks", partial(restore, ranks=4)),
    Row("FSDP, dumped at random moments", training),
    Row("From asking until it has stopped", partial(dump_time, key="stopped_s")),
    Row("The whole dump", partial(dump_time, key="wall_s")),
]
