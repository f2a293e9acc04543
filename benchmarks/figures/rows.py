"""What a row of the table is, and the comparisons that many of them make."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.figures import times
from benchmarks.processes import Json

MIB = 1 << 20
WRONG = ", but WRONG"


@dataclass(frozen=True)
class Row:
    """`limit` says what the hardware allows."""

    what: str
    find: Callable[[Json], str]
    limit: Callable[[Json], str] | None = None


def if_sound(sound: bool, figure: str) -> str:
    """Marks a figure whose program gave a wrong answer, which fails the run."""
    return figure if sound else figure + WRONG


def identical(samples: list[Json]) -> bool:
    return all(each["identical"] for each in samples)


def compare(ours: float, other: float, name: str, sound: bool = True) -> str:
    return if_sound(sound, f"{other / ours:.2f}x ({ours:.3f} s; {name} {other:.2f} s)")


def beside_peer(find: Callable[[Json], times.Pair]) -> Callable[[Json], str]:
    return lambda parts: compare(*find(parts), "peer")


def with_noise(estimate: Json) -> str:
    return f"{estimate['added']:+.2%} (noise {estimate['noise']:.2%})"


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
