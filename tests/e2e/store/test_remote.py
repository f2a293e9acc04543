"""Pushing to a folder, and pulling from it."""

import json
import os
import select
import shlex
import shutil
import signal
import socket

import pytest

from e2e import sharing, tree
from e2e.holding import start_holder, value
from e2e.program import PATIENCE_S, wait_until
from e2e.rig import DAMAGED, DONE, FAILED, MISSING, REFUSED, RETRY, USAGE
from e2e.rot import Rot
from e2e.sharing import (
    LARGE,
    SLOWLY,
    SMALL,
    arrived_sizes,
    imitating,
    report_of,
    save_blocks,
    wrapping,
)
from e2e.tree import CHUNK, MIB
from e2e.weights import assert_holds, contents, start_with

pytestmark = [pytest.mark.rclone, pytest.mark.driver_agnostic]


@pytest.fixture(autouse=True)
def remote(rig):
    sharing.isolate(rig)
    return rig.folder / "-my: remote"


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def leftovers(rig):
    return [*rig.folder.glob("**/gpusnap-transfer-*"), *rig.folder.glob("**/gpusnap-pu[ls][lh]-*")]


def test_a_snapshot_comes_back_the_same_and_repeating_moves_nothing(rig, remote):
    program = start_with(rig, "bf16", "text", "noise", GPUSNAP_COMPRESS="zstd")
    saved, expected = rig.snapshot(program, "--tag=warm"), contents(rig, program)
    pushed = rig.json("push", "warm", f"~/{remote.name}", RCLONE_DRY_RUN="true")
    assert pushed["sent_bytes"] == size_of(remote) < 6 * MIB
    assert remote.stat().st_mode & 0o077 == 0
    assert "already" in rig.text("push", "latest", f"./{remote.name}")

    shutil.rmtree(rig.store)
    (remote / "snapshots/..info").write_text("no name of ours")
    pulled = rig.json("pull", remote, saved["id"][:8].upper())
    for key in "id", "tag", "created", "device_bytes":
        assert pulled[key] == pushed[key] == saved[key]
    assert_holds(rig, "warm", expected)
    newer, files = rig.snapshot(program, "--tag=warm")["id"], rig.store_files()
    assert f"'warm' is the newer snapshot {newer}" in rig.error(DONE, "pull", remote, "warm")
    assert "'cold'" in rig.error(MISSING, "pull", remote, "cold")
    assert "8 digits" in rig.error(MISSING, "pull", remote, saved["id"][:3])
    assert rig.store_files() == files
    assert not leftovers(rig)


def test_a_suspends_snapshot_takes_nothing_of_its_neighbours(rig, remote):
    rig.environment |= imitating(rig)
    program = start_with(rig, "noise", "noise")
    rig.snapshot(program)
    kept, private = contents(rig, program).values()
    program.ask("drop")
    rig.suspend(program)
    assert not rig.json("push", "latest", remote)["for_suspend"]
    sent = b"".join(path.read_bytes() for path in remote.glob("packs/*"))
    assert kept[:CHUNK] in sent
    assert not any(private[at : at + 64] in sent for at in range(0, len(private), CHUNK))
    rig.resume(program)


def test_a_change_of_one_percent_moves_under_two(rig, remote):
    rig.environment |= imitating(rig)
    size, chunks = 400 * CHUNK, (3, 101, 257, 399)
    write = "write = lambda at, data: call('cuMemcpyHtoD_v2', ctypes.c_uint64(address.value + at),"
    write += " data, ctypes.c_size_t(len(data)))"
    program = start_holder(rig, f"start({size})", write, f"write(0, os.urandom({size}))")
    rig.snapshot(program)
    rig.json("push", "latest", remote)
    value(program, f"[write(at * {CHUNK}, os.urandom({CHUNK})) for at in {chunks}]")
    rig.snapshot(program)
    before = size_of(remote)
    second = rig.json("push", "latest", remote)
    assert size / 100 < size_of(remote) - before == second["sent_bytes"]
    assert second["moved_bytes"] <= size * 2 / 100


def test_a_fine_tune_from_another_store_moves_only_its_own(rig, remote):
    rig.environment |= imitating(rig)
    other, alone = rig.folder / "other", rig.folder / "alone"
    base, _ = save_blocks(rig, 8 * MIB)
    tuned, expected = save_blocks(rig, 8 * MIB, MIB, GPUSNAP_STORE=other)
    rig.json("push", base, remote)
    assert MIB < rig.json("push", tuned, remote, "--store", other)["moved_bytes"] < 1.1 * MIB
    # This remote has never seen the base.
    rig.json("push", tuned, alone, "--store", other)
    assert MIB < rig.json("pull", alone)["moved_bytes"] < 1.2 * MIB
    assert_holds(rig, tuned, expected)


def test_hosts_push_and_pull_at_once_with_as_many_runs_for_more_packs(rig, remote):
    sizes = {"one": [2 * MIB], "many": [2 * MIB] * 4}
    saved = {
        name: save_blocks(rig, *sizes[name], tag=name, GPUSNAP_STORE=rig.folder / name)
        for name in sizes
    }
    # Neither sends anything before both have found the remote empty.
    meet = 'echo "$1" >>"$HOST.runs"; [ "$1" = lsf ] || until [ -e one.saw -a -e many.saw ]; '
    meet += 'do touch "$HOST.saw"; sleep 0.01; done'
    wrapper = wrapping(rig, meet)
    pushes = [
        rig.spawn_snapctl("push", name, remote, "--store", name, "--json", HOST=name, **wrapper)
        for name in sizes
    ]
    assert [report_of(push)["moved_packs"] for push in pushes] == [2, 5]
    assert (rig.folder / "one.runs").read_text() == (rig.folder / "many.runs").read_text()

    pulls = [rig.spawn_snapctl("pull", remote, name, "--json") for name in ("one", "many", "many")]
    assert min(report_of(pull)["moved_packs"] for pull in pulls) == 0
    for snapshot, expected in saved.values():
        assert_holds(rig, snapshot, expected)


def interrupt(rig, folder, number, *words):
    """Signals snapctl once a pack has arrived in the folder, and waits for its rclone to go too."""
    wrapper = wrapping(rig, "echo $$ >rclone.pid")
    heeding = ["env", "--default-signal=INT"]  # a shell's background jobs ignore it
    snapctl = rig.spawn_snapctl(*words, "--transfers=1", through=heeding, **SLOWLY, **wrapper)
    wait_until(lambda: SMALL in arrived_sizes(folder), "a pack has arrived")
    rclone = os.pidfd_open(int((rig.folder / "rclone.pid").read_text()))
    snapctl.signal(number)
    assert snapctl.wait() == -number
    assert select.select([rclone], [], [], PATIENCE_S)[0]
    os.close(rclone)
    assert LARGE not in arrived_sizes(folder)


@pytest.mark.sweep
def test_an_interrupted_transfer_lists_nothing_and_continues(rig, remote):
    snapshot, expected = save_blocks(rig, SMALL, LARGE)
    interrupt(rig, remote, signal.SIGKILL, "push", snapshot, remote)
    assert rig.listed("--remote", remote) == []
    assert rig.json("push", snapshot, remote)["moved_packs"] == 1
    assert not leftovers(rig)

    shutil.rmtree(rig.store)
    interrupt(rig, rig.store, signal.SIGINT, "pull", remote)
    assert rig.listed() == []
    assert [path.name for path in leftovers(rig)] == [f"gpusnap-pull-{snapshot}"]
    small = next(path for path in rig.store.glob("*/packs/*") if path.stat().st_size < SMALL)
    small.write_bytes(bytes(small.stat().st_size))  # as a power cut may leave it
    assert rig.json("pull", remote)["moved_packs"] == 2
    assert_holds(rig, snapshot, expected)
    assert not leftovers(rig)


def test_a_remote_is_not_taken_for_a_store(rig, remote):
    snapshot, _ = save_blocks(rig, MIB)
    rig.output("push", snapshot, remote)
    assert "is a remote" in rig.error(REFUSED, "verify", f"--store={remote}")
    assert rig.listed("--remote", remote) == [snapshot]
    assert "push to a folder of its own" in rig.error(REFUSED, "pull", rig.store, "--store=other")
    rig.output("pull", remote, "--store=other")


@pytest.mark.parametrize(
    ("pattern", "remedy", "deletes"),
    [
        ("packs/*", "is missing or cut short; push the snapshot again", False),
        ("gpusnap-remote", "is damaged; delete it, and a push makes it again", True),
    ],
)
def test_another_push_mends_a_remote(rig, remote, pattern, remedy, deletes):
    snapshot, _ = save_blocks(rig, MIB)
    rig.output("push", snapshot, remote)
    path = max(remote.glob(pattern), key=os.path.getsize)
    whole = path.read_bytes()
    path.write_text("rot")
    assert remedy in rig.error(DAMAGED, "pull", remote, "--store=other")
    if deletes:
        path.unlink()
    rig.output("push", snapshot, remote)
    assert path.read_bytes() == whole
    rig.output("pull", remote, "--store=other")


@pytest.mark.criu
def test_a_dump_is_pushed_where_a_suspends_snapshot_is_not(rig, remote):
    rig.environment |= imitating(rig)
    program = rig.start("unsupported")
    program.ask("array")
    assert "push a dump instead" in rig.error(REFUSED, "push", rig.suspend(program)["id"], remote)
    rig.output("push", rig.dump(program)["id"], remote)
    shutil.rmtree(rig.store)
    rig.output("pull", remote)
    copy = rig.copy_of(program)
    copy.ask("release")
    rig.assert_unharmed(copy)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give files away")
def test_root_replays_a_users_snapshot_after_a_push_and_a_pull(rig, remote):
    rig.environment |= imitating(rig)
    snapshot, _ = save_blocks(rig, MIB)
    for path in rig.store, *rig.store.rglob("*"):
        os.chown(path, 65534, 65534)
    assert "with push and pull" in rig.error(REFUSED, "verify", "--replay")
    rig.output("push", snapshot, remote)
    rig.output("pull", remote, "--store=own")
    rig.output("verify", snapshot, "--replay", "--store=own")


def test_a_pull_rescues_a_process_that_is_suspended_on_rot(rig, remote):
    program = rig.start("buffers")
    content = rig.saved_buffer(program)
    snapshot = rig.suspend(program)["id"]
    rig.output("push", snapshot, remote)
    Rot(rig.store_files(), content).flip()
    rig.error(DAMAGED, "resume", program.pid)
    rig.output("pull", remote)
    assert [row["id"] for row in rig.json("du")["snapshots"]] == [snapshot]
    rig.resume(program)
    rig.assert_unharmed(program)


def test_rot_is_stopped_wherever_it_starts_and_can_be_mended(rig, remote):
    snapshot, expected = save_blocks(rig, 2 * MIB)
    [content] = expected.values()
    local = Rot(rig.store_files(), content)
    local.flip()
    assert local.pack.name in rig.error(DAMAGED, "push", snapshot, remote)
    assert not remote.exists()
    local.flip()

    rig.json("push", snapshot, remote)
    there = Rot(list(remote.glob("packs/*")), content)
    there.flip()
    assert there.pack.name in rig.error(DAMAGED, "pull", remote, "--store=other")
    assert not list(rig.folder.glob("other/[ps]*/*"))
    there.pack.unlink()
    # The first push's table still names it, so a copy that arrives wrong must not take its place.
    spoil = '[ "$1" = check ] && for to; do :; done && printf rot 1<>"$(ls "$to"/packs/*)"'
    error = rig.error(DAMAGED, "push", snapshot, remote, **wrapping(rig, spoil))
    assert "not what was sent" in error
    assert not there.pack.exists()
    rig.json("push", snapshot, remote)

    local.flip()
    rig.error(DAMAGED, "verify")
    command = rig.json("list")[0]["command"]
    assert rig.json("pull", remote)["command"] == command
    assert_holds(rig, snapshot, expected)


def test_a_map_that_arrived_without_its_table_gets_it(rig, remote):
    snapshot, _ = save_blocks(rig, CHUNK)
    quick = imitating(rig)
    rig.json("push", snapshot, remote, **quick)
    [table] = remote.glob("tables/*")
    for path in table, *remote.glob("snapshots/*"):
        path.unlink()
    rig.json("push", snapshot, remote, **quick)
    assert table.exists()


@pytest.mark.parametrize("late", ["maps/", "packs/"])
def test_a_listing_that_a_push_overtook_is_not_taken_for_damage(rig, remote, late):
    snapshot, expected = save_blocks(rig, CHUNK)
    rig.json("push", snapshot, remote, **imitating(rig))
    shutil.rmtree(rig.store)
    once = f'[ -e seen ] || {{ touch seen; "$0" "$@" | grep -v {late}; exit; }}'
    rig.json("pull", remote, **imitating(rig, once))
    assert_holds(rig, snapshot, expected)


def test_a_push_that_fails_spoils_nothing_of_one_that_overtook_it(rig, remote):
    snapshot, expected = save_blocks(rig, CHUNK)
    # As an old rclone does, the slow one writes in place.
    overtake = f"""[ "$1" = lsf -o -e begun ] || {{
        touch begun && {shlex.quote(str(tree.SNAPCTL))} push latest "$REMOTE" && "$0" "$@" || exit
        for to; do :; done; truncate -s 1 "$to"/packs/*; echo cut off >&2; exit 1; }}"""
    quick = imitating(rig, overtake)
    assert "cut off" in rig.error(FAILED, "push", snapshot, remote, REMOTE=remote, **quick)
    rig.json("push", save_blocks(rig, CHUNK, CHUNK)[0], remote, **quick)
    assert not leftovers(rig)
    shutil.rmtree(rig.store)
    rig.json("pull", remote, snapshot, **quick)
    assert_holds(rig, snapshot, expected)


def test_only_our_own_leftovers_are_deleted(rig, remote):
    names = ["transfer-backup/a", "transfer-to-paris/lock", "pull-old/lock", "transfer-Ab12Cd/lock"]
    files = [rig.folder / f"gpusnap-{name}" for name in names]
    for path in files:
        path.parent.mkdir()
        path.touch()
        os.utime(path.parent, (0, 0))
    assert rig.listed("--remote", remote) == []
    assert [path.exists() for path in files] == [True, True, True, False]


@pytest.mark.simulated
def test_the_list_says_what_suits_this_host(rig, remote):
    rig.environment |= imitating(rig)
    snapshot, _ = save_blocks(rig, MIB)
    rig.json("push", snapshot, remote)
    [entry] = rig.json("list", "--remote", remote)
    assert (entry["id"], entry["restorable"]) == (snapshot, True)
    text = rig.text("list", "--remote", remote, SIMCUDA_GPUS="0:Other GPU:80")
    assert " no  " in text.splitlines()[1]
    assert f"{snapshot} cannot be restored here now: it was saved on {entry['device']}" in text

    (remote / f"maps/{snapshot}.map").write_bytes(bytes(72))
    assert "checksum" in rig.error(DAMAGED, "pull", remote, "--store=other")
    (remote / "gpusnap-remote").write_text("gpusnap remote, format 2\n")
    assert "format 2, from a newer" in rig.error(REFUSED, "push", snapshot, remote)


def test_what_is_typed_wrongly_is_named(rig, remote):
    save_blocks(rig, MIB)
    for status, words, cause in [
        (FAILED, [remote, "--rclone=no-such"], "install rclone"),
        (USAGE, [remote, "--transfers=0"], "--transfers"),
        (USAGE, [" "], "empty"),
        (USAGE, ["gs://bucket/path"], "NAME:BUCKET/PATH"),
        (USAGE, [os.devnull], "not a folder"),
        (FAILED, [f"{os.devnull}/below"], "cannot reach"),
        (FAILED, ["unheard-of:path"], "config file"),
        (REFUSED, [rig.store], "is a store"),
    ]:
        assert cause in rig.error(status, "push", "latest", *words)
    assert "comes before" in rig.error(MISSING, "push", remote, "latest")
    assert "nothing has been pushed" in rig.error(MISSING, "pull", remote)
    assert not remote.exists()
    rig.output("push", "latest", remote, "--rclone", sharing.RCLONE, GPUSNAP_RCLONE="no-such")


@pytest.mark.parametrize("listens", [False, True])
def test_a_server_that_does_not_answer_is_given_up_on_and_no_key_is_shown(rig, listens):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        endpoint = f"endpoint='http://127.0.0.1:{server.getsockname()[1]}'"
        keys = "access_key_id=hush-1,secret_access_key='hush:2,3'"
        target = f":s3,provider=Other,{endpoint},{keys}:bucket/path"
        error = json.loads(rig.error(RETRY, "pull", target, "--timeout=0", "--json"))["error"]
    assert ":s3:bucket/path" in error
    assert "hush" not in error


def test_keys_are_taken_out_of_what_rclone_says(rig):
    echo = wrapping(rig, 'echo "$* $MY_TOKEN http://me:hush@host/a?sig=hush" >&2; exit 1')
    error = rig.error(FAILED, "pull", "x,key='hush:2''hush':path", MY_TOKEN="hush-3", **echo)
    assert "x,key=" in error
    assert "hush" not in error


@pytest.mark.criu
def test_a_dump_of_two_processes_is_restored_from_a_pull(rig, remote):
    rig.environment |= imitating(rig)
    program = start_holder(rig, "start()", "child = start_child()", "count()")
    value(program, "ask(child, '[count() for _ in range(5)]')")
    dump = rig.dump(program)["id"]
    rig.json("push", dump, remote)
    shutil.rmtree(rig.store)
    assert rig.json("list", "--remote", remote)[0]["restorable"]
    assert not rig.json("list", "--remote", remote, "--driver=1.2.3")[0]["restorable"]
    rig.json("pull", remote)
    rig.json("verify")
    assert value(rig.copy_of(program), "count(), ask(child, 'count()')") == [2, 6]


@pytest.mark.criu  # for the right to mount
def test_a_small_disk_is_named_or_made_do_with(rig, remote):
    rig.environment |= imitating(rig)
    snapshot, expected = save_blocks(rig, 2 * MIB, 2 * MIB)
    rig.json("push", snapshot, remote)
    script = """mkdir small && mount -t tmpfs -o size=3m,mode=700 small small || exit
        "$0" pull "$1" --store small; [ $? = 4 ] && mount -o remount,size=10m small &&
        "$0" pull "$1" --store small && mount -o remount,size=7m small &&
        "$0" push latest second --store small"""
    through = ["unshare", "--mount", "sh", "-c", script]
    snapctl = rig.spawn_snapctl(remote, through=through)
    assert snapctl.wait() == DONE, snapctl.errors.whole()
    assert "the pull needs 9." in snapctl.errors.whole()
    shutil.rmtree(rig.store)
    rig.json("pull", "second")
    assert_holds(rig, snapshot, expected)
