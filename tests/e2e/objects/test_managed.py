"""Managed memory, which stays with its context."""

import pytest

from e2e.rig import REFUSED
from e2e.tree import MIB


@pytest.mark.parametrize("advised", [False, True])
def test_the_host_may_use_it_while_the_program_is_suspended(rig, advised):
    program = rig.start("managed")
    if advised:
        program.ask("advise")
    assert rig.json("status", program.pid)["engine"] == "memory"
    for _ in range(2):
        program.ask("mix")
        assert rig.suspend(program)["engine"] == "memory"
        program.ask("touch")
        rig.resume(program)
    for command in "mix", "touch", "describe":
        program.ask(command)
    rig.assert_unharmed(program)


@pytest.mark.driver_agnostic
@pytest.mark.parametrize("engine", ["replay", "driver"])
def test_the_engines_that_end_the_context_refuse_until_it_is_freed(rig, engine):
    program = rig.start("managed")
    assert "managed" in rig.error(REFUSED, "suspend", program.pid, "--engine", engine)
    for command in "mix", "touch", "release":
        program.ask(command)
    assert rig.suspend(program, "--engine", engine)["engine"] == engine
    rig.resume(program)
    rig.assert_unharmed(program)


def touch_after_a_call(program):
    """The call shows ThreadSanitizer that the library's threads are done."""
    program.ask_aside("describe")
    return program.ask("touch")


def test_it_is_in_a_snapshot_and_is_rolled_back(rig):
    program = rig.start("managed")
    program.ask("mix")
    first = rig.snapshot(program)["id"]
    before = touch_after_a_call(program)
    program.ask("mix")
    second = rig.snapshot(program)["id"]
    blocks = rig.json("diff", first, second)["managed"]["changed"]
    assert sorted(block["size"] for block in blocks) == [1000, 3 * MIB]
    assert all(len(rig.output("cat", first, each["address"])) == each["size"] for each in blocks)
    assert "managed" in rig.error(REFUSED, "restore", first, "--", "true")
    rig.output("restore", first, "--into", program.pid, "--force")
    assert touch_after_a_call(program) == before
