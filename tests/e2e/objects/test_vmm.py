"""Memory that a program makes and maps itself."""

import pytest

from e2e.holding import start_holder, value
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


def test_memory_on_the_host_grows_moves_and_stays_in_reach_of_the_cpu(rig):
    program = rig.start("host_vmm")
    for change in "grow", "grow", "move", "grow", "shrink", "reset":
        program.ask(change)
        program.ask("step")
        assert rig.suspend(program)["engine"] == "replay"
        program.ask("touch")
        rig.resume(program)
        program.ask("step")
    program.ask("release")
    rig.assert_like_plain(program)


@pytest.mark.criu
def test_a_copy_has_its_memory_on_the_host(rig):
    program = rig.start("host_vmm")
    for command in "grow", "grow", "step":
        program.ask(command)
    rig.dump(program)
    copy = rig.copy_of(program)
    for command in "step", "touch", "move", "grow":
        copy.ask(command)
    rig.assert_unharmed(copy)


FABRIC = """
def create():
    properties, handle = (ctypes.c_int * 8)(1, 9, 1, 0), ctypes.c_uint64()
    call("cuMemCreate", ctypes.byref(handle), ctypes.c_size_t(2 << 20), properties, no_flags)
    return handle

def export():
    room = ctypes.create_string_buffer(64)
    return driver.cuMemExportToShareableHandle(room, fabric, 8, no_flags)

no_flags = ctypes.c_uint64()
fabric = create()
"""


@pytest.mark.simulated
@pytest.mark.parametrize("is_copy", [False, pytest.param(True, marks=pytest.mark.criu)])
def test_memory_for_a_fabric_is_an_obstacle_only_from_its_export_to_its_release(rig, is_copy):
    program = start_holder(rig, "start()", FABRIC)
    rig.cycle(program)
    if is_copy:
        rig.dump(program)
        program = rig.copy_of(program)
    assert value(program, "export()") == 0
    assert "to a fabric" in rig.error(REFUSED, "suspend", program.pid, "--engine=replay")
    assert value(program, "driver.cuMemRelease(fabric)") == 0
    rig.cycle(program)
