"""An operation waits for the program, and gives up rather than break it."""

import time

import pytest

from e2e.rig import RETRY
from e2e.tree import SNAPCTL

CAPTURE_MODES = {"global": 0, "thread_local": 1, "relaxed": 2}


@pytest.mark.parametrize("mode", CAPTURE_MODES)
def test_a_signalled_snapshot_waits_for_a_capture_to_end(rig, mode):
    program = rig.start("capture")
    program.ask("begin", CAPTURE_MODES[mode])
    program.signal()
    rig.await_state(program, "snapshotting")
    program.ask("add_launch")
    assert rig.listed() == []
    program.ask("end_and_run")
    snapshot = program.await_message(r"gpusnap: snapshot (\w+):")[1]
    assert rig.listed() == [snapshot]
    rig.assert_like_plain(program)


def test_a_capture_that_stays_open_is_left_alone(rig):
    program = rig.start("capture")
    program.ask("begin", CAPTURE_MODES["global"])
    assert "captur" in rig.error(RETRY, "snapshot", program.pid, "--timeout", "0.3")
    program.ask("add_launch")
    program.ask("end_and_run")
    rig.assert_like_plain(program)


@pytest.mark.parametrize("operation", ["snapshot", "suspend"])
def test_an_endless_kernel_times_out_and_a_later_try_works(rig, operation):
    program = rig.start("spinner")
    program.ask("spin")
    started = time.monotonic()
    rig.error(RETRY, operation, program.pid, "--timeout", "0.5")
    assert time.monotonic() - started >= 0.5
    assert rig.state(program) == "running"
    assert rig.listed() == []
    program.ask("stop")
    rig.json(operation, program.pid)
    rig.resume(program)
    assert len(rig.listed()) == 1
    rig.assert_unharmed(program)


def test_work_that_waits_for_a_parked_call_is_let_through(rig):
    program = rig.start("spinner")
    program.ask("spin")
    suspend = rig.spawn(SNAPCTL, "suspend", program.pid, preload=())
    rig.await_state(program, "suspending")
    program.ask("stop")
    suspend.finish()
    assert rig.state(program) == "suspended"
    rig.resume(program)
    rig.assert_unharmed(program)


def test_a_snapshot_does_not_wait_for_a_constructor_that_it_has_parked(rig):
    program = rig.start("late_use")
    program.ask("use_module")
    program.send("load_plugin")
    program.await_message("constructing")
    rig.json("snapshot", program.pid)
    (rig.folder / "go").touch()
    program.receive()
    assert len(rig.listed()) == 1


def test_operations_at_the_same_moment_take_turns(rig):
    program = rig.start("buffers")
    for client in [rig.spawn(SNAPCTL, "snapshot", program.pid, preload=()) for _ in range(3)]:
        client.finish()
    assert len(rig.listed()) == 3
    rig.output("verify")
    rig.assert_unharmed(program)


@pytest.mark.simulated
def test_a_capture_that_ended_with_its_context_holds_nothing_up(rig):
    program = rig.start("capture")
    program.ask("abandon")
    rig.cycle(program)
