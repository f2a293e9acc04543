"""No command calls a live process missing, at any moment of a dump or a restore."""

import contextlib
import signal
from pathlib import Path

import pytest

from e2e.dump.test_dump_failures import fake_criu, held_criu
from e2e.holding import start_holder
from e2e.program import wait_until
from e2e.rig import DONE, RETRY

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]


def has_socket(pid):
    with contextlib.suppress(FileNotFoundError):  # it has just closed one of its files
        return any("socket:" in str(fd.readlink()) for fd in Path(f"/proc/{pid}/fd").iterdir())


def test_those_who_wait_for_a_dump_that_fails_get_their_answers(rig):
    program = rig.start("buffers")
    with held_criu(rig, "exit 1") as criu:
        dump = rig.spawn_snapctl("dump", program.pid, "--criu", criu.path)
        criu.await_start()
        clients = [rig.spawn_snapctl(command, program.pid) for command in ("status", "suspend")]
        for client in clients:
            wait_until(lambda it=client: has_socket(it.pid), "it waits")
        dump.kill()
    for client in clients:
        assert client.wait() == DONE, client.errors.whole()
    rig.resume(program)
    rig.assert_unharmed(program)


def test_a_process_that_criu_holds_after_snapctl_is_killed_is_waited_for(rig):
    program = rig.start("buffers")
    # Stopped, it cannot listen again, just as when it is frozen.
    stopped = f"while grep -q '^State:.[RS]' /proc/{program.pid}/task/*/status; do :; done"
    criu = fake_criu(rig, f"kill -STOP {program.pid}; {stopped}; kill -KILL $PPID")
    rig.run_snapctl("dump", program.pid, "--criu", criu)
    for command in "status", "suspend", "snapshot", "resume", "dump":
        assert "being dumped" in rig.error(RETRY, command, program.pid, "--timeout=50ms")
    assert {each["pid"]: each["state"] for each in rig.json("ps")}[program.pid] == "unknown"
    status = rig.spawn_snapctl("status", program.pid)
    program.signal(signal.SIGCONT)
    assert status.wait() == DONE
    rig.await_state(program, "running")
    rig.assert_unharmed(program)


def test_a_restore_is_waited_for(rig):
    rig.dump(start_holder(rig, "start()", "child = start_child()"))
    with held_criu(rig) as criu:
        restore = rig.spawn_snapctl("restore", "latest", "--foreground", "--criu", criu.path)
        criu.await_start()
        assert "being restored" in rig.error(RETRY, "status", restore.pid, "--timeout=50ms")
    assert len(rig.json("status", restore.pid)["processes"]) == 2
