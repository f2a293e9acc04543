"""Times `restore --from` beside rclone's plain download of the same packs, and beside a pull.

Usage: python3 -m benchmarks.remote_restore BUILD REMOTE FOLDER

REMOTE is NAME:PATH as rclone knows it, and holds one dump that this host can restore. Each round
starts with an empty store in FOLDER. It takes root, and finds rclone as snapctl does.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.gpusnap import Gpusnap
from benchmarks.processes import adopt_orphans, end_processes, run_timed, tree_of

ROUNDS = 3
TIMEOUT_S = 1800


def download(gpusnap: Gpusnap, remote: str) -> dict[str, float]:
    rclone = os.environ.get("GPUSNAP_RCLONE", "rclone")
    command = [rclone, "copy", "--transfers=8", f"{remote}/packs"]
    seconds = {}
    for name, options in ("rclone copy", []), ("rclone copy, unchecked", ["--ignore-checksum"]):
        with tempfile.TemporaryDirectory(dir=gpusnap.store.parent) as folder:
            status, seconds[name] = run_timed([*command, folder, *options], TIMEOUT_S)
        if status:
            sys.exit(f"rclone exited {status}")
    return seconds


def restore(gpusnap: Gpusnap, *options: object) -> float:
    report = gpusnap.snapctl("restore", "latest", *options, timeout_s=TIMEOUT_S)
    end_processes(tree_of(report["pid"]))
    return float(report["wall_s"])


def pull_and_restore(gpusnap: Gpusnap, remote: str) -> dict[str, float]:
    pull_s = gpusnap.snapctl("pull", remote, timeout_s=TIMEOUT_S)["wall_s"]
    return {"pull": pull_s, "pull, then restore": pull_s + restore(gpusnap)}


def restore_from(gpusnap: Gpusnap, remote: str) -> dict[str, float]:
    return {"restore --from": restore(gpusnap, "--from", remote)}


def main() -> None:
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    adopt_orphans()
    figures: dict[str, list[float]] = {}
    for way in [download, pull_and_restore, restore_from] * ROUNDS:
        with tempfile.TemporaryDirectory(dir=sys.argv[3]) as folder:
            gpusnap = Gpusnap(Path(sys.argv[1]).resolve(), Path(folder) / "store")
            for name, seconds in way(gpusnap, sys.argv[2]).items():
                figures.setdefault(name, []).append(seconds)
    print(f"{'seconds':30}{'median':>10}{'least':>10}{'most':>10}")
    for name, values in figures.items():
        print(f"{name:30}{statistics.median(values):10.2f}{min(values):10.2f}{max(values):10.2f}")


if __name__ == "__main__":
    main()
