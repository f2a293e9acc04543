"""A restore from a store on disk, beside the rate at which that disk can be read."""

import mmap
import os
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, say_json
from benchmarks.dumping import digests, time_restore
from benchmarks.gpusnap import Gpusnap, folder_bytes
from benchmarks.processes import Json

READERS = 16
READ_BYTES = 4 << 20
READING_S = 5


@contextmanager
def opened(path: Path, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def drop_from_page_cache(path: Path) -> None:
    with opened(path) as file:
        os.fsync(file)
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_from_disks() -> int:
    """All that the machine has read from block devices."""
    counts = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
    return int(counts["pgpgin"]) << 10


def read_directly(paths: list[Path], deadline: float) -> int:
    total = 0
    with mmap.mmap(-1, READ_BYTES) as buffer:  # aligned, as O_DIRECT needs
        for path in paths:
            with opened(path, os.O_DIRECT) as file:
                for offset in range(0, os.fstat(file).st_size, READ_BYTES):
                    if time.perf_counter() > deadline:
                        return total
                    total += os.preadv(file, [buffer], offset)
    return total


def direct_read_rate(paths: list[Path]) -> float:
    shares = [paths[first::READERS] for first in range(READERS)]
    start = time.perf_counter()
    with ThreadPoolExecutor(READERS) as pool:
        total = sum(pool.map(partial(read_directly, deadline=start + READING_S), shares))
    return total / (time.perf_counter() - start)


def restore(bench: Bench, result: Json) -> None:
    """The disk's rate is measured last, so that any cache behind it favours that figure."""
    gpusnap, server = Gpusnap(bench.build, bench.disk / "store"), bench.running("second")
    result["dump"] = gpusnap.dump(server)
    say_json("dump", result["dump"])
    paths = [path for path in gpusnap.store.rglob("*") if path.is_file()]
    paths.sort(key=lambda path: path.stat().st_size, reverse=True)
    expected = digests(bench.servers["plain"], 0)

    for path in paths:
        drop_from_page_cache(path)
    before = bytes_from_disks()
    result["restore"] = time_restore(partial(gpusnap.restored, "latest"), server, 0, expected)
    sizes = {"read_bytes": bytes_from_disks() - before, "store_bytes": folder_bytes(gpusnap.store)}
    sizes["direct_bytes_per_s"] = round(direct_read_rate(paths))
    result |= sizes
    say_json("disk", sizes)
    shutil.rmtree(gpusnap.store, ignore_errors=True)
