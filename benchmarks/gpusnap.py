"""Runs snapctl, and times each command from the outside."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL
from tempfile import TemporaryFile

from benchmarks.processes import (
    START_TIMEOUT_S,
    TIMEOUT_S,
    Command,
    Job,
    Json,
    end_processes,
    run_timed,
    tree_of,
)


class SnapctlError(RuntimeError):
    def __init__(self, command: object, status: int, complaint: str):
        super().__init__(f"snapctl {command} exited {status}: {complaint}")
        self.status = status


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@dataclass(frozen=True)
class Gpusnap:
    """A built tree, the store that it is to use, and a command to run snapctl through."""

    build: Path
    store: Path
    through: Command = ()

    @property
    def program(self) -> Path:
        return self.build / "tools/snapctl/snapctl"

    def environment(self) -> dict[str, str]:
        library = self.build / "shim/libgpusnap.so"
        return {"LD_PRELOAD": str(library), "GPUSNAP_STORE": str(self.store)}

    def snapctl(self, *words: object, timeout_s: float = START_TIMEOUT_S) -> Json:
        """Returns the command's JSON, with the time around the whole command as `wall_s`, and
        its `stderr`. Its streams are no pipes, since a restored process may keep them."""
        command = [*self.through, self.program, *words, "--json"]
        environment = {**os.environ, "GPUSNAP_STORE": str(self.store)}
        with TemporaryFile() as stdout, TemporaryFile() as stderr:
            status, wall_s = run_timed(
                command, timeout_s, stdout=stdout, stderr=stderr, env=environment
            )
            document, complaint = (
                os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")
                for file in (stdout, stderr)
            )
        if status != 0:
            raise SnapctlError(words[0], status, complaint)
        return {**json.loads(document), "wall_s": wall_s, "stderr": complaint}

    def time(self, *words: object) -> float:
        """Of a command whose output is not wanted."""
        environment = {**os.environ, "GPUSNAP_STORE": str(self.store)}
        status, wall_s = run_timed([self.program, *words], stdout=DEVNULL, env=environment)
        if status != 0:
            raise SnapctlError(words[0], status, "see above")
        return wall_s

    def suspend(self, pid: int, *options: object) -> Json:
        return self.snapctl("suspend", pid, *options)

    def resume(self, pid: int) -> Json:
        return self.snapctl("resume", pid)

    def dump(self, job: Job, *options: object) -> Json:
        """Dumps it into this store, which need not be its own, and collects what has ended."""
        descendants = job.descendants()
        report = self.snapctl("dump", job.pid, "--store", self.store, *options)
        job.process.wait(TIMEOUT_S)
        end_processes(descendants)
        return report

    @contextmanager
    def restored(self, snapshot: str, *options: object) -> Iterator[Json]:
        """Gives the report of a restore, and ends the copy afterwards."""
        report = self.snapctl("restore", snapshot, *options)
        try:
            yield report
        finally:
            end_processes(tree_of(report["pid"]))
