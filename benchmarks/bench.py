"""What the parts of a run share: its scratch folder, its processes and its clock."""

import json
import threading
import time
from pathlib import Path
from typing import TypeVar

import psutil

from benchmarks.cycles import warm_up
from benchmarks.processes import Gpusnap, Program, Server

SomeProgram = TypeVar("SomeProgram", bound=Program)


def resident_bytes(program: Program) -> int:
    return psutil.Process(program.pid).memory_info().rss


class PeakWatcher:
    """Samples a program's resident memory for as long as it lives."""

    def __init__(self, program: Program):
        self.peak_bytes = 0
        threading.Thread(target=self._watch, args=(program,), daemon=True).start()

    def _watch(self, program: Program) -> None:
        try:
            while True:
                self.peak_bytes = max(self.peak_bytes, resident_bytes(program))
                time.sleep(0.01)
        except psutil.NoSuchProcess:
            return


class Bench:
    """There are up to three servers: `ours` has the library, `plain` is the reference, and `twin`
    is a second plain one, which the peer suspends."""

    def __init__(self, build: Path, scratch: Path):
        self.scratch = scratch
        self.gpusnap = Gpusnap(build, scratch / "store")
        self.programs: list[Program] = []
        self.servers: dict[str, Server] = {}
        self.watcher: PeakWatcher | None = None
        self._start = time.monotonic()

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._start:5.1f} s] {text}", flush=True)

    def say_json(self, label: str, value: object) -> None:
        rounded = json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 4))
        self.say(f"{label}: {json.dumps(rounded)}")

    def adopt(self, program: SomeProgram) -> SomeProgram:
        self.programs.append(program)
        return program

    def start_server(self, name: str, shape: str) -> None:
        environment = self.gpusnap.environment() if name == "ours" else {}
        self.servers[name] = self.adopt(Server(shape, self.scratch / f"{name}.log", environment))

    def warm_up(self) -> None:
        try:
            warm_up(*self.servers.values())
        finally:
            if "ours" in self.servers:
                self.watcher = PeakWatcher(self.servers["ours"])

    def ours(self) -> Server:
        """Fails at once if an earlier part left it unable to answer."""
        server = self.servers["ours"]
        state = self.gpusnap.snapctl("status", server.pid)["state"]
        if state != "running":
            raise RuntimeError(f"the server is {state}")
        return server

    def end(self, *programs: Program) -> None:
        for program in programs:
            program.process.kill()
        for program in programs:
            program.close()

    def close(self) -> None:
        self.end(*self.programs)
