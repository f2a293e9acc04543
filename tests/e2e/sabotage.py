"""Gives saboteur.c and criu_saboteur.c, in tests/programs/plugins, their orders."""

import itertools
import os
import random
import shlex
import shutil
import signal
import struct
import threading
from contextlib import contextmanager

import pytest

from . import tree
from .program import wait_until

SABOTEUR = tree.PROGRAMS / "libsaboteur.so"
KINDS = ["allocation", "file call", "driver call"]
HARMS = ["once", "from then on", "death"]
CRIU_KINDS = ["criu's file call", "criu's ptrace call"]
CRIU_HARMS = {
    f"{number.name} to {whom}": number | both << 32
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    for both, whom in enumerate(["criu", "both"])
}
HARM_CODES = {harm: code for code, harm in enumerate(HARMS)} | CRIU_HARMS
POINTS = int(os.environ.get("GPUSNAP_TEST_SWEEP_POINTS") or 1)  # 0 for all
NEVER = 1 << 62
RELIEF_S = 3

NEEDS_LIBC = pytest.mark.unsanitized  # or the sanitizer would have taken libc's place
SWEEP_MARKS = [pytest.mark.simulated, pytest.mark.sweep, pytest.mark.timeout(0), NEEDS_LIBC]


def criu_command(rig):
    """For a script that stands in for CRIU, and then becomes it."""
    path = shutil.which(rig.environment.get("GPUSNAP_CRIU", "criu")) or "/usr/sbin/criu"
    return f'exec {shlex.quote(os.path.abspath(path))} "$@"'


class Saboteur:
    def __init__(self, rig):
        self.rig, self.path = rig, rig.folder / "orders"
        self.path.write_bytes(bytes(32))
        self.count = 0

    def start(self, *words, **variables):
        return self.rig.start(
            *words, preload=[SABOTEUR, tree.SHIM], SABOTAGE=self.path, **variables
        )

    def make_criu(self):
        """One that takes orders."""
        path, library = self.rig.folder / "criu", tree.PROGRAMS / "libcriu_saboteur.so"
        settings = shlex.join([f"LD_PRELOAD={library}", f"SABOTAGE={self.path}"])
        path.write_text(f"#!/bin/sh\nexport {settings}\n{criu_command(self.rig)}\n")
        path.chmod(0o755)
        return path

    @contextmanager
    def out_of_reach(self):
        self.path.unlink()
        yield
        self.path.write_bytes(bytes(32))

    @contextmanager
    def hanging(self, kind):
        """The next such call does not return until the end of the block, and then fails."""
        with self.path.open("r+b", buffering=0) as file:
            file.write(struct.pack("4Q", KINDS.index(kind) + 1, len(HARMS), 1, 0))
            yield
            os.pwrite(file.fileno(), bytes(16), 0)

    def hang_at(self, nth):
        """Lets the calls before that one succeed."""
        with self.path.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), struct.pack("Q", nth), 16)
        wait_until(lambda: struct.unpack("4Q", self.path.read_bytes())[3] >= nth, "it hangs")

    def stand_down(self):
        with self.path.open("r+b", buffering=0) as file:
            file.write(bytes(8))

    @contextmanager
    def striking(self, point):
        kind, harm, nth = point
        orders = struct.pack("4Q", (KINDS + CRIU_KINDS).index(kind) + 1, HARM_CODES[harm], nth, 0)
        with self.path.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), orders, 0)
            # A dump waits for as long as its process cannot open the only copy of its memory.
            relief = threading.Timer(RELIEF_S, self.stand_down)
            relief.start()
            try:
                yield
            finally:
                relief.cancel()
                relief.join()
                self.stand_down()
                (self.count,) = struct.unpack("Q", os.pread(file.fileno(), 8, 24))

    def run_snapctl(self, point, *words, **variables):
        with self.striking(point):
            return self.rig.run_snapctl(
                *words, LD_PRELOAD=SABOTEUR, SABOTAGE=self.path, **variables
            )

    def spawn_snapctl(self, *words):
        return self.rig.spawn(tree.SNAPCTL, *words, preload=[SABOTEUR], SABOTAGE=self.path)

    def points(self, kinds=KINDS, harms=HARMS, times=1):
        """The caller runs an operation for each. A kind's first is harmless, and counts."""
        source, total = random.Random(0), 0
        for kind in kinds:
            yield kind, "once", NEVER
            calls = range(1, self.count + 1)
            assert calls, f"no {kind} was seen"
            for harm in harms:
                chosen = sorted(source.sample(calls, min(POINTS * times or NEVER, len(calls))))
                for point in itertools.product([kind], [harm], chosen):
                    print(point, flush=True)
                    total += 1
                    yield point
        print(f"swept {total} points")
