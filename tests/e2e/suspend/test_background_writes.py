"""Writing behind a running program, and copying ahead of a suspend."""

import shutil

import pytest

from e2e.by_hand import BEGIN, PUBLISH, RELEASE, SAVE, SNAPSHOT, STOP, Operation
from e2e.program import wait_until
from e2e.tree import MIB
from e2e.weights import assert_holds, assert_intact, contents, start_with


class HeldSnapshot(Operation):
    """Pauses once the program runs again, before writing."""

    def __init__(self, program):
        super().__init__(program, SNAPSHOT, BEGIN, STOP, SAVE, RELEASE)

    def finish(self):
        with self.socket:
            self.take(PUBLISH)


def is_waiting(rig, program):
    """By the time that another command has been answered, a call that could end has."""
    assert rig.state(program) == "snapshotting"
    return not program.has_replied()


@pytest.mark.parametrize("spare", ["", "2M", "none"])
def test_a_snapshot_holds_its_moment_whatever_the_program_does_next(rig, spare):
    program = start_with(rig, "bf16", "noise", "text", GPUSNAP_SPARE=spare)
    before = contents(rig, program)
    held = HeldSnapshot(program)
    written = rig.store_size()
    assert {"": written < MIB, "2M": 3 * MIB < written < 5 * MIB, "none": written > 5 * MIB}[spare]
    program.ask("change")
    program.ask("drop")
    held.finish()
    assert_holds(rig, "latest", before)
    assert_intact(rig, program)


@pytest.mark.exclusive
@pytest.mark.parametrize("ending", ["publish", "hang up"])
def test_the_program_can_have_all_the_memory_that_was_free(rig, ending):
    program = start_with(rig, "noise", size=16 * MIB, SIMCUDA_MEMORY=128 * MIB)
    rig.snapshot(program)
    program.ask("change")
    free = program.ask_aside("measure")["free"]
    held = HeldSnapshot(program)
    assert abs(program.ask_aside("measure")["free"] - free) <= 2 * MIB
    program.send("borrow", free - 10 * MIB)
    assert is_waiting(rig, program)
    held.finish() if ending == "publish" else held.socket.close()
    program.read_reply()
    assert_intact(rig, program)


@pytest.mark.simulated
def test_on_a_full_gpu_a_snapshot_stalls_instead(rig):
    program = start_with(rig, "noise", size=4 * MIB, SIMCUDA_MEMORY=40 * MIB)
    before = contents(rig, program)
    held = HeldSnapshot(program)
    assert rig.store_size() > 4 * MIB
    held.finish()
    assert_holds(rig, "latest", before)


def test_processes_of_a_job_that_share_a_gpu_borrow_nothing(rig):
    master, (first, _) = rig.start_job("buffers", "buffers")
    assert "stash" in rig.snapshot(first)["phases"]
    assert not any("stash" in each["phases"] for each in rig.snapshot(master)["processes"])


@pytest.mark.simulated
def test_a_failed_wait_leaves_no_kernel_running_in_borrowed_memory(rig):
    for nth in range(1, 6):
        fault = f"cuStreamSynchronize:{nth}"
        program = start_with(rig, "noise", size=8 * MIB, SIMCUDA_FAIL=fault)
        rig.run_snapctl("snapshot", program.pid, "--store", nth)
        program.await_message("simcuda: failing")
        assert_intact(rig, program)


def test_a_reset_waits_for_the_writing_and_later_snapshots_work(rig):
    program = start_with(rig, "bf16")
    before = contents(rig, program)
    held = HeldSnapshot(program)
    program.send("reset")
    assert is_waiting(rig, program)
    held.finish()
    program.receive()
    assert_holds(rig, "latest", before)
    program.ask("add", "text", MIB)
    assert_holds(rig, rig.snapshot(program)["id"], contents(rig, program))
    rig.cycle(program)
    assert_intact(rig, program)


def test_writing_spoils_no_capture(rig):
    program = rig.start("capture")
    held = HeldSnapshot(program)
    program.ask("begin", 0)
    held.finish()
    program.ask("end_and_run")
    rig.assert_like_plain(program)


def test_only_a_busy_program_is_copied_ahead(rig):
    program = start_with(rig, "noise", size=66 * MIB)
    assert "ahead" not in rig.suspend(program, "--store", "idle")["phases"]
    rig.resume(program)
    program.ask("get_busy")
    wait_until(lambda: rig.json("status", program.pid)["launches"] > 10, "it is busy")
    for _ in range(5):  # on a crowded machine it may not get to launch while it is watched
        report = rig.suspend(program)
        if "ahead" in report["phases"]:
            break
        rig.resume(program)
        shutil.rmtree(rig.store)
    assert "ahead" in report["phases"]
    assert 66 * MIB < report["stored_bytes"] < 68 * MIB
    # What was left for the stop went into a pack of its own.
    assert any(256 << 10 < path.stat().st_size < 260 << 10 for path in rig.store_files())
    rig.resume(program)
    program.ask("rest")
    assert_intact(rig, program)
