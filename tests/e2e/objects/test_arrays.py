"""Arrays and mipmaps, which stay with their context and are copied into a snapshot."""

import pytest

from e2e.rig import REFUSED
from e2e.tree import MIB


def test_they_are_in_a_snapshot_and_are_rolled_back(rig):
    program = rig.start("arrays")
    before = program.ask("step")
    snapshot = rig.snapshot(program)["id"]
    assert rig.json("show", snapshot)["objects"]["array"] == 5
    assert rig.snapshot(program)["stored_bytes"] < MIB // 16
    assert all(value != before[name] for name, value in program.ask("step").items())
    rig.output("restore", snapshot, "--into", program.pid, "--force")
    assert program.ask("digest") == before
    assert rig.suspend(program)["engine"] == "driver"
    rig.resume(program)
    assert program.ask("digest") == before
    program.ask("destroy_mipmap")
    assert "arrays" in rig.error(REFUSED, "restore", snapshot, "--into", program.pid, "--force")


@pytest.mark.driver_agnostic
def test_one_that_cannot_be_read_refuses_a_snapshot(rig):
    program = rig.start("arrays")
    program.ask("add_compressed")
    assert "format" in rig.error(REFUSED, "snapshot", program.pid)
    assert rig.listed() == []
    rig.assert_unharmed(program)
