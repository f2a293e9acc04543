"""Measures gpusnap beside NVIDIA's checkpoint, from a built tree.

Exits 1 if a part failed or a program gave a wrong answer.
"""

import argparse
import fnmatch
import json
import os
import platform
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import pynvml

from benchmarks.bench import Bench, Options, say, say_json
from benchmarks.corpus.catalogue import PROGRAMS
from benchmarks.figures import summarise
from benchmarks.figures.rows import WRONG
from benchmarks.parts import NEED_LIMITS, STAGES, Part, set_up
from benchmarks.processes import ROOT, Json, adopt_orphans
from benchmarks.table import format_table

PARTS = [name for stage in STAGES.values() for name in stage]


def part_list(text: str) -> list[str]:
    """A stage's name stands for all of its parts."""
    names = [name for word in text.replace(",", " ").split() for name in STAGES.get(word, [word])]
    for name in names:
        if name not in PARTS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {describe_stages()}")
    return names


def program_list(text: str) -> list[str]:
    """In the catalogue's order. A name may be a pattern, such as jax_*."""
    patterns = text.replace(",", " ").split()
    for pattern in patterns or [text]:
        if not fnmatch.filter(PROGRAMS, pattern):
            raise argparse.ArgumentTypeError(f"{pattern!r} is not one of {', '.join(PROGRAMS)}")
    return [name for name in PROGRAMS if any(fnmatch.fnmatch(name, each) for each in patterns)]


def describe_stages() -> str:
    return "; ".join(f"{name} ({', '.join(parts)})" for name, parts in STAGES.items())


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--parts", type=part_list, default=PARTS, help=f"some of {describe_stages()}")
    add("--skip", type=part_list, default=[], help="parts to leave out")
    add("--shape", choices=["8b", "small"], default="8b", help="of the model (%(default)s)")
    add("--tmpfs", type=Path, default="/dev/shm", help="where the store goes (%(default)s)")
    add("--disk", type=Path, default="/tmp", help="a folder on a disk (%(default)s)")
    add("--json", type=Path, help="where the results go (benchmarks.json in the built tree)")
    add("--jax-peer", action="store_true", help="run the peer in `jax`; it needs 64 GB of RAM")
    add = parser.add_argument_group("the corpus").add_argument
    add("--programs", type=program_list, default=[*PROGRAMS], help="names, or patterns like jax_*")
    add("--cycles", type=int, default=3, help="our suspends of each program (%(default)s)")
    add("--deadline", type=float, default=300, help="then report what there is (%(default)s s)")
    add("--no-corpus-peer", action="store_true", help="leave the peer's column out")
    options = parser.parse_args()
    if options.cycles < 2:
        parser.error("--cycles is at least 2: one between steps, and one at a random moment")

    options.build = Path(os.environ.get("GPUSNAP_BUILD") or ROOT / "build").resolve()
    options.json = options.json or options.build / "benchmarks.json"
    if not (options.build / "shim/libgpusnap.so").exists():
        parser.error(f"{options.build} is not a built tree; name one in GPUSNAP_BUILD")
    for folder in options.tmpfs, options.disk, options.json.parent:
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    if NEED_LIMITS & ({*options.parts} - {*options.skip}):
        options.parts = [*options.parts, "limits"]
    options.parts = {*options.parts} - {*options.skip}
    if not options.parts:
        parser.error("no part is chosen")
    return options


def filesystem(folder: Path) -> str:
    return subprocess.check_output(["stat", "-f", "-c", "%T", "--", folder], text=True).strip()


def describe_machine(options: Options) -> Json:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        sys.exit(f"the benchmarks need an NVIDIA GPU: {error}")
    return {
        "gpu": pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)),
        "driver": pynvml.nvmlSystemGetDriverVersion(),
        "linux": platform.release(),
        "cpus": len(os.sched_getaffinity(0)),
        "store_filesystem": filesystem(options.tmpfs),
        "disk_filesystem": filesystem(options.disk),
    }


def attempt(bench: Bench, name: str, work: Callable[[Bench, Json], None]) -> Json:
    say(f"== {name}")
    result: Json = {}
    try:
        work(bench, result)
    except Exception:
        result["error"] = traceback.format_exc(limit=-3)
        result["programs"] = [job.describe() for job in bench.jobs]
        say("\n".join([f"{name} FAILED", result["error"], *result["programs"]]))
    return result


def run_stage(options: Options, name: str, parts: dict[str, Part]) -> Iterator[tuple[str, Json]]:
    needs = {need for part in parts.values() for need in part.needs}
    with closing(Bench(options)) as bench:
        if needs:
            yield name, attempt(bench, f"set-up for {name}", lambda bench, _: set_up(bench, needs))
        bench.say_room()
        for part_name, part in parts.items():
            yield part_name, attempt(bench, part_name, part.measure)


def main() -> int:
    given = parse_options()
    options = Options(
        given.build,
        given.shape,
        given.tmpfs,
        given.disk,
        programs=given.programs,
        cycles=given.cycles,
        deadline_s=given.deadline,
        corpus_peer=not given.no_corpus_peer,
        jax_peer=given.jax_peer,
    )
    for number in signal.SIGTERM, signal.SIGHUP:  # so that the servers are ended
        signal.signal(number, signal.default_int_handler)
    adopt_orphans()
    parts: Json = {}
    report: Json = {"machine": describe_machine(options), "shape": options.shape, "parts": parts}
    say_json("machine", report["machine"])

    for stage, its_parts in STAGES.items():
        if chosen := {name: part for name, part in its_parts.items() if name in given.parts}:
            for name, result in run_stage(options, stage, chosen):
                parts[name] = result
                report["figures"] = summarise(parts)
                given.json.write_text(json.dumps(report, indent=1) + "\n")
    say(f"wrote {given.json}")
    if report["figures"]:
        print(f"\n{format_table(report['figures'])}")

    failed = [name for name, result in parts.items() if "error" in result]
    if failed:
        print(f"\nFailed parts: {', '.join(failed)}")
    return int(bool(failed) or any(WRONG in row["measured"] for row in report["figures"]))


if __name__ == "__main__":
    sys.exit(main())
