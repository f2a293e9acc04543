"""What snapshots and suspends store, and what they give back."""

import shutil

import pytest

from e2e.program import wait_until
from e2e.rig import RETRY
from e2e.tree import CHUNK, MIB


def test_a_snapshot_stores_only_what_changed(rig):
    program = rig.start("buffers")
    first = rig.snapshot(program)
    assert first["kind"] == "gpu"
    assert first["stored_bytes"] > 6 * MIB
    assert rig.snapshot(program)["changed_bytes"] == 0
    program.ask("poke", 3 * CHUNK + 8)
    size = rig.store_size()
    third = rig.snapshot(program)
    assert third["device_bytes"] == first["device_bytes"]
    assert third["changed_bytes"] == CHUNK
    assert CHUNK <= third["stored_bytes"] < 2 * CHUNK
    assert third["stored_bytes"] == rig.store_size() - size
    rig.assert_unharmed(program)


def test_a_second_process_shares_the_firsts_chunks(rig):
    rig.snapshot(rig.start("buffers"))
    assert rig.snapshot(rig.start("buffers"))["stored_bytes"] < 2 * CHUNK


def test_zeros_are_not_stored_and_come_back_as_zeros(rig):
    program = rig.start("buffers")
    rig.snapshot(program)
    program.ask("add_zeros", 32 * MIB)
    snapshot = rig.snapshot(program)
    assert snapshot["device_bytes"] > 32 * MIB
    assert snapshot["stored_bytes"] < CHUNK
    program.ask_aside("scribble_on_zeros")
    rig.json("restore", snapshot["id"], "--into", program.pid, "--force")
    program.ask("digest_zeros")
    rig.cycle(program)
    program.ask("digest_zeros")
    rig.assert_like_plain(program)


@pytest.mark.simulated
def test_a_resume_that_cannot_clear_memory_can_be_repeated(rig):
    program = rig.start("buffers", SIMCUDA_FAIL="cuMemsetD8Async:1")
    program.ask("add_zeros", 32 * MIB)
    rig.suspend(program)
    assert b"cuMemsetD8Async" in rig.run_snapctl("resume", program.pid).stderr
    rig.resume(program)
    program.ask("digest_zeros")
    rig.assert_like_plain(program)


def test_repeating_a_suspend_or_a_resume_changes_nothing(rig):
    program = rig.start("buffers")
    rig.resume(program)
    assert rig.listed() == []
    snapshot = rig.suspend(program)["id"]
    assert rig.suspend(program)["id"] == snapshot
    assert rig.listed() == [snapshot]
    assert rig.state(program) == "suspended"
    rig.resume(program)
    program.ask("step")
    rig.resume(program)
    rig.assert_unharmed(program)


def test_cycles_do_not_pile_up_and_spare_other_snapshots(rig):
    program = rig.start("buffers")
    kept = rig.snapshot(program)
    for _ in range(5):
        program.ask("step")
        last = rig.suspend(program)
        rig.resume(program)
    wait_until(lambda: rig.listed() == [kept["id"], last["id"]], "old suspends are forgotten")
    wait_until(lambda: rig.store_size() < 2.5 * kept["stored_bytes"], "their packs are collected")
    rig.output("verify")
    rig.assert_unharmed(program)


def test_a_process_resumes_after_its_store_is_deleted(rig):
    program = rig.start("buffers")
    rig.snapshot(program)
    rig.suspend(program)
    shutil.rmtree(rig.store)
    rig.resume(program)
    program.ask("digest")
    assert rig.suspend(program)["stored_bytes"] > 6 * MIB
    rig.resume(program)
    rig.assert_unharmed(program)


def test_another_store_gets_a_whole_snapshot_and_the_own_one_stays_the_default(rig):
    program = rig.start("buffers")
    own = rig.snapshot(program)["id"]
    elsewhere = rig.suspend(program, "--store", "elsewhere")["id"]
    assert rig.listed("--store", "elsewhere") == [elsewhere]
    rig.output("verify", "--store", "elsewhere")
    rig.resume(program)
    later = rig.json("snapshot", program.pid, GPUSNAP_STORE="unused")["id"]
    assert rig.listed() == [own, later]
    rig.assert_unharmed(program)


def test_a_suspended_process_can_exit(rig):
    program = rig.start("buffers")
    rig.suspend(program)
    program.finish()
    rig.output("verify")


@pytest.fixture
def shared_gpu(rig):
    """Makes the simulated device small, and common to the test's processes like a real one."""
    rig.environment["SIMCUDA_DEVICE_FILE"] = str(rig.folder / "device")
    rig.environment["SIMCUDA_MEMORY"] = str(2048 * MIB)


@pytest.mark.exclusive
@pytest.mark.usefixtures("shared_gpu")
def test_a_member_of_a_pool_can_leave_a_full_gpu_the_first_time(rig, pool):
    """The first has loaded no code, so no page of its own has room for ours."""
    first, second = (rig.start(name, GPUSNAP_POOL=pool) for name in ["filler", "buffers"])
    first.ask("leave_only", 0)
    second.ask("add_zeros", 64 * MIB)
    assert rig.state(first) == "suspended"
    rig.assert_unharmed(second)


@pytest.mark.exclusive
@pytest.mark.usefixtures("shared_gpu")
def test_a_suspend_frees_the_gpu_and_a_resume_needs_it_back(rig):
    filler = rig.start_plain("filler")
    empty = filler.ask("measure")["free"]
    program = rig.start("buffers")
    program.ask("add_zeros", 128 * MIB)
    held = empty - filler.ask("measure")["free"]
    assert held > 128 * MIB
    rig.suspend(program)
    assert empty - filler.ask("measure")["free"] <= 10 * MIB

    # First there is room for a context and part of the memory, then for nothing.
    for room in [held - 64 * MIB, 0]:
        left = filler.ask("leave_only", room)["free"]
        assert "MiB" in rig.error(RETRY, "resume", program.pid, "--timeout", "0.3")
        assert rig.state(program) == "suspended"
        assert left - filler.ask("measure")["free"] <= 2 * MIB
    filler.finish()
    rig.resume(program)
    program.ask("digest_zeros")
    rig.assert_unharmed(program)
