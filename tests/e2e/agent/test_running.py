"""Quotas, clients that stall, an agent that is killed, and the administrator's remote."""

import contextlib
import json
import os
import shutil
import signal
import socket
import struct

import pytest

from e2e import sharing
from e2e.agent.host import ALICE, BOB, SYSTEM_PYTHON
from e2e.holding import value
from e2e.program import wait_until
from e2e.rig import MISSING, REFUSED, RETRY

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]

WORKERS_MAX = 16


def pausing_criu(host):
    """Gives a CRIU that waits at its start for as long as a file is there, and that file."""
    wrapper, pause = host.folder / "criu", host.folder / "pause"
    waiting = f"touch {pause}d; while [ -e {pause} ]; do sleep 0.01; done"
    criu = os.environ.get("GPUSNAP_CRIU", "criu")
    wrapper.write_text(f'#!/bin/sh\n[ $# -lt 3 ] || {{ {waiting}; }}\nexec {criu} "$@"\n')
    wrapper.chmod(0o755)
    return wrapper, pause


def start_paused(user, pause, *words):
    paused = pause.with_name("paused")
    paused.unlink(missing_ok=True)
    pause.touch()
    command = user.spawn_snapctl(*words)
    wait_until(paused.exists, "CRIU is about to start")
    return command


def test_a_dump_over_the_quota_is_refused_and_its_program_runs_on(bare_host):
    bare_host.start_agent("--quota", "40M")
    alice, bob = bare_host.user(ALICE), bare_host.user(BOB)
    filling = "kept = os.urandom(20 << 20)"
    first = alice.dump_of(filling)
    program = alice.hold(filling)
    assert "quota" in alice.error(REFUSED, "dump", program.pid)
    assert value(program, "count()") == 1
    assert alice.listed() == [first]
    bob.dump_of(filling)
    alice.json("forget", first)
    alice.dump(program)


def test_a_stalled_client_holds_up_no_other_owner(host, alice):
    bob = host.user(BOB)
    alice.dump_of()
    caller = host.prefix / "raw_caller.py"
    silent = bob.spawn(SYSTEM_PYTHON, "-S", caller, "", f"idle={3 * WORKERS_MAX}", preload=())
    assert silent.read_reply()["busy"]
    assert value(alice.copy(), "count()") == 2


def lingering(server):
    """A socket whose last close() waits for as long as the server does not read."""
    it = socket.create_connection(server.getsockname())
    it.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 3600))
    it.send(bytes(32 << 20), socket.MSG_DONTWAIT)
    return it


def test_a_flood_of_connections_costs_few_workers_and_stalls_none(host, alice):
    """A worker refuses root, which shows which of these had one."""
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        flood = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(100)]
        host.agent.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, host.agent.pid, os.WSTOPPED)
        for it in flood:
            stack.enter_context(it).connect(host.variables["GPUSNAP_AGENT"])
        for it in flood[0], flood[-1]:
            with lingering(server) as slow:
                socket.send_fds(it, [b"{}"], [slow.fileno()])
        host.agent.signal(signal.SIGCONT)
        assert alice.ask_agent({"command": "open"})["outcome"] == 0
        outcomes = [json.loads(it.recv(999))["outcome"] for it in flood[1:-1]]
    assert outcomes == [REFUSED] * (WORKERS_MAX - 1) + [RETRY] * (99 - WORKERS_MAX)


def test_a_stalled_restore_holds_up_no_other_owners(bare_host):
    wrapper, pause = pausing_criu(bare_host)
    wrapper.write_text(wrapper.read_text().replace("[ $# -lt 3 ]", f"[ $# -lt 3 -o -e {pause}d ]"))
    bare_host.start_agent()
    alice, bob = bare_host.user(ALICE), bare_host.user(BOB)
    alice.dump_of(), bob.dump_of()
    bare_host.start_agent("--criu", wrapper)
    stalled = start_paused(bob, pause, "restore", "warm", "--foreground")
    assert value(alice.copy("warm", "--timeout", "5"), "count()") == 2
    pause.unlink()
    assert value(stalled, "count()") == 2


def test_killing_the_agent_or_its_worker_harms_no_program(bare_host):
    wrapper, pause = pausing_criu(bare_host)
    agent = bare_host.start_agent("--criu", wrapper)
    alice = bare_host.user()
    program = alice.hold("count()")

    dump = start_paused(alice, pause, "dump", program.pid)
    wait_until(lambda: len(bare_host.workers()) == 1, "only the dump's worker is left")
    (worker,) = bare_host.workers()
    with open(f"/proc/{worker}/task/{worker}/children") as children:
        for pid in worker, int(children.read()):
            bare_host.root.end(bare_host.root.adopt(pid))
    pause.unlink()
    assert dump.wait() == RETRY
    assert value(program, "count()") == 2

    dump = start_paused(alice, pause, "dump", program.pid, "--tag", "warm")
    agent.signal(signal.SIGKILL)
    pause.unlink()
    assert dump.wait() == 0

    waiting = alice.spawn_snapctl("restore", "warm", "--foreground")
    agent = bare_host.start_agent()
    assert value(waiting, "count()") == 3
    agent.signal(signal.SIGKILL)
    assert value(waiting, "count()") == 4
    job = ["run", "--restore", "warm", "--on-signal", "dump-exit", "--timeout", "0.1", "true"]
    assert "not started cold" in alice.error(RETRY, *job)


def test_a_caller_that_leaves_takes_its_restore_along(bare_host):
    wrapper, pause = pausing_criu(bare_host)
    bare_host.start_agent("--criu", wrapper)
    alice = bare_host.user()
    alice.dump_of()
    start_paused(alice, pause, "restore", "warm").kill()
    wait_until(lambda: not bare_host.workers(), "the worker has ended")


@pytest.mark.rclone
def test_dumps_move_between_hosts_through_the_administrators_remote(bare_host):
    remote = bare_host.folder / "remote"
    bare_host.start_agent("--remote", remote, "--rclone", sharing.RCLONE)
    alice, bob = bare_host.user(ALICE), bare_host.user(BOB)
    alice.dump_of()
    dump = alice.json("dump", alice.copy().pid, "--tag", "warm", GPUSNAP_KEEP=1)["id"]
    assert [it.stem for it in remote.glob("*/snapshots/*")] == [dump]
    assert [it.name for it in remote.iterdir()] == [f"user-{ALICE}"]
    seal = (bare_host.store_of() / f"snapshots/{dump}.snapshot").read_bytes()[-80:-16]

    shutil.rmtree(bare_host.store_of())
    bob.error(MISSING, "restore", "warm")
    assert value(alice.copy(), "count()") == 2
    assert seal in (bare_host.store_of() / f"snapshots/{dump}.snapshot").read_bytes()
    alice.json("forget", "warm")
    alice.error(MISSING, "restore", "warm")


@pytest.mark.rclone
def test_a_dump_that_another_host_has_forgotten_goes_from_this_one(bare_host):
    remote = bare_host.folder / "remote"
    bare_host.start_agent()
    alice = bare_host.user()
    never_pushed = alice.dump_of(tag="local")
    bare_host.start_agent("--remote", remote, "--rclone", sharing.RCLONE)
    pushed = alice.dump_of()
    alice.error(MISSING, "restore", "other")
    assert alice.listed() == [never_pushed, pushed]
    next(remote.glob("*/snapshots/*")).unlink()
    alice.error(MISSING, "restore", "other")
    assert alice.listed() == [never_pushed]
