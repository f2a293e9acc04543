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
@pytest.mark.parametrize("driver_exports", ["0", "1"])
def test_a_copy_can_export_and_keeps_the_access_to_its_newer_mappings(rig, driver_exports):
    program = rig.start("own_vmm", GPUSNAP_DRIVER_EXPORTS=driver_exports)
    rig.dump(program)
    copy = rig.copy_of(program)
    copy.ask("map_again")
    copy.ask("export")
    copy.ask("step")
    assert rig.suspend(copy)["engine"] == ("memory" if driver_exports == "1" else "replay")
    rig.resume(copy)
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


def start_with_handles(rig, *lines):
    return start_holder(rig, "from handles import *", "start()", *lines)


@pytest.mark.simulated
def test_device_memory_does_not_wait_behind_an_unmap_on_the_host(rig):
    program = start_with_handles(rig, "grant_while_an_unmap_waits()")
    assert value(program, "count()") == 1


@pytest.mark.criu
@pytest.mark.parametrize("place", ["DEVICE", "HOST"])
def test_handles_leave_the_program_and_its_copy_their_descriptors(rig, place):
    create = f"many = [create({place}) for _ in range(130)]"
    export = "[os.close(export_handle(handle)) for handle in many]"
    program = start_with_handles(rig, "limit_descriptors(128)", create, export)
    rig.dump(program)
    copy = rig.copy_of(program)
    value(copy, export)
    assert 64 < value(copy, "count_spare_descriptors()") < 128
    if place == "DEVICE":
        assert value(copy, "count_descriptors_of_a_child()") < 64
    rig.cycle(copy)


@pytest.mark.criu
def test_a_copy_can_first_export_during_a_capture(rig):
    program = start_with_handles(rig, "handle = create()")
    rig.dump(program)
    copy = rig.copy_of(program)
    value(copy, "export_during_capture(handle)")
    rig.cycle(copy)


@pytest.mark.simulated
@pytest.mark.parametrize("is_copy", [False, pytest.param(True, marks=pytest.mark.criu)])
def test_memory_for_a_fabric_is_an_obstacle_only_from_its_export_to_its_release(rig, is_copy):
    program = start_with_handles(rig, "fabric = create(types=DESCRIPTOR | FABRIC)")
    rig.cycle(program)
    if is_copy:
        rig.dump(program)
        program = rig.copy_of(program)
    value(program, "export_handle(fabric, FABRIC)")
    assert "to a fabric" in rig.error(REFUSED, "suspend", program.pid, "--engine=replay")
    assert value(program, "driver.cuMemRelease(fabric)") == 0
    rig.cycle(program)
