"""Jobs of tests/programs/rank.py, below a launcher that uses no GPU."""

import os
import signal

from .holding import start_holder, value
from .program import wait_until

TAKE_IN = "from rank import *"


class Job:
    """Each rank is tied to the next: by "memory", by "nccl", by a plain "socket", or by nothing."""

    def __init__(self, rig, devices=(0, 0), tie="memory", **options):
        self.rig = rig
        rig.environment.setdefault("SIMCUDA_DEVICE_FILE", str(rig.folder / "gpus"))
        start = f"ranks = [start_child({TAKE_IN!r}, f'start_on({{d}})') for d in {list(devices)}]"
        self.launcher = start_holder(rig, TAKE_IN, start, **options)
        self.pids = value(self.launcher, "[rank.pid for rank in ranks]")
        self.tie(tie)

    def tie(self, tie):
        if tie == "nccl":
            self.ask_all("load_nccl()")
        for rank in range(1, len(self.pids)):
            if tie == "memory":
                self.ask(rank, f"open_block({self.ask(rank - 1, 'export()')!r})")
            elif tie:
                self.ask(rank, f"connect({self.ask(rank - 1, 'offer_port()')})")
                self.ask(rank - 1, "accept()")

    def send(self, rank, line):
        self.launcher.send(f"ask(ranks[{rank}], {line!r})")

    def receive(self):
        return self.launcher.read_reply()["value"]

    def ask(self, rank, line):
        self.send(rank, line)
        return self.receive()

    def post(self, rank, line):
        """Unlike `send`, leaves the launcher free."""
        value(self.launcher, f"post(ranks[{rank}], {line!r})")

    def collect(self, rank):
        return value(self.launcher, f"collect(ranks[{rank}])")

    def send_all(self, line):
        self.launcher.send(f"ask_all(ranks, {line!r})")

    def ask_all(self, line):
        self.send_all(line)
        return self.receive()

    def statuses(self):
        return self.rig.json("status", self.launcher.pid)["processes"]

    def states(self):
        states = {each["pid"]: each["state"] for each in self.statuses()}
        return [states[pid] for pid in self.pids if pid in states]

    def is_all(self, state):
        return set(self.states()) == {state}

    def await_all(self, state):
        wait_until(lambda: self.is_all(state), f"all ranks are {state}")

    def kill(self, rank):
        os.kill(self.pids[rank], signal.SIGKILL)

    def assert_still_shared(self):
        for rank in range(1, len(self.pids)):
            assert self.ask(rank - 1, "bump()") + 1 == self.ask(rank, "bump(1)")


def helpers_of(pids):
    """The snapctls that these processes have started, and that still run."""
    found = []
    for entry in os.scandir("/proc"):
        try:
            with open(f"{entry.path}/cmdline", "rb") as file:
                words = file.read().split(b"\0")
        except OSError:
            continue
        if words[0] == b"snapctl (on an errand)" and int(words[2]) in pids:
            found.append(int(entry.name))
    return found
