"""A push mends what has rotted on a remote, and a pull what has in the store."""

import os
import shutil

import pytest

from e2e import sharing
from e2e.rig import DAMAGED, DONE, MISSING
from e2e.rot import Rot
from e2e.sharing import all_of, flip_bit, imitating, rclone, save_blocks
from e2e.tree import MIB
from e2e.weights import assert_holds

pytestmark = [pytest.mark.rclone, pytest.mark.driver_agnostic]


@pytest.fixture(autouse=True)
def remote(rig):
    sharing.isolate(rig)
    return rig.folder / "remote"


def largest(folder, pattern):
    return max(folder.glob(pattern), key=os.path.getsize)


def cut(path):
    os.truncate(path, path.stat().st_size - 1)


def assert_pulled_whole(rig, remote, snapshot, expected):
    own = rig.store.rename(rig.folder / "own")
    rig.output("pull", remote, snapshot)
    assert_holds(rig, snapshot, expected)
    shutil.rmtree(rig.store)
    own.rename(rig.store)


@pytest.mark.parametrize("harm", [flip_bit, cut, os.unlink])
def test_pushing_again_mends_any_file(rig, remote, harm):
    rig.environment |= imitating(rig)
    snapshot, expected = save_blocks(rig, MIB)
    rig.output("push", snapshot, remote)
    for pattern in "packs/*", "tables/*", "maps/*", "snapshots/*":
        harm(largest(remote, pattern))
        assert rig.json("push", snapshot, remote)["sent_bytes"], pattern
        assert_pulled_whole(rig, remote, snapshot, expected)
    assert "already" in rig.text("push", snapshot, remote)


def test_a_later_snapshot_does_not_build_on_rot(rig, remote):
    rig.environment |= imitating(rig)
    program = rig.start("buffers")
    large = program.ask("where")["large"]
    first = rig.snapshot(program)["id"]
    rig.output("push", first, remote)
    pack = largest(remote, "packs/*")
    pack.write_bytes(bytes(pack.stat().st_size))
    program.ask("poke", 0)
    second = rig.snapshot(program)["id"]
    before, after = ({large: rig.output("cat", each, large)} for each in (first, second))
    assert pack.name in rig.error(DONE, "push", second, remote)
    assert_pulled_whole(rig, remote, second, after)
    assert "already" in rig.text("push", second, remote)

    assert rig.json("push", first, remote)["sent_bytes"] < MIB
    assert_pulled_whole(rig, remote, first, before)


def test_an_encrypted_remote_shows_nothing_and_is_mended_too(rig, remote):
    rig.environment["RCLONE_CONFIG"] = str(rig.folder / "rclone.conf")
    rclone(rig, "config", "create", "vault", "crypt", f"remote={remote}", "password=open sesame")
    snapshot, expected = save_blocks(rig, MIB, tag="my-model")
    rig.output("push", snapshot, "vault:")
    stored = all_of(remote)
    [content] = expected.values()
    for secret in b"my-model", snapshot.encode(), b"GSNP", content[:32]:
        assert secret not in stored
    wrong = f"vault,password={rclone(rig, 'obscure', 'open barley')}:"
    assert "nothing has been pushed" in rig.error(MISSING, "pull", wrong, "--store=other")

    # With its table unreadable, the pack is like one that an interrupted push has left.
    pack = largest(remote, "*/*")
    for path in remote.glob("*/*"):
        flip_bit(path, 0.5 if path == pack else 0)
    assert "unreadable" in rig.error(DAMAGED, "pull", "vault:", "--store=other")
    rig.output("push", snapshot, "vault:")
    assert_pulled_whole(rig, "vault:", snapshot, expected)

    # So a wrong password overwrites nothing, even where the names are not encrypted.
    [marker] = (path for path in remote.iterdir() if path.is_file())
    flip_bit(marker, 0)
    assert "gpusnap-remote" in rig.error(DAMAGED, "push", snapshot, "vault:")


def test_a_pull_does_not_build_on_rot_in_the_store(rig, remote):
    rig.environment |= imitating(rig)
    pushed, expected = save_blocks(rig, MIB)
    rig.output("push", pushed, remote)
    save_blocks(rig, MIB)
    rig.output("forget", pushed)
    Rot(rig.store_files(), *expected.values()).flip()
    rig.output("pull", remote, pushed)
    assert_holds(rig, pushed, expected)
