"""Memory from the stream-ordered allocator."""

import pytest

from e2e.tree import MIB

agnostic = pytest.mark.driver_agnostic

LIVE_BYTES = 2 * (4 * MIB + 2200004 + 6912)


@pytest.mark.parametrize(
    "command", ["step", "usage", "configure", "switch_pool", "pointers", "run_graph"]
)
def test_pools_and_their_blocks_are_replayed(rig, command):
    rig.assert_replays(rig.start("pools"), command)


@pytest.mark.parametrize("keeping", [pytest.param(False, marks=agnostic), True])
@pytest.mark.parametrize("command", ["race", "race_with_destroyed_stream", "leave_free_pending"])
@pytest.mark.sweep
def test_a_block_is_not_reused_before_its_stream_reaches_the_free(rig, command, keeping):
    program = rig.start("pools")
    if keeping:
        program.ask("keep_freed_blocks")
    program.ask(command)
    rig.cycle(program)
    program.ask(command)
    rig.assert_unharmed(program)


@pytest.mark.parametrize("command", ["reset", "replace_pool"])
@pytest.mark.sweep
def test_blocks_outlive_their_context_and_their_pool(rig, command):
    program = rig.start("pools")
    for each in command, "step":
        program.ask(each)
        rig.cycle(program)
    rig.assert_unharmed(program)


def test_only_live_blocks_count_and_a_trim_gives_back_the_rest(rig):
    program = rig.start("pools")
    program.ask("keep_freed_blocks")
    program.ask("step")
    assert rig.json("status", program.pid)["device_bytes"] == LIVE_BYTES
    rig.cycle(program)
    program.ask("step")
    assert set(program.ask_aside("drain").values()) == {0}
    assert rig.json("status", program.pid)["device_bytes"] == 0
    rig.assert_like_plain(program)


@pytest.mark.exclusive
def test_freed_blocks_that_a_pool_keeps_never_make_an_allocation_fail(rig):
    program = rig.start("pools")
    program.ask("keep_freed_blocks")
    assert set(program.ask_aside("crowd").values()) == {0}
    rig.cycle(program)
    rig.assert_unharmed(program)


@agnostic
def test_blocks_are_in_a_snapshot_and_can_be_rolled_back(rig):
    program = rig.start("pools")
    before = program.ask("change")
    snapshot = rig.snapshot(program)
    assert snapshot["device_bytes"] == LIVE_BYTES
    assert program.ask("change") != before
    rig.output("verify", snapshot["id"], "--replay")
    rig.output("restore", snapshot["id"], "--into", program.pid, "--force")
    assert program.ask("digest") == before


@agnostic
def test_the_other_engines_carry_them(rig):
    program = rig.start("pools")
    program.ask("keep_freed_blocks")
    for engine in "memory", "driver":
        program.ask("step")
        rig.suspend(program, "--engine", engine)
        rig.resume(program)
    rig.assert_unharmed(program)


@pytest.mark.criu
def test_a_copy_has_them(rig):
    program = rig.start("pools")
    for command in "configure", "step":
        program.ask(command)
    assert rig.dump(program)["engine"] == "replay"
    copy = rig.copy_of(program)
    copy.ask("configure")
    rig.assert_unharmed(copy)


@pytest.mark.simulated
@pytest.mark.sweep
def test_blocks_are_not_rounded_up_to_granules(rig):
    program = rig.start("pools")
    assert program.ask("pack") == {"is tight": 1}
    rig.assert_replays(program)


def test_a_capped_pool_is_replayed_with_its_cap(rig):
    program = rig.start("pools")
    assert program.ask("fill_capped") == {"blocks": 16}
    rig.cycle(program)
    assert program.ask("fill_capped") == {"blocks": 1}
    rig.assert_like_plain(program)
