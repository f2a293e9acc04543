"""One program's trial, which starts it only twice.

It runs under the library first, and is suspended and resumed. A plain run then does the same
numbers of rounds, and must give the same digests. So must the first one's copy, after a dump. The
plain run goes on under the peer, and the copy, now left alone, is its reference. If the copy is
unfit for that, a third run is started.
"""

import random
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.corpus.catalogue import PROGRAMS
from benchmarks.cycles import Suspender
from benchmarks.gpusnap import Gpusnap, SnapctlError
from benchmarks.peer_process import PeerProcess
from benchmarks.processes import (
    START_TIMEOUT_S,
    TIMEOUT_S,
    Command,
    Json,
    Program,
    end_processes,
    tree_of,
)

ROUNDS = "3"
REFUSED = 3
NOT_INSTALLED = 77  # how a program ends that lacks its library
DELAY_MAX_S = 0.05


class Run(Program):
    """A program on tests/gpu/programs/stepper.py. Each answer has its rounds, and then a digest."""

    def __init__(self, command: Command, log: Path, environment: dict[str, str]):
        super().__init__(command, log, environment)
        self.answers: list[str] = []

    def go_on_as(self, command: Command) -> None:
        self.close()
        super().__init__(command, self.log, {})

    def note_answer(self) -> None:
        self.answers.append(self.receive(TIMEOUT_S if self.answers else START_TIMEOUT_S))

    def print_stacks(self) -> None:
        """Into its log. This ends a program that is not in Python."""
        for process in tree_of(self.pid) if self.process.poll() is None else []:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGUSR1)
                time.sleep(0.2)

    def follow(self, leader: "Run") -> int | None:
        """Does the rounds that it lacks. Gives the number of the first answer that differs."""
        for number, expected in enumerate(leader.answers):
            if number == len(self.answers):
                self.send(expected.split()[0])
                self.note_answer()
            if self.answers[number] != expected:
                return number
        return None


@dataclass(frozen=True)
class Dumper:
    """Suspends by a dump, and resumes by a restore."""

    gpusnap: Gpusnap
    run: Run

    def suspend(self, pid: int) -> Json:
        return self.gpusnap.dump(self.run)

    def resume(self, pid: int) -> Json:
        words = "restore", "latest", "--foreground", "--store", self.gpusnap.store
        self.run.go_on_as([self.gpusnap.program, *words])
        return {}


def each_process(document: Json) -> list[Json]:
    processes: list[Json] = document.get("processes", [document])
    return processes


def engines_of(column: Json) -> list[str]:
    suspends = [cycle["suspend"] for cycle in column.get("cycles", [])]
    return sorted({process["engine"] for each in suspends for process in each_process(each)})


class Trial:
    """Fills in `result` as it goes. A column's verdict is `identical`, `DIFFERENT`, `refused`,
    `failed`, `unfinished`, `not installed` or `not run`."""

    def __init__(self, name: str, gpusnap: Gpusnap, logs: Path, caches: Path):
        self.name, self._gpusnap, self._logs, self._caches = name, gpusnap, logs, caches
        self.result: Json = {side: {"verdict": "not run"} for side in ("ours", "dump", "peer")}
        self._runs: dict[str, Run] = {}
        self._peer: PeerProcess | None = None
        self._children: list[psutil.Process] = []
        self._reference: Run | None = None
        self._closed = False

    def try_ours(self, cycles: int) -> None:
        with self._column("ours") as column:
            start = time.monotonic()
            # A copy gets new streams where its root had them, and the stepper moves its own.
            ours = self._start(
                "ours", self._gpusnap.environment(), ["sh", "-c", '"$@"; exit', "sh"]
            )
            ours.send(ROUNDS)
            ours.note_answer()
            self._children += ours.descendants()
            column["start_s"] = time.monotonic() - start
            self._plain()  # only now, so that it finds the compilers' caches filled
            self._note_status(ours, column)
            self._disturb(ours, self._gpusnap, range(cycles), column)
            self._note_status(ours, column)
            column["step"] = "the plain run"
            self._compare(ours, self._plain(), column)
            if column["verdict"] == "DIFFERENT":
                second = self._start("second-plain", {})
                column["plain_runs_agree"] = second.follow(self._plain()) is None
                self._reference = second
            else:
                self._reference = ours
        if "ours" in self._runs and self._runs["ours"] is not self._reference:
            self._runs["ours"].close()  # it may be in a run still

    def try_dump(self) -> None:
        """At a random moment, if the suspends have left the program sound."""
        ours = self._runs.get("ours")
        if ours is None or ours is not self._reference:
            return
        self._reference = None
        with self._column("dump") as column:
            self._disturb(ours, Dumper(self._gpusnap, ours), range(1, 2), column)
            column["step"] = "the plain run"
            self._compare(ours, self._plain(), column)
            if column["verdict"] != "DIFFERENT":
                self._reference = ours
        if ours is not self._reference:
            ours.close()

    def try_peer(self, cycles: int) -> None:
        with self._column("peer") as column:
            plain = self._plain()
            if self._reference is None:
                self._reference = self._start("reference", {})
            if not plain.answers:
                plain.send(ROUNDS)
                plain.note_answer()
            if self._reference.follow(plain) is not None:
                raise RuntimeError("the runs differ before the peer has done anything")
            self._children += plain.descendants()
            plain.send("pids")
            self._peer = PeerProcess(plain.receive().split(), self._log("peer"))
            self._disturb(plain, self._peer, range(cycles), column)
            column["step"] = "the reference"
            self._compare(plain, self._reference, column)

    def describe(self) -> list[str]:
        return [job.describe() for job in [*self._runs.values(), self._peer] if job]

    def close(self) -> None:
        """Any thread may call this, and what is under way then fails."""
        self._closed = True
        for job in [self._peer, *self._runs.values()]:
            if job:
                job.close()
        end_processes(self._children)  # those of a parent that crashed

    @contextmanager
    def _column(self, name: str) -> Iterator[Json]:
        column = self.result[name] = {"verdict": "unfinished", "step": "starting", "cycles": []}
        start = time.monotonic()
        try:
            yield column
            del column["step"]
        except Exception as error:
            column["error"] = f"{column.pop('step')}: {error}"
            if column["verdict"] == "unfinished":
                statuses = [run.process.poll() for run in self._runs.values()]
                column["verdict"] = "not installed" if NOT_INSTALLED in statuses else "failed"
            if isinstance(error, TimeoutError) and name != "peer" and "ours" in self._runs:
                self._runs["ours"].print_stacks()
        if column["verdict"] != "identical":
            column["programs"] = self.describe()
        column["seconds"] = time.monotonic() - start

    def _log(self, role: str) -> Path:
        return self._logs / f"{self.name}-{role}.log"

    def _start(self, role: str, environment: dict[str, str], through: Command = ()) -> Run:
        if self._closed:
            raise RuntimeError("the trial was ended")
        entry = PROGRAMS[self.name]
        command = [*through, *entry.command(self._gpusnap.build)]
        run = Run(command, self._log(role), entry.environment(self._caches) | environment)
        self._runs[role] = run
        return run

    def _plain(self) -> Run:
        return self._runs.get("plain") or self._start("plain", {})

    def _note_status(self, ours: Run, column: Json) -> None:
        column["step"] = "status"
        processes = each_process(self._gpusnap.snapctl("status", ours.pid))
        reasons = {reason for process in processes for reason in process["reasons"]}
        column["reasons"] = sorted(reasons.union(column.get("reasons", [])))
        column["objects"] = [process["objects"] for process in processes]

    def _disturb(self, run: Run, suspender: Suspender, cycles: range, column: Json) -> None:
        """Every third cycle, from the first, comes between steps; the others at random moments.
        A refusal ends the cycles, and the program must then be unharmed."""
        for number in cycles:
            delay_s = random.uniform(0, DELAY_MAX_S) if number % 3 else None
            moment = "between steps" if delay_s is None else f"{delay_s:.3f} s into a run"
            label = f"{number + 1} ({moment})"
            column["step"] = f"suspend {label}"
            if delay_s is not None:
                run.send("run")
                run.receive()
                time.sleep(delay_s)
            try:
                cycle = {"moment": moment, "suspend": suspender.suspend(run.pid)}
            except SnapctlError as error:
                if error.status != REFUSED:
                    raise
                column["refusal"] = str(error)
            else:
                column["cycles"].append(cycle)
                column["step"] = f"resume {label}"
                cycle["resume"] = suspender.resume(run.pid)
            column["step"] = f"after resume {label}"
            with suppress(BrokenPipeError):  # the answer says how it ended
                run.send(ROUNDS if delay_s is None else "stop")
            run.note_answer()
            if delay_s is not None:  # a run may have had no round left to do
                run.send(ROUNDS)
                run.note_answer()
            column["rounds"] = [int(answer.split()[0]) for answer in run.answers]
            if "refusal" in column:
                return

    def _compare(self, disturbed: Run, reference: Run, column: Json) -> None:
        differing = reference.follow(disturbed)
        if differing is None:
            column["verdict"] = "refused" if "refusal" in column else "identical"
            return
        column["verdict"] = "DIFFERENT"
        column["error"] = f"the digests differ at answer {differing}, where 0 precedes any suspend"
