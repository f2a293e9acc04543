"""Rolling a process back, and replaying a snapshot into a new one."""

import pytest

from e2e.rig import MISSING, REFUSED, USAGE
from e2e.tree import MIB, arena_address

BUFFERS = ["large", "odd", "small"]


def inherited_digests(heir, places):
    return {
        name: heir.ask("digest", places[name], places[f"{name}_size"])["digest"] for name in BUFFERS
    }


def test_a_roll_back_returns_memory_and_globals(rig):
    program = rig.start("buffers")
    before = program.ask("digest")
    snapshot = rig.snapshot(program)["id"]
    stepped = program.ask("step")
    assert program.ask("digest") != before
    result = rig.json("restore", snapshot, "--into", program.pid, "--force")
    assert result["pid"] == program.pid
    assert {"total_s", "phases"} <= result.keys()
    assert program.ask("digest") == before
    assert program.ask("step")["counter"] == stepped["counter"]


def test_a_roll_back_works_across_a_replay(rig):
    program = rig.start("buffers")
    snapshot = rig.snapshot(program)["id"]
    program.ask_aside("poke 0")
    rig.cycle(program)
    rig.json("restore", snapshot, "--into", program.pid, "--force")
    rig.assert_unharmed(program)


def test_a_roll_back_leaves_no_global_behind(rig):
    program = rig.start("late_use")
    snapshot = rig.snapshot(program)["id"]
    assert program.ask("use_module") == {"count": 1}
    rig.json("restore", snapshot, "--into", program.pid, "--force")
    assert program.ask("use_module") == {"count": 1}
    program.ask("use_library")
    assert "global" in rig.error(REFUSED, "restore", snapshot, "--into", program.pid, "--force")
    assert program.ask("use_library") == {"count": 2}


def test_a_roll_back_needs_force_and_the_same_allocations(rig):
    program = rig.start("buffers")
    snapshot = rig.snapshot(program)["id"]
    program.ask("step")
    unforced = rig.run_snapctl("restore", snapshot, "--into", program.pid)
    assert unforced.returncode == USAGE
    assert b"--force" in unforced.stderr
    program.ask("add_zeros", MIB)
    assert "allocation" in rig.error(REFUSED, "restore", snapshot, "--into", program.pid, "--force")
    rig.error(MISSING, "restore", "absent", "--into", program.pid, "--force")
    rig.assert_unharmed(program)


@pytest.fixture
def legacy(rig):
    """A snapshot whose process has ended; where its things were; and their digests."""
    program = rig.start("buffers")
    program.ask("step")
    places, digests = program.ask("where"), program.ask("digest")
    snapshot = rig.snapshot(program)["id"]
    program.finish()
    return snapshot, places, digests


def test_a_new_process_inherits_addresses_handles_and_globals(rig, legacy):
    snapshot, places, digests = legacy
    for name in ["latest", snapshot]:
        heir = rig.start_heir(name)
        assert heir.ask("init") == {"status": 0}
        assert heir.ask("run", places["count_up"], places["stream"]) == {"result": 2}
        rig.cycle(heir)
        assert heir.ask("run", places["count_up"], places["stream"]) == {"result": 3}
        assert inherited_digests(heir, places) == digests
        heir.finish()


def test_another_run_of_the_program_can_be_rolled_to_the_snapshot(rig, legacy):
    snapshot, _, digests = legacy
    program = rig.start("buffers")
    rig.json("restore", snapshot, "--into", program.pid, "--force")
    assert program.ask("digest") == digests
    assert program.ask("step")["counter"] == 2


def assert_fails_naming_the_range(heir):
    assert heir.ask("init")["status"] != 0
    heir.await_message(f"gpusnap: .*{arena_address():#x}")
    heir.finish()


def test_an_occupied_range_is_named_and_the_snapshot_kept(rig, legacy):
    snapshot, places, digests = legacy
    heir = rig.start_heir(snapshot)
    heir.ask("occupy", places["large"])
    assert_fails_naming_the_range(heir)
    heir = rig.start_heir(snapshot)
    assert heir.ask("init") == {"status": 0}
    assert inherited_digests(heir, places) == digests


@pytest.mark.simulated
def test_a_reservation_at_another_address_is_not_trusted(rig, legacy):
    assert_fails_naming_the_range(rig.start_heir(legacy[0], SIMCUDA_MISPLACE=1))
    assert rig.listed() == [legacy[0]]


def test_a_bare_restore_explains_the_two_forms(rig, legacy):
    result = rig.run_snapctl("restore", legacy[0])
    assert result.returncode == USAGE
    assert b"--into" in result.stderr
    assert b" -- " in result.stderr
