"""A running test program, and the talk with it (see tests/programs/harness/dialogue.h)."""

import contextlib
import json
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import IO, Any

import pytest

PATIENCE_S = 40

Reply = dict[str, Any]


def wait_until(condition: Callable[[], object], what: str) -> None:
    """Polls, for the few changes that nothing announces."""
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)


class Lines:
    """Gathers a stream's lines as they come."""

    def __init__(self, stream: IO[str]):
        self._lines: list[str] = []
        self._taken = 0
        self._ended = False
        self._changed = threading.Condition()
        threading.Thread(target=self._gather, args=[stream], daemon=True).start()

    def _gather(self, stream: IO[str]) -> None:
        with stream, contextlib.suppress(OSError):  # a terminal ends with EIO
            for line in stream:
                with self._changed:
                    self._lines.append(line)
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def pending(self) -> bool:
        return self._taken < len(self._lines)

    def has_ended(self) -> bool:
        return self._ended

    def take(self) -> str | None:
        """The next line, or None if the stream ends or stays silent."""
        with self._changed:
            self._changed.wait_for(lambda: self.pending() or self._ended, PATIENCE_S)
            if not self.pending():
                return None
            self._taken += 1
            return self._lines[self._taken - 1]

    def so_far(self) -> str:
        return "".join(self._lines)

    def whole(self) -> str:
        with self._changed:
            self._changed.wait_for(lambda: self._ended, PATIENCE_S)
        return self.so_far()


class Dialogue:
    """Keeps what was asked and answered, for comparison with a run without the library."""

    def __init__(self, command: Sequence[str], commands: IO[str], replies: IO[str], errors: Lines):
        self.command = tuple(command)
        self.errors = errors
        self.pid = 0
        self.transcript: list[tuple[str, Reply]] = []
        self._commands = commands
        self._replies = Lines(replies)
        self._asked = ""

    def send(self, *words: object) -> None:
        self._asked = " ".join(map(str, words))
        with contextlib.suppress(BrokenPipeError):
            print(self._asked, file=self._commands, flush=True)

    def has_replied(self) -> bool:
        return self._replies.pending()

    def read_line(self) -> str | None:
        return self._replies.take()

    def read_reply(self) -> Reply:
        line = self.read_line()
        if line is None:
            pytest.fail(f"{self.command} did not answer {self._asked!r}:\n{self.errors.so_far()}")
        reply: Reply = json.loads(line)
        return reply

    def receive(self) -> Reply:
        reply = self.read_reply()
        self.transcript.append((self._asked, reply))
        return reply

    def ask(self, *words: object) -> Reply:
        self.send(*words)
        return self.receive()

    def ask_aside(self, *words: object) -> Reply:
        """Leaves out of the transcript an answer that differs between runs."""
        self.send(*words)
        return self.read_reply()

    def await_message(self, pattern: str) -> re.Match[str]:
        while line := self.errors.take():
            if match := re.search(pattern, line):
                return match
        how = "ended" if self.errors.has_ended() else "stayed silent"
        pytest.fail(f"{self.command} {how} without saying {pattern!r}:\n{self.errors.so_far()}")

    def signal(self, number: int = signal.SIGUSR2) -> None:
        os.kill(self.pid, number)

    def finish(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._commands.close()


class Program(Dialogue):
    """`command` is what a plain run would start; `arguments` is what this run does."""

    def __init__(self, command: Sequence[str], arguments: Sequence[str], **options: Any):
        pipe = subprocess.PIPE
        self.process = process = subprocess.Popen(
            arguments,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            text=True,
            errors="replace",
            start_new_session=True,
            **options,
        )
        assert process.stdin and process.stdout and process.stderr
        super().__init__(command, process.stdin, process.stdout, Lines(process.stderr))
        self.pid = process.pid

    def wait(self) -> int:
        return self.process.wait(PATIENCE_S)

    def finish(self) -> None:
        super().finish()
        assert self.wait() == 0, self.errors.whole()

    def kill(self) -> None:
        """Ends it and its children, unless it has been waited for."""
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.wait()
        super().finish()
