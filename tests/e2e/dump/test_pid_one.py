"""A program that is pid 1 of its container."""

import signal
from pathlib import Path

import pytest

from e2e.holding import start_holder, value
from e2e.rig import DONE, REFUSED

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]

CONTAINER = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "setsid"
VIEW = (
    "os.getpid(), os.readlink('/proc/self'), os.pread(name.fileno(), 99, 0).decode(), "
    "count(), ask(child, 'count()')"
)


def test_its_copies_are_pid_1_too(rig):
    lines = "start()", "child = start_child()", "name = open('/proc/self/comm')"
    program = start_holder(rig, *lines, through=CONTAINER)
    pid = int(Path(f"/proc/{program.pid}/task/{program.pid}/children").read_text())
    first = value(program, VIEW)
    assert first[:2] == [1, "1"]
    inside = "nsenter", "--target", pid, "--pid", "--mount"
    dump = rig.spawn_snapctl("dump", 1, through=inside)
    assert dump.wait() == REFUSED
    dump.await_message("--leave-running")
    assert rig.spawn_snapctl("dump", 1, "--leave-running", through=inside).wait() == DONE
    assert value(rig.copy_of(program), VIEW) == [*first[:3], 2, 2]

    rig.json("dump", pid)
    program.wait()
    copy = rig.copy_of(program)
    assert value(copy, VIEW) == [*first[:3], 2, 2]
    rig.dump(copy, "--leave-running")
    for each in copy, rig.copy_of(program), rig.copy_of(program):
        assert value(each, VIEW) == [*first[:3], 3, 3]
    rig.dump(copy)
    assert copy.wait() == 128 + signal.SIGKILL
