"""Restores from a disk, compressed and not, beside the rate at which that disk can be read."""

import mmap
import os
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, say, say_json
from benchmarks.dump_restore import digests, time_restore
from benchmarks.gpusnap import Gpusnap, SnapctlError, folder_bytes
from benchmarks.processes import Json, Server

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


def files_of(store: Path) -> list[Path]:
    paths = [path for path in store.rglob("*") if path.is_file()]
    return sorted(paths, key=lambda path: path.stat().st_size, reverse=True)


def cold_restore(gpusnap: Gpusnap, server: Server, expected: list[str], *options: object) -> Json:
    for path in files_of(gpusnap.store):
        drop_from_page_cache(path)
    before = bytes_from_disks()
    report = time_restore(partial(gpusnap.restored, "latest", *options), server, 0, expected)
    sizes = {"read_bytes": bytes_from_disks() - before, "store_bytes": folder_bytes(gpusnap.store)}
    say_json(" ".join(map(str, [gpusnap.store.name, *options])), sizes)
    return report | sizes


def restore(bench: Bench, result: Json) -> None:
    """The uncompressed dump is written last, and the disk's rate is measured on what has just been
    read, so that any cache behind the disk favours what the default is set against."""
    server, expected = bench.running("second"), digests(bench.servers["plain"], 0)
    auto, none = (Gpusnap(bench.build, bench.disk / name) for name in ("auto", "none"))
    dumps, restores = result["dumps"], result["restores"] = {}, {}
    dumps["auto"] = auto.snapctl(
        "dump", server.pid, "--store", auto.store, "--compress", "auto", "--leave-running"
    )
    dumps["none"] = none.dump(server, "--compress", "none")
    say_json("dumps", dumps)

    restores["auto"] = cold_restore(auto, server, expected)
    restores["none"] = cold_restore(none, server, expected)
    result["direct_bytes_per_s"] = round(direct_read_rate(files_of(none.store)))
    say_json("the disk's bytes per second", result["direct_bytes_per_s"])

    restores["cached"] = cold_restore(auto, server, expected, "--io", "cached")
    try:
        restores["cufile"] = cold_restore(auto, server, expected, "--io", "cufile")
    except SnapctlError as error:  # many hosts lack it
        restores["cufile"] = {"failure": str(error).strip()}
        say(f"--io cufile: {error}")
    for gpusnap in auto, none:
        shutil.rmtree(gpusnap.store, ignore_errors=True)
