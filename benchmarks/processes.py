"""Runs snapctl and the measured programs, with a time limit on every wait."""

import http.client
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

ROOT = Path(__file__).resolve().parent.parent
START_TIMEOUT_S = 120
TIMEOUT_S = 30

Json = dict[str, Any]


@dataclass(frozen=True)
class Gpusnap:
    """A built tree, and the store that it is to use."""

    build: Path
    store: Path

    def environment(self) -> dict[str, str]:
        library = self.build / "shim/libgpusnap.so"
        return {"LD_PRELOAD": str(library), "GPUSNAP_STORE": str(self.store)}

    def snapctl(self, command: str, pid: int) -> Json:
        """Returns the command's JSON, with the time around the whole command as `wall_s`."""
        arguments = [str(self.build / "tools/snapctl/snapctl"), command, str(pid), "--json"]
        start = time.perf_counter()
        result = subprocess.run(arguments, capture_output=True, text=True, timeout=2 * TIMEOUT_S)
        wall_s = time.perf_counter() - start
        if result.returncode != 0:
            raise RuntimeError(f"snapctl {command} exited {result.returncode}: {result.stderr}")
        return {**json.loads(result.stdout), "wall_s": wall_s}

    def suspend(self, pid: int) -> Json:
        return self.snapctl("suspend", pid)

    def resume(self, pid: int) -> Json:
        return self.snapctl("resume", pid)


class Program:
    """A process that is spoken to in lines. Its stderr goes to the file `log`."""

    def __init__(self, command: Sequence[str | Path], log: Path, environment: dict[str, str]):
        self.log = log
        with log.open("wb") as stderr:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                bufsize=0,
                env={**os.environ, "PYTHONFAULTHANDLER": "1", "PYTHONHASHSEED": "0", **environment},
            )
        self.pid = self.process.pid
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=self._collect_lines, daemon=True).start()

    def _collect_lines(self) -> None:
        assert self.process.stdout
        with self.process.stdout as stdout:
            for line in stdout:
                self._lines.put(line.decode(errors="replace").rstrip("\n"))
        self._lines.put(None)

    def send(self, line: str) -> None:
        assert self.process.stdin
        self.process.stdin.write(f"{line}\n".encode())

    def receive(self, timeout_s: float = TIMEOUT_S) -> str:
        try:
            line = self._lines.get(timeout=timeout_s)
        except queue.Empty:
            raise TimeoutError(f"{self.log.stem} said nothing for {timeout_s} s") from None
        if line is None:
            self._lines.put(None)
            raise RuntimeError(f"{self.log.stem} ended with {self.process.wait(TIMEOUT_S)}")
        return line

    def describe(self) -> str:
        """Its state and the end of its stderr, to explain a failure."""
        status = self.process.poll()
        state = "running" if status is None else f"ended with {status}"
        return f"--- {self.log.stem} ({state})\n{self.log.read_text(errors='replace')[-3000:]}"

    def close(self) -> None:
        assert self.process.stdin
        self.process.kill()
        self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
            self.process.wait(TIMEOUT_S)


class Server(Program):
    """examples/serve.py. It starts in the background; the first request waits for it."""

    def __init__(self, shape: str, log: Path, environment: dict[str, str]):
        command = [sys.executable, str(ROOT / "examples/serve.py"), "--shape", shape, "--port", "0"]
        super().__init__(command, log, environment)
        self._address = ""

    def generate(self, prompt: str, tokens: int, timeout_s: float = TIMEOUT_S) -> Json:
        while not self._address:
            self._address = urlsplit(
                self.receive(START_TIMEOUT_S).partition("listening on ")[2]
            ).netloc
        connection = http.client.HTTPConnection(self._address, timeout=timeout_s)
        try:
            connection.request(
                "GET", "/generate?" + urlencode({"prompt": prompt, "tokens": tokens})
            )
            response = connection.getresponse()
            reply: Json = json.load(response)
        finally:
            connection.close()
        if response.status != http.HTTPStatus.OK:
            raise RuntimeError(f"{self.log.stem} answered {response.status}: {reply}")
        return reply
