"""Callers in containers and pods."""

from pathlib import Path

import pytest

from e2e.agent.host import ALICE
from e2e.holding import value

pytestmark = [pytest.mark.criu, pytest.mark.simulated]


def test_pid_1_is_dumped_from_within_its_container(host, alice):
    container = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "setsid"
    program = host.user(within=container).hold("count()")
    pid = Path(f"/proc/{program.pid}/task/{program.pid}/children").read_text().strip()
    beside = host.user(within=["nsenter", "--target", pid, "--pid", "--mount"])
    beside.json("dump", 1, "--tag=warm", "--leave-running")
    view = "os.getpid(), os.readlink('/proc/self'), os.getuid(), count()"
    for each in program, alice.copy():
        assert value(each, view) == [1, "1", ALICE, 2]
