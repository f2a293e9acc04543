"""Pushing to a real S3 server, and pulling from it."""

import os
import shutil

import pytest

from e2e import sharing
from e2e.program import wait_until
from e2e.rig import FAILED, RETRY
from e2e.seaweed import BUCKET, KEY, SECRET, Seaweed
from e2e.sharing import LARGE, SLOWLY, SMALL, arrived_sizes, flip_bit, rclone, save_blocks
from e2e.weights import assert_holds, assert_intact, contents, start_with

pytestmark = [pytest.mark.rclone, pytest.mark.s3, pytest.mark.driver_agnostic]


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    server = Seaweed(sharing.WEED, tmp_path_factory.mktemp("seaweed"))
    yield server
    server.kill()


def connect(rig, seaweed):
    rig.environment |= {
        "AWS_ENDPOINT_URL": seaweed.endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "RCLONE_CONFIG": str(rig.folder / "rclone.conf"),
    }
    (rig.folder / "rclone.conf").write_text(
        f"[mine]\ntype = s3\nprovider = SeaweedFS\nendpoint = {seaweed.endpoint}\n"
        f"access_key_id = {KEY}\nsecret_access_key = {SECRET}\n"
    )
    seaweed.await_ready()


@pytest.fixture
def server(rig, seaweed):
    sharing.isolate(rig)
    connect(rig, seaweed)
    return seaweed


@pytest.mark.criu
def test_a_dump_is_pushed_wiped_pulled_and_restored(rig, server):
    program = start_with(rig, "bf16", "noise")
    rig.dump(program, "--tag=warm")
    rig.json("push", "warm", f"mine:{BUCKET}/a dump")
    shutil.rmtree(rig.store)
    url = f"s3://{BUCKET}/a dump"
    assert "403" in rig.error(FAILED, "pull", url, AWS_SECRET_ACCESS_KEY="wrong-secret")
    rig.json("pull", url, "warm")
    assert_intact(rig, rig.copy_of(program))


def test_a_second_push_reads_back_only_what_has_another_checksum(rig, server):
    remote, size = f"mine:{BUCKET}/twice", 2 * SMALL
    snapshot, expected = save_blocks(rig, size, size)
    rig.json("push", snapshot, remote)
    assert rig.json("push", snapshot, remote)["moved_bytes"] < size / 100

    rclone(rig, "copy", f"{remote}/packs", "packs")
    pack = max((rig.folder / "packs").iterdir(), key=os.path.getsize)
    flip_bit(pack)
    rclone(rig, "copy", "--ignore-times", pack, f"{remote}/packs")
    mended = rig.json("push", snapshot, remote)
    assert size < mended["received_bytes"] < 1.1 * size
    assert size < mended["sent_bytes"] < 1.1 * size
    shutil.rmtree(rig.store)
    rig.json("pull", remote)
    assert_holds(rig, snapshot, expected)


def kill_midway(rig, server, sizes, *words):
    snapctl = rig.spawn_snapctl(*words, "--transfers=1", "--timeout=2", **SLOWLY)
    wait_until(lambda: SMALL in sizes() or snapctl.process.poll(), "a pack has arrived")
    server.kill()
    server.start()
    assert snapctl.wait() == RETRY, snapctl.errors.whole()
    assert SECRET not in snapctl.errors.whole()
    connect(rig, server)


def test_transfers_continue_after_the_server_is_killed(rig, server):
    remote = f"mine:{BUCKET}/weights"
    program = start_with(rig)
    for size in SMALL, LARGE:
        program.ask("add", "noise", size)
    snapshot, expected = rig.snapshot(program)["id"], contents(rig, program)
    kill_midway(rig, server, lambda: server.sizes("weights/packs"), "push", snapshot, remote)
    assert rig.listed("--remote", remote) == []
    assert rig.json("push", snapshot, remote)["moved_packs"] == 1

    shutil.rmtree(rig.store)
    kill_midway(rig, server, lambda: arrived_sizes(rig.store), "pull", remote)
    assert rig.listed() == []
    assert rig.json("pull", remote)["moved_packs"] == 1
    assert_holds(rig, snapshot, expected)
    program.ask("change")
    rig.json("restore", snapshot, "--into", program.pid, "--force")
    assert contents(rig, program) == expected
