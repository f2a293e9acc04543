"""Starts programs under the library and runs snapctl, with a store and a folder of their own."""

import contextlib
import json
import os
import select
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import tree
from .program import PATIENCE_S, Dialogue, Program, Reply, wait_until

DONE, FAILED, USAGE, REFUSED, RETRY, DAMAGED, MISSING = range(7)

_plain_runs: dict[object, list[Reply]] = {}


class Rig:
    """Keyword arguments in capitals are environment variables."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.store = folder / "store"
        self.environment = tree.base_environment() | {
            "GPUSNAP_STORE": str(self.store),
            "XDG_STATE_HOME": str(folder / "state"),
        }
        self._adopted: dict[int, int] = {}
        self._programs: list[Program] = []

    def close(self) -> None:
        for pid in list(self._adopted):
            self.end(pid)
        for program in self._programs:
            program.kill()
        for program in self._programs:
            if errors := program.errors.whole():
                print(f"stderr of {program.command}:\n{errors}")
        assert not any(tree.SANITIZER_REPORT.search(p.errors.so_far()) for p in self._programs)

    def adopt(self, pid: int) -> int:
        """Has a process that is not our child ended with the test."""
        self._adopted[pid] = os.pidfd_open(pid)
        return pid

    def adopt_from(self, restore: subprocess.CompletedProcess[bytes]) -> int:
        """Gives the pid of the copy that it made, or 0."""
        return self.adopt(json.loads(restore.stdout)["pid"]) if restore.returncode == DONE else 0

    def end(self, pid: int) -> None:
        handle = self._adopted.pop(pid)
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(handle, signal.SIGKILL)
        select.select([handle], [], [], PATIENCE_S)
        os.close(handle)

    def environment_with(self, preload: Sequence[object], **variables: object) -> dict[str, str]:
        libraries = [*tree.sanitizer_runtime(), *map(str, preload)]
        return (
            self.environment
            | {"LD_PRELOAD": ":".join(libraries)}
            | {name: str(value) for name, value in variables.items()}
        )

    def spawn(
        self,
        name: object,
        *words: object,
        preload: Sequence[object] = (tree.SHIM,),
        through: Sequence[object] = (),
        pass_fds: Sequence[int] = (),
        **variables: object,
    ) -> Program:
        """Starts one of tests/programs, or an absolute path, behind the command `through`."""
        command = [str(tree.PROGRAMS / str(name)), *map(str, words)]
        environment = self.environment_with(preload, **variables)
        program = Program(
            command,
            [*map(str, through), *command],
            env=environment,
            cwd=self.folder,
            pass_fds=pass_fds,
        )
        self._programs.append(program)
        return program

    def start(self, name: object, *words: object, **options: Any) -> Program:
        """Spawns a program, and waits until it is ready."""
        program = self.spawn(name, *words, **options)
        program.read_reply()
        return program

    def start_plain(self, name: object, *words: object, **options: Any) -> Program:
        return self.start(name, *words, preload=(), **options)

    def start_heir(self, snapshot: str, **variables: object) -> Program:
        return self.start_plain(
            "heir", through=[tree.SNAPCTL, "restore", snapshot, "--"], **variables
        )

    def start_job(self, *names: str) -> tuple[Program, list[Dialogue]]:
        """A master and its workers. A worker named "-" is forked, with no exec."""
        pipes = [(os.pipe(), os.pipe()) for _ in names]
        theirs = [(commands[0], replies[1]) for commands, replies in pipes]
        words = [word for ends, name in zip(theirs, names, strict=True) for word in (*ends, name)]
        descriptors = [end for ends in theirs for end in ends]
        master = self.start("master", *words, pass_fds=descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        pids = master.ask_aside("workers").values()
        workers = []
        for name, pid, (commands, replies) in zip(names, pids, pipes, strict=True):
            command = [str(tree.PROGRAMS / ("buffers" if name == "-" else name))]
            worker = Dialogue(
                command, os.fdopen(commands[1], "w"), os.fdopen(replies[0]), master.errors
            )
            worker.pid = pid
            worker.read_reply()
            workers.append(worker)
        return master, workers

    def run_snapctl(
        self, *words: object, **variables: object
    ) -> subprocess.CompletedProcess[bytes]:
        result = subprocess.run(
            [tree.SNAPCTL, *map(str, words)],
            env=self.environment_with((), **variables),
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PATIENCE_S,
        )
        errors = result.stderr.decode(errors="replace")
        assert not tree.SANITIZER_REPORT.search(errors), errors
        return result

    def output(self, *words: object, **variables: object) -> bytes:
        """Runs snapctl, which must succeed."""
        result = self.run_snapctl(*words, **variables)
        assert result.returncode == DONE, f"snapctl {words}: {result.stderr.decode()}"
        return result.stdout

    def text(self, *words: object, **variables: object) -> str:
        return self.output(*words, **variables).decode()

    def json(self, *words: object, **variables: object) -> Any:
        return json.loads(self.output(*words, "--json", **variables))

    def error(self, status: int, *words: object, **variables: object) -> str:
        """Runs snapctl, which must end with this status, and returns its complaint."""
        result = self.run_snapctl(*words, **variables)
        assert result.returncode == status, f"snapctl {words}: {result.stdout + result.stderr!r}"
        assert result.stderr
        return result.stderr.decode()

    def snapshot(self, program: Dialogue, *words: object) -> Any:
        return self.json("snapshot", program.pid, *words)

    def suspend(self, program: Dialogue, *words: object) -> Any:
        return self.json("suspend", program.pid, *words)

    def resume(self, program: Dialogue, *words: object) -> Any:
        return self.json("resume", program.pid, *words)

    def dump(self, program: Dialogue, *words: object) -> Any:
        return self.json("dump", program.pid, *words)

    def restore(self, snapshot: str, *words: object, **variables: object) -> Any:
        report = self.json("restore", snapshot, *words, **variables)
        self.adopt(report["pid"])
        return report

    def spawn_snapctl(self, *words: object, **options: Any) -> Program:
        return self.spawn(
            tree.RUNNER if words[0] == "run" else tree.SNAPCTL, *words, preload=(), **options
        )

    def copy_of(
        self, original: Dialogue, *words: object, dump: str = "latest", **options: Any
    ) -> Program:
        """Restores a dump in the foreground. The talk goes on where the original's stands."""
        copy = self.spawn_snapctl("restore", dump, "--foreground", *words, **options)
        copy.pid = int(copy.await_message(r"as process (\d+)")[1])
        copy.command, copy.transcript = original.command, list(original.transcript)
        return copy

    def cycle(self, program: Dialogue) -> None:
        assert self.suspend(program)["engine"] == "replay"
        self.resume(program)

    def state(self, program: Dialogue) -> Any:
        return self.json("status", program.pid)["state"]

    def await_state(self, program: Dialogue, state: str) -> None:
        wait_until(lambda: self.state(program) == state, f"{program.command} is {state}")

    def listed(self, *words: object) -> list[str]:
        return [snapshot["id"] for snapshot in self.json("list", *words)]

    def saved_buffer(self, program: Dialogue) -> bytes:
        """The bytes of the workload's odd buffer, as the program reads them."""
        program.ask_aside("save odd")
        return (self.folder / "odd").read_bytes()

    def store_files(self) -> list[Path]:
        return sorted(path for path in self.store.rglob("*") if path.is_file())

    def store_size(self) -> int:
        while True:
            try:
                return sum(path.stat().st_size for path in self.store_files())
            except FileNotFoundError:  # the collector is at work
                continue

    def plain_replies(self, command: Sequence[str], questions: Sequence[str]) -> list[Reply]:
        key = (tuple(command), tuple(questions))
        if key not in _plain_runs:
            program = self.start_plain(*command)
            replies = [program.ask(question) for question in questions]
            program.finish()
            _plain_runs[key] = replies
        return _plain_runs[key]

    def assert_like_plain(self, program: Dialogue) -> None:
        """Ends the program. Without the library, it must give the same answers."""
        program.finish()
        assert any(reply for _, reply in program.transcript), "there is nothing to compare"
        expected = self.plain_replies(program.command, [asked for asked, _ in program.transcript])
        for index, (asked, reply) in enumerate(program.transcript):
            assert reply == expected[index], f"answer {index}, to {asked!r}"

    def assert_unharmed(self, program: Dialogue) -> None:
        """The program runs, takes one more step, and has answered as a plain run does."""
        assert self.state(program) == "running"
        program.ask("step")
        self.assert_like_plain(program)

    def step_through_replays(self, program: Dialogue, command: str = "step") -> None:
        """Asks before any replay, after one, and during a second."""
        program.ask(command)
        self.cycle(program)
        program.ask(command)
        self.suspend(program)
        program.send(command)
        assert self.state(program) == "suspended"
        assert not program.has_replied()
        self.resume(program)
        program.receive()

    def assert_replays(self, program: Dialogue, command: str = "step") -> None:
        self.step_through_replays(program, command)
        self.assert_like_plain(program)
