"""In a store that has come to harm, housekeeping never gives up the good for the bad."""

import os

import pytest

from e2e.dump.test_dump_failures import fake_criu
from e2e.program import wait_until
from e2e.rig import DAMAGED, MISSING, RETRY
from e2e.rot import flip_bit
from e2e.store.test_prune import size, step_and_save

pytestmark = pytest.mark.driver_agnostic


def save_two(rig, *words):
    """Gives their ids, and the largest pack that only the second has."""
    program = rig.start("buffers")
    older = step_and_save(rig, program, *words)
    packs = set(rig.store.glob("packs/*"))
    newer = step_and_save(rig, program, *words)
    program.finish()
    return older, newer, max(set(rig.store.glob("packs/*")) - packs, key=os.path.getsize)


@pytest.mark.parametrize("harm", [os.unlink, lambda pack: os.truncate(pack, 100), flip_bit])
def test_a_snapshot_that_is_not_whole_displaces_none(rig, harm):
    older, newer, pack = save_two(rig)
    harm(pack)
    assert not rig.json("prune", "--keep-last=1")["forgotten"]
    rig.error(RETRY, "prune", "--max-size=1M")
    assert rig.listed() == [older, newer]
    rig.output("verify", older)


def test_a_name_that_may_mean_an_unreadable_snapshot_forgets_nothing(rig):
    older, newer, _ = save_two(rig, "--tag=run")
    os.truncate(rig.store / "snapshots" / f"{newer}.snapshot", 0)
    for name in "latest", "run":
        assert newer in rig.error(DAMAGED, "forget", name)
    assert rig.json("forget", newer)["forgotten"] == [newer]
    assert rig.listed() == [older]


def test_a_number_is_not_taken_for_the_start_of_an_id(rig):
    older, _, _ = save_two(rig)
    numeric = "2026000000000000"
    (rig.store / "snapshots" / f"{older}.snapshot").rename(
        rig.store / "snapshots" / f"{numeric}.snapshot"
    )
    assert "8 digits" in rig.error(MISSING, "forget", numeric[:4])
    assert rig.json("forget", numeric[:8])["forgotten"] == [numeric]


def test_a_store_that_has_lost_its_marker_is_pruned(rig):
    _, _, pack = save_two(rig)
    before = size(rig)
    (rig.store / "gpusnap-store").unlink()
    rig.output("prune", "--keep-last=1")
    assert size(rig) < 0.6 * before and pack.exists()


def test_prune_removes_the_folders_of_killed_commands(rig):
    save_two(rig)
    old, recent = rig.store / "gpusnap-scratch-abcdef", rig.store / "gpusnap-scratch-ghijkl"
    transfer = rig.store / "gpusnap-transfer-abcdef"
    for folder in old, recent, transfer:
        (folder / "packs").mkdir(parents=True)
        (folder / "lock").touch()
    os.utime(old, (1, 1))
    rig.output("prune", "--dry-run")
    assert old.exists()
    rig.output("prune")
    assert [*rig.store.glob("gpusnap-*-*")] == [recent]


@pytest.mark.criu
def test_no_snapshot_makes_room_for_a_dump_that_is_under_way_and_a_killed_one_leaves_nothing(rig):
    *kept, _ = save_two(rig)
    limit = f"--max-size={size(rig)}"
    program = rig.start("buffers")
    started = rig.folder / "started"
    stuck = fake_criu(rig, f"touch {started}; cat <&3")
    dump = rig.spawn_snapctl("dump", program.pid, "--criu", stuck)
    wait_until(started.exists, "the program is parked")
    assert [row["kind"] for row in rig.json("du")["snapshots"] if row["pinned"]] == ["part"]
    assert "dumps under way" in rig.error(RETRY, "forget", limit)
    assert rig.listed() == kept

    dump.kill()
    program.ask("step")
    wait_until(lambda: len(rig.json("du")["snapshots"]) == 2, "the process has freed its part")
    rig.output("prune", limit)
    assert rig.listed() == kept
