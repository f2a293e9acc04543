"""What the parts of a stage share: folders, processes and a clock."""

import json
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks.gpusnap import Gpusnap
from benchmarks.processes import Job, Program, Server, example

SomeJob = TypeVar("SomeJob", bound=Job)

START = time.monotonic()


def say(text: str) -> None:
    print(f"[{time.monotonic() - START:5.1f} s] {text}", flush=True)


def say_json(label: str, value: object) -> None:
    rounded = json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 4))
    say(f"{label}: {json.dumps(rounded)}")


def resident_bytes(job: Job) -> int:
    return psutil.Process(job.pid).memory_info().rss


class PeakWatcher:
    """Samples a job's resident memory for as long as it lives, unless `paused` is set."""

    def __init__(self, job: Job):
        self.peak_bytes, self.paused = 0, False
        threading.Thread(target=self._watch, args=(job,), daemon=True).start()

    def _watch(self, job: Job) -> None:
        try:
            while True:
                if not self.paused:
                    self.peak_bytes = max(self.peak_bytes, resident_bytes(job))
                time.sleep(0.01)
        except psutil.NoSuchProcess:
            return


@dataclass
class Options:
    build: Path
    shape: str
    tmpfs: Path
    disk: Path
    programs: list[str]
    cycles: int
    deadline_s: float
    corpus_peer: bool
    jax_peer: bool


class Bench:
    """Stores and images go in `tmpfs`. Logs and caches go in `disk`, as a user's would."""

    def __init__(self, options: Options):
        self.options, self.build, self.shape = options, options.build, options.shape
        self.tmpfs, self.disk = (
            Path(tempfile.mkdtemp(prefix="gpusnap-", dir=folder)).resolve()
            for folder in (options.tmpfs, options.disk)
        )
        self.jobs: list[Job] = []
        self.servers: dict[str, Server] = {}
        self.programs: dict[str, Program] = {}
        self.watchers: dict[str, PeakWatcher] = {}

    def gpusnap(self, name: str = "ours") -> Gpusnap:
        """Each name has a store of its own, which starts empty."""
        return Gpusnap(self.build, self.tmpfs / f"{name}-store")

    @contextmanager
    def empty_store(self) -> Iterator[Gpusnap]:
        """A new one each time, which is deleted afterwards."""
        with tempfile.TemporaryDirectory(dir=self.tmpfs) as folder:
            yield Gpusnap(self.build, Path(folder) / "store")

    def log(self, name: str) -> Path:
        return self.disk / f"{name}.log"

    def adopt(self, job: SomeJob) -> SomeJob:
        self.jobs.append(job)
        return job

    def start_server(self, name: str, environment: dict[str, str], *options: object) -> Server:
        command = example("serve.py", *options)
        self.servers[name] = self.adopt(Server(command, self.log(name), environment))
        return self.servers[name]

    def running(self, name: str = "ours") -> Server:
        """Fails at once if an earlier part left it unable to answer."""
        server = self.servers[name]
        state = self.gpusnap(name).snapctl("status", server.pid)["state"]
        if state != "running":
            raise RuntimeError(f"{name} is {state}")
        return server

    def say_room(self) -> None:
        free = {"RAM": psutil.virtual_memory().available}
        free |= {str(f.parent): shutil.disk_usage(f).free for f in (self.tmpfs, self.disk)}
        say("free: " + ", ".join(f"{size / 1e9:.0f} GB of {name}" for name, size in free.items()))

    def close(self) -> None:
        for job in self.jobs:
            job.close()
        for folder in self.tmpfs, self.disk:
            shutil.rmtree(folder, ignore_errors=True)
