"""What a row of the table is, and the comparisons that many of them make."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import times
from benchmarks.processes import Json

MIB = 1 << 20

# The figure, and whether it meets the target: None if the noise leaves that open.
Finding = tuple[str, bool | None]


@dataclass(frozen=True)
class Row:
    """One without a target is for information, and fails only if the program's answers were
    wrong. `limit` says what the hardware allows."""

    what: str
    target: str | None
    find: Callable[[Json], Finding]
    limit: Callable[[Json], str] | None = None


def if_sound(sound: bool, figure: str, met: bool | None = True) -> Finding:
    return (figure, met) if sound else (f"{figure}, but WRONG", False)


def identical(samples: list[Json]) -> bool:
    return all(each["identical"] for each in samples)


def at_most(most: float, value: float, noise: float) -> bool | None:
    return value <= most if abs(value - most) >= noise else None


def compare(ours: float, other: float, name: str, factor: float, sound: bool = True) -> Finding:
    figure = f"{other / ours:.2f}x ({ours:.3f} s; {name} {other:.2f} s)"
    return if_sound(sound, figure, other / ours >= factor)


def beside_peer(find: Callable[[Json], times.Pair], factor: int) -> Callable[[Json], Finding]:
    return lambda parts: compare(*find(parts), "peer", factor)


def time_at(size: int, rate: float, way: str) -> str:
    return f"{size / rate:.3f} s {way} at {rate / 1e9:.1f} GB/s"


def saving_limit(parts: Json, size: int) -> str:
    """For the bytes as they are. Compression can beat it."""
    return time_at(size, parts["limits"]["to_host"], "on the link")


def loading_limit(parts: Json, size: int, tmpfs_read: str | None = "tmpfs_read") -> str:
    """The same the other way, and for the named rate of tmpfs."""
    limits = parts["limits"]
    link = time_at(size, limits["to_device"], "on the link")
    return f"{link}; {time_at(size, limits[tmpfs_read], 'from tmpfs')}" if tmpfs_read else link
