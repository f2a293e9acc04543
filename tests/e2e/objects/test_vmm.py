"""Memory that a program makes and maps itself."""

import pytest

from e2e.rig import REFUSED
from e2e.tree import MIB

agnostic = pytest.mark.driver_agnostic


def test_aliases_released_handles_and_unmapped_ones_are_replayed(rig):
    program = rig.start("own_vmm")
    status = rig.json("status", program.pid)
    assert (status["engine"], status["device_bytes"]) == ("replay", 12 * MIB)
    rig.step_through_replays(program)
    program.ask("release")
    assert rig.json("status", program.pid)["device_bytes"] == 0
    rig.assert_like_plain(program)


@pytest.mark.criu
def test_a_copy_has_them(rig):
    program = rig.start("own_vmm")
    program.ask("step")
    rig.dump(program)
    copy = rig.copy_of(program)
    copy.ask("step")
    rig.cycle(copy)
    rig.assert_unharmed(copy)


@agnostic
def test_they_can_be_inspected_and_rolled_back(rig):
    program = rig.start("own_vmm")
    before = program.ask_aside("where")
    first = rig.snapshot(program)["id"]
    program.ask("step")
    assert rig.snapshot(program)["changed_bytes"] == 12 * MIB
    assert len(rig.json("diff", first, "latest")["mappings"]["changed"]) == 3
    assert rig.output("cat", first, before["window"] + 4 * MIB, 4) == b"\1\1\1\1"
    assert rig.text("log", first).count("memory handle") == 6
    rig.output("verify", first, "--replay")
    rig.output("restore", first, "--into", program.pid, "--force")
    assert program.ask_aside("where") == before
    program.ask("release")
    assert "VMM" in rig.error(REFUSED, "restore", first, "--into", program.pid, "--force")


@pytest.mark.criu
def test_a_copy_can_export_and_keeps_the_access_to_its_newer_mappings(rig):
    program = rig.start("own_vmm")
    rig.dump(program)
    copy = rig.copy_of(program)
    copy.ask("map_again")
    copy.ask("export")
    copy.ask("step")
    rig.cycle(copy)
    rig.assert_unharmed(copy)


@pytest.mark.simulated
@pytest.mark.parametrize(
    "call", ["cuMemRetainAllocationHandle:2", "cuMemSetAccess:12", "cuMemMap:12"]
)
def test_a_resume_that_fails_among_the_mappings_can_be_repeated(rig, call):
    program = rig.start("own_vmm", SIMCUDA_FAIL=call)
    rig.suspend(program)
    assert rig.run_snapctl("resume", program.pid).returncode != 0
    assert rig.state(program) == "suspended"
    rig.resume(program)
    rig.assert_unharmed(program)
