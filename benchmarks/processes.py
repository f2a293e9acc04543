"""Runs the measured programs, with a time limit on every wait."""

import ctypes
import http.client
import json
import os
import queue
import re
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

import psutil

ROOT = Path(__file__).resolve().parent.parent
START_TIMEOUT_S = 120
TIMEOUT_S = 30
PR_SET_CHILD_SUBREAPER = 36
LISTENING = r"^listening on http://(\S+)\n"

Json = dict[str, Any]
Command = Sequence[object]
Found = TypeVar("Found")


def wait_for(find: Callable[[], Found | None], what: str, timeout_s: float = TIMEOUT_S) -> Found:
    deadline = time.monotonic() + timeout_s
    while not (found := find()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what}")
        time.sleep(0.01)
    return found


def run_timed(
    command: Command, timeout_s: float = START_TIMEOUT_S, **options: Any
) -> tuple[int, float]:
    """Gives its status and seconds. A wait with a timeout would poll, and add up to 50 ms."""
    start = time.perf_counter()
    process = subprocess.Popen([*map(str, command)], stdin=subprocess.DEVNULL, **options)
    limit = threading.Timer(timeout_s, process.kill)
    limit.start()
    try:
        return process.wait(), time.perf_counter() - start
    finally:
        limit.cancel()
        process.kill()


def adopt_orphans() -> None:
    """Makes restored processes our children. A zombie keeps its pid from the next restore, and a
    container's init may never collect it."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def tree_of(pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def end_processes(processes: Sequence[psutil.Process]) -> None:
    """Kills them, and waits until their last threads, and so their GPU memory, are gone."""
    for process in processes:
        with suppress(psutil.NoSuchProcess, ProcessLookupError, ChildProcessError):
            process.kill()
            handle = os.pidfd_open(process.pid)
            ending = select.poll()
            ending.register(handle)
            ending.poll(TIMEOUT_S * 1000)  # it may be stuck in the driver
            os.close(handle)
            os.waitpid(process.pid, os.WNOHANG)


class Job:
    """A process in a session of its own, whose output is appended to the file `log`."""

    def __init__(self, command: Command, log: Path, environment: dict[str, str], **streams: Any):
        self.log = log
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [*map(str, command)],
                **{"stdin": subprocess.DEVNULL, "stdout": output, **streams},
                stderr=output,
                bufsize=0,
                start_new_session=True,
                env={**os.environ, "PYTHONFAULTHANDLER": "1", "PYTHONHASHSEED": "0", **environment},
            )
        self.pid = self.process.pid

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def await_output(self, pattern: str, timeout_s: float = START_TIMEOUT_S) -> re.Match[str]:
        def find() -> re.Match[str] | None:
            status = self.process.poll()
            match = re.search(pattern, self.output(), re.MULTILINE)
            if status is not None and not match:
                raise RuntimeError(f"{self.log.stem} ended with {status}")
            return match

        return wait_for(find, f"{self.log.stem} to print {pattern!r}", timeout_s)

    def describe(self) -> str:
        """Its state and the end of its log, to explain a failure."""
        status = self.process.poll()
        state = "running" if status is None else f"ended with {status}"
        return f"--- {self.log.stem} ({state})\n{self.output()[-8000:]}"

    def descendants(self) -> list[psutil.Process]:
        return tree_of(self.pid)[1:] if self.process.returncode is None else []

    def close(self) -> None:
        descendants = self.descendants()
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
            self.process.wait(TIMEOUT_S)
        end_processes(descendants)


class Program(Job):
    """A job that is spoken to in lines, through pipes. Only its stderr goes to the log."""

    def __init__(self, command: Command, log: Path, environment: dict[str, str]):
        super().__init__(command, log, environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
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

    def ask_json(self, line: str) -> Json:
        self.send(line)
        answer: Json = json.loads(self.receive(START_TIMEOUT_S))
        return answer

    def close(self) -> None:
        assert self.process.stdin
        super().close()
        self.process.stdin.close()


def example(name: str, *options: object) -> Command:
    return [sys.executable, ROOT / "examples" / name, *options]


class Server(Job):
    """A program that serves as examples/endpoint.py does. It starts in the background; the first
    request waits for it. Once it is dumped, requests go to its copy, which has its address."""

    def __init__(self, command: Command, log: Path, environment: dict[str, str]):
        super().__init__([*command, "--port=0"], log, environment)
        self._address = ""

    def generate(self, prompt: str, tokens: int, timeout_s: float = TIMEOUT_S) -> Json:
        return self.ask("generate?" + urlencode({"prompt": prompt, "tokens": tokens}), timeout_s)

    def ask(self, request: str, timeout_s: float = TIMEOUT_S) -> Json:
        self._address = self._address or self.await_output(LISTENING)[1]
        connection = http.client.HTTPConnection(self._address, timeout=timeout_s)
        try:
            connection.request("GET", f"/{request}")
            response = connection.getresponse()
            reply: Json = json.load(response)
        finally:
            connection.close()
        if response.status != http.HTTPStatus.OK:
            raise RuntimeError(f"{self._address} answered {response.status}: {reply}")
        return reply
