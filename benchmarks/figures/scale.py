"""How time and host memory grow with bytes, and with allocations."""

from functools import partial
from statistics import median

from benchmarks.figures.rows import MIB, Row, identical, if_sound
from benchmarks.processes import Json

# For each thing that grows: the unit of its times, and how many of those a second for each one is.
UNITS = {"bytes": ("ms/GB", 1e12), "allocations": ("us each", 1e6)}


def loads_of(parts: Json, what: str) -> tuple[Json, Json]:
    return parts["scale"][f"few_{what}"], parts["scale"][f"many_{what}"]


def wall_times(load: Json, command: str) -> list[float]:
    return [run[command]["wall_s"] for run in load["runs"]]


def time_for_each(parts: Json, what: str, command: str) -> str:
    """Compared without the fixed cost, which would flatter the larger load. The noise hides it if
    the smaller adds no more to the fixed cost than that usually varies by."""
    loads, (unit, factor) = loads_of(parts, what), UNITS[what]
    empty = wall_times(parts["scale"]["empty"], command)
    fixed_s = median(empty)

    def costs(less_s: float) -> list[float]:
        return [(median(wall_times(load, command)) - less_s) / load[what] for load in loads]

    (few, many), whole = costs(fixed_s), costs(0)
    figure = (
        f"{few * factor:.1f} then {many * factor:.1f} {unit}; "
        f"with the fixed {fixed_s:.3f} s, {whole[0] * factor:.1f} then {whole[1] * factor:.1f}"
    )
    sound = identical([run for load in loads for run in load["runs"]])
    if few * loads[0][what] <= 2 * median(abs(each - fixed_s) for each in empty):
        return if_sound(sound, f"{figure}, but within the noise")
    return if_sound(sound, f"{many / few:.2f}x ({figure})")


def link_limit(parts: Json, way: str) -> str:
    return f"{UNITS['bytes'][1] / parts['limits'][way]:.1f} ms/GB on the link"


def host_memory(parts: Json, what: str) -> str:
    few, many = loads_of(parts, what)
    steady, peak = (
        median(run[name] for run in many["runs"]) - median(run[name] for run in few["runs"])
        for name in ("resident_bytes", "peak_resident_bytes")
    )
    plain = many["plain_resident_bytes"] - few["plain_resident_bytes"]
    added = many["bytes"] - few["bytes"]
    return (
        f"{steady / added:.3%} ({steady / MIB:+.1f} MiB), "
        f"{peak / added:.3%} ({peak / MIB:+.1f} MiB) at the peak; "
        f"without the library {plain / MIB:+.1f} MiB"
    )


def weights_rate(parts: Json, number: int) -> str:
    """The link would move the coded bytes, which are those that the first suspend stored."""
    cycles = parts["large-model"]["cycles"]
    least_s = cycles[0]["suspend"]["stored_bytes"] / parts["limits"]["to_device"]
    resume = cycles[number]["resume"]
    share, whole = least_s / resume["phases"]["transfer"], least_s / resume["wall_s"]
    figure = f"{share:.0%} of the link; {whole:.0%} over all {resume['wall_s']:.2f} s"
    return if_sound(identical(cycles), figure)


ROWS = [
    Row(
        "Suspend per byte, 6 to 60 GB",
        partial(time_for_each, what="bytes", command="suspend"),
        partial(link_limit, way="to_host"),
    ),
    Row(
        "Resume per byte",
        partial(time_for_each, what="bytes", command="resume"),
        partial(link_limit, way="to_device"),
    ),
    Row("Host memory that it adds", partial(host_memory, what="bytes")),
    Row(
        "Suspend per allocation, 10,000 to 100,000",
        partial(time_for_each, what="allocations", command="suspend"),
    ),
    Row("Resume per allocation", partial(time_for_each, what="allocations", command="resume")),
    Row("Host memory that it adds", partial(host_memory, what="allocations")),
    Row("Transfer of 60 GB of weights", partial(weights_rate, number=1)),
    Row("The same, the first time", partial(weights_rate, number=0)),
]
