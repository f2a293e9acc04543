"""Times a store of 10,000 snapshots and 16 million chunks beside an empty one. Needs no GPU.

Usage: python benchmarks/crowded_store.py BUILD FOLDER

The stores are made in FOLDER and deleted afterwards. The packs are sparse, and take 600 MB. The
page cache is warm, but for the rows marked cold: before those, each file's pages are dropped, while
inodes and folders stay cached.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

SNAPSHOTS = 10_000
ROUNDS = 7
LATER_SNAPSHOTS = 4


def drop_pages(store: Path) -> None:
    for path in store.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Trial:
    def __init__(self, build: Path):
        self.build = build
        self.environment = os.environ | {"LD_LIBRARY_PATH": str(build / "tests/driver")}
        self.figures: dict[str, list[float]] = defaultdict(list)

    def run(self, program: str, *words: object) -> bytes:
        command = [str(self.build / program), *map(str, words)]
        return subprocess.check_output(command, env=self.environment)

    def time_snapctl(self, name: str, *words: object) -> None:
        start = time.perf_counter()
        self.run("tools/snapctl/snapctl", *words)
        self.figures[f"{name}, ms"].append((time.perf_counter() - start) * 1000)

    def time_snapshots(self, name: str, store: Path, later: int = LATER_SNAPSHOTS) -> None:
        """One right after another, so that each meets whatever the last left running."""
        shim = {"LD_PRELOAD": str(self.build / "shim/libgpusnap.so"), "GPUSNAP_STORE": str(store)}
        with subprocess.Popen(
            [self.build / "tests/programs/buffers"],
            env=self.environment | shim,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        ) as program:
            assert program.stdin
            assert program.stdout
            program.stdout.readline()
            self.time_snapctl(f"snapshot 1, {name}", "snapshot", program.pid)
            for number in range(2, 2 + later):
                program.stdin.write(b"step\n")
                program.stdout.readline()
                self.time_snapctl(f"snapshot {number}, {name}", "snapshot", program.pid)
            program.communicate()

    def time_need(self, store: Path, whose: str) -> None:
        report = json.loads(self.run("benchmarks/crowded_store", "need", store, whose))
        for key, value in report.items():
            self.figures[f"16 GB, {whose}, {key}"].append(value)


def measure(trial: Trial, folder: Path) -> None:
    crowded, empty = folder / "crowded", folder / "empty"
    trial.run("benchmarks/crowded_store", "fill", crowded, SNAPSHOTS)
    made = set(crowded.glob("*/*"))
    trial.time_snapshots("crowded, no index", crowded, later=0)
    drop_pages(crowded)
    trial.time_snapshots("crowded, cold", crowded, later=0)
    drop_pages(crowded)
    trial.time_snapctl("list, cold", "list", "--store", crowded)
    for _ in range(ROUNDS):
        # Each round's program must find its bytes in neither store.
        for path in set(crowded.glob("*/*")) - made:
            path.unlink()
        for whose in ("own", "other", "new"):
            trial.time_need(crowded, whose)
        trial.time_snapctl("list", "list", "--store", crowded)
        trial.time_snapctl("list --json", "list", "--json", "--store", crowded)
        trial.time_snapshots("empty", empty)
        trial.time_snapshots("crowded", crowded)
        shutil.rmtree(empty)


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    trial = Trial(Path(sys.argv[1]).resolve())
    with tempfile.TemporaryDirectory(dir=sys.argv[2]) as folder:
        measure(trial, Path(folder).resolve())
    print(f"{'':40}{'median':>10}{'least':>10}{'most':>10}")
    for name, values in sorted(trial.figures.items()):
        print(f"{name:40}{statistics.median(values):10.1f}{min(values):10.1f}{max(values):10.1f}")


if __name__ == "__main__":
    main()
