"""Measures gpusnap against its targets, beside NVIDIA's checkpoint, from a built tree.

Exits 1 if a part failed or a measured target was missed, or is within the noise.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import closing
from pathlib import Path

import pynvml

from benchmarks.bench import Bench
from benchmarks.parts import PARTS
from benchmarks.processes import ROOT, Json
from benchmarks.targets import FAILING, format_table, judge

CHOICES = [name for name in PARTS if name != "warm-up"]


def part_list(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    for name in names:
        if name not in CHOICES:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(CHOICES)}")
    return names


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--parts", type=part_list, default=CHOICES, help=f"some of {','.join(CHOICES)}")
    add("--skip", type=part_list, default=[], help="parts to leave out")
    add("--shape", choices=["8b", "small"], default="8b", help="the targets are for 8b")
    add("--tmpfs", type=Path, default="/dev/shm", help="where the store goes (%(default)s)")
    add("--json", type=Path, help="where the results go (benchmarks.json in the built tree)")
    options = parser.parse_args()

    options.build = Path(os.environ.get("GPUSNAP_BUILD") or ROOT / "build").resolve()
    options.json = options.json or options.build / "benchmarks.json"
    if not (options.build / "shim/libgpusnap.so").exists():
        parser.error(f"{options.build} is not a built tree; name one in GPUSNAP_BUILD")
    for folder in options.tmpfs, options.json.parent:
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    return options


def describe_machine(tmpfs: Path) -> Json:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        sys.exit(f"the benchmarks need an NVIDIA GPU: {error}")
    filesystem = subprocess.check_output(["stat", "-f", "-c", "%T", "--", tmpfs], text=True)
    space = os.statvfs(tmpfs)
    return {
        "gpu": pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)),
        "driver": pynvml.nvmlSystemGetDriverVersion(),
        "linux": platform.release(),
        "cpus": len(os.sched_getaffinity(0)),
        "store_filesystem": filesystem.strip(),
        "store_free_bytes": space.f_bavail * space.f_frsize,
    }


def run_part(bench: Bench, name: str) -> Json:
    bench.say(f"== {name}")
    result: Json = {}
    try:
        PARTS[name].measure(bench, result)
    except Exception:
        result["error"] = traceback.format_exc(limit=-3)
        result["programs"] = [program.describe() for program in bench.programs]
        bench.say("\n".join([f"{name} FAILED", result["error"], *result["programs"]]))
    return result


def main() -> int:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are ended
    chosen = {*options.parts, "warm-up"} - {*options.skip}
    parts: Json = {}
    report = {"machine": describe_machine(options.tmpfs), "shape": options.shape, "parts": parts}

    with (
        tempfile.TemporaryDirectory(prefix="gpusnap-", dir=options.tmpfs.resolve()) as scratch,
        closing(Bench(options.build, Path(scratch))) as bench,
    ):
        bench.say_json("machine", report["machine"])
        servers = sorted({server for name in chosen for server in PARTS[name].servers})
        for name in filter(chosen.__contains__, PARTS):
            while servers and name != "decode":  # which needs the GPU's memory for its own
                bench.start_server(servers.pop(), options.shape)
            parts[name] = run_part(bench, name)
            report["targets"] = judge(parts)
            options.json.write_text(json.dumps(report, indent=1) + "\n")
        bench.say(f"wrote {options.json}\n\n{format_table(report['targets'])}")

    failed = [name for name, result in parts.items() if "error" in result]
    if failed:
        print(f"\nFailed parts: {', '.join(failed)}")
    return int(bool(failed) or any(row["verdict"] in FAILING for row in report["targets"]))


if __name__ == "__main__":
    sys.exit(main())
