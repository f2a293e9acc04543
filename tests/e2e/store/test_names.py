"""`snapctl tag`, and what the other commands make of its names."""

import json
import os
import shutil

import pytest

from e2e import sharing, tree
from e2e.dump.test_run_restore import JOB, preempt, restore, start
from e2e.holding import HOLDER, start_holder, value
from e2e.program import wait_until
from e2e.rig import DAMAGED, DONE, FAILED, MISSING, REFUSED, RETRY, USAGE
from e2e.store.test_prune import step_and_save
from e2e.weights import start_with

pytestmark = pytest.mark.driver_agnostic


def save(rig, program, *words):
    program.ask("add", "noise", tree.CHUNK)
    return rig.snapshot(program, *words)["id"]


def series(rig, count, *words):
    program = start_with(rig)
    return program, [save(rig, program, *words) for _ in range(count)]


def meant(rig, name, *words):
    return rig.json("show", name, *words)["id"]


def name_file(rig):
    (path,) = rig.store.glob("names/*.name")
    return path


def test_a_name_is_set_moved_listed_and_removed(rig):
    assert rig.json("tag") == []
    _, (old, new) = series(rig, 2, "--tag=v")
    assert rig.json("tag", old, "prod") == {"name": "prod", "id": old, "previous": None}
    assert (meant(rig, "prod"), meant(rig, "latest"), meant(rig, "v")) == (old, new, new)
    for _ in range(2):
        assert rig.json("tag", "v", "prod") == {"name": "prod", "id": new, "previous": old}
    assert rig.json("tag") == [
        {"name": "prod", "id": new, "named": new, "previous": old, "error": None}
    ]
    for listed in rig.json("list"), rig.json("du")["snapshots"]:
        assert [(each["names"], each["former_names"]) for each in listed] == [
            ([], ["prod"]),
            (["prod"], []),
        ]
    assert "v [was prod]" in rig.text("list")
    assert "v [prod]" in rig.text("show", new)
    rig.output("tag", "--remove", "prod")
    rig.error(MISSING, "show", "prod")
    assert rig.listed() == [old, new]


def test_any_text_is_a_name_and_wrong_usage_is_named(rig):
    program, (snapshot,) = series(rig, 1, "--tag=v")
    for given, asked in ("../../x", "../../x"), ("/" * 255, "/" * 255), (" e\u0301\n", "\u00e9"):
        rig.output("tag", snapshot, given)
        assert meant(rig, asked) == snapshot
    assert len(list(rig.store.glob("names/*.name"))) == 3
    rig.error(MISSING, "show", "/" * 256)
    for wrong, cause in (" ", "empty"), ("latest", "newest"), ("x" * 256, "255"):
        assert cause in rig.error(USAGE, "tag", snapshot, wrong)
    assert "before NAME" in rig.error(USAGE, "tag", "prod", snapshot)
    assert "NAME is missing" in rig.error(USAGE, "tag", snapshot)
    rig.error(USAGE, "tag", snapshot, "--remove=x")
    rig.error(MISSING, "tag", "absent", "prod")
    assert "--tag stays" in rig.error(MISSING, "tag", "--remove=v")
    assert "suspend" in rig.error(REFUSED, "tag", rig.suspend(program)["id"], "prod")


def test_a_tag_means_the_snapshot_that_was_given_it_last(rig):
    program = start_with(rig, GPUSNAP_TAG="it")
    old, new = save(rig, program), save(rig, program)
    assert rig.json("tag", old, "it")["previous"] == new
    rig.suspend(program)
    assert meant(rig, "it") == old
    rig.resume(program)
    later = save(rig, program)
    assert meant(rig, "it") == rig.json("tag")[0]["id"] == later
    assert rig.json("tag", old, "it")["previous"] == later
    assert rig.json("tag", "--remove=it")["id"] == later


@pytest.mark.parametrize("rule", ["GPUSNAP_KEEP", "--keep-last=1", "--max-size=1"])
def test_retention_spares_the_named_and_the_one_before(rig, rule):
    program = rig.start("buffers", GPUSNAP_KEEP=1 if rule == "GPUSNAP_KEEP" else "all")
    ids = []
    for number in range(6):
        ids.append(step_and_save(rig, program, "--tag=v"))
        if number < 4:
            rig.output("tag", ids[-1], "prod")
    _, unnamed, before, named, never_named, newest = ids
    if rule != "GPUSNAP_KEEP":
        assert rig.run_snapctl("prune", rule).returncode == (RETRY if "size" in rule else DONE)
    wait_until(lambda: not {unnamed, never_named} & set(rig.listed()), "the others have gone")
    assert rig.listed()[-3:] == [before, named, newest]
    rig.output("verify")
    assert "'prod'" in rig.error(REFUSED, "forget", newest, "prod")
    rig.output("forget", before)
    rig.output("tag", "--remove=prod")
    assert named in rig.json("prune", "--keep-last=1")["forgotten"]


def test_a_name_whose_snapshot_is_lost_means_no_other(rig):
    _, (old, _) = series(rig, 2, "--tag=it")
    rig.output("tag", old, "it")
    path = rig.store / f"snapshots/{old}.snapshot"
    path.write_text("rot")
    assert old in rig.error(DAMAGED, "show", "it")
    path.unlink()
    assert old in rig.error(MISSING, "show", "it")
    assert old in rig.error(DAMAGED, "verify")
    assert old in rig.error(DONE, "list")


def test_a_damaged_name_means_nothing_and_keeps_what_is_older(rig):
    _, ids = series(rig, 3, "--tag=it")
    rig.output("tag", ids[0], "it")
    sharing.flip_bit(name_file(rig), 0.03)
    assert "damaged" in rig.error(DAMAGED, "show", "it")
    assert not json.loads(rig.run_snapctl("verify", "--json").stdout)["ok"]
    assert name_file(rig).name in rig.error(DONE, "prune", "--keep-last=1")
    assert rig.listed() == ids
    os.utime(name_file(rig), (1, 1))
    assert rig.json("prune", "--keep-last=2")["forgotten"] == ids[:1]
    rig.output("tag", ids[1], "it")
    assert meant(rig, "it") == ids[1]
    name_file(rig).write_text("")
    rig.output("tag", "--remove=it")
    rig.output("verify")


@pytest.mark.criu
def test_a_read_only_store_gives_its_names_and_takes_none(rig):
    _, (old, new) = series(rig, 2)
    rig.output("tag", old, "prod")
    script = 'mount --bind -o ro "$GPUSNAP_STORE" "$GPUSNAP_STORE" && exec "$@"'
    through = ["unshare", "--mount", "sh", "-c", script, "-"]
    assert rig.spawn_snapctl("verify", "prod", through=through).wait() == DONE
    for words in (new, "prod"), ("--remove", "prod"):
        refused = rig.spawn_snapctl("tag", *words, through=through)
        assert refused.wait() == FAILED
        refused.await_message("Read-only")
    assert meant(rig, "prod") == old


@pytest.mark.criu
@pytest.mark.simulated
def test_a_job_is_taken_back_and_goes_on_from_there(rig):
    job = start(rig, *JOB, *HOLDER)
    value(job, "count()")
    good = rig.dump(job, "--leave-running", "--tag=other")["id"]
    value(job, "count(), count(), count()")
    preempt(job)
    rig.output("tag", good, "it")
    for expected in 2, 3:
        copy = restore(rig, *JOB, *HOLDER)
        assert value(copy, "count()") == expected
        preempt(copy)
    rig.output("tag", good, "it")
    (rig.store / f"snapshots/{good}.snapshot").unlink()
    assert good in rig.error(DAMAGED, "run", "--restore=it", *JOB, *HOLDER)


@pytest.fixture
def remote(rig):
    sharing.isolate(rig)
    rig.environment |= sharing.imitating(rig)
    return rig.folder / "remote"


@pytest.mark.rclone
def test_a_name_travels_with_what_is_pushed_or_pulled_by_it(rig, remote):
    _, (old, new) = series(rig, 2, "--tag=it")
    real, there = {"GPUSNAP_RCLONE": sharing.RCLONE}, "--store=there"
    rig.output("tag", old, "it")
    assert "is a store" in rig.error(REFUSED, "pull", rig.store, there)
    for name in old, new:
        rig.output("push", name, remote)
    assert rig.json("pull", remote, "it", there)["id"] == new
    rig.output("push", "it", remote)
    assert [each["names"] for each in rig.json("list", "--remote", remote, **real)] == [["it"], []]
    rig.output("pull", remote, old, there)
    assert meant(rig, "it", there) == new
    rig.output("pull", remote, "it", there)
    assert meant(rig, "it", there) == old

    rig.output("tag", new, "it", there)
    assert new in rig.error(DONE, "pull", remote, "it", there)
    rig.output("push", "it", remote, there)
    assert "does not mean" in rig.error(DONE, "push", "it", remote)
    assert rig.json("pull", remote, "it")["id"] == meant(rig, "it") == new


@pytest.mark.rclone
@pytest.mark.criu
@pytest.mark.parametrize("command", ["restore", "run"])
def test_from_follows_the_remotes_name_and_keeps_it(rig, remote, command):
    holder = start_holder(rig, "start()")
    good = rig.dump(holder, "--leave-running", "--tag=it")["id"]
    value(holder, "count()")
    rig.output("push", rig.dump(holder, "--tag=it")["id"], remote)
    rig.output("tag", good, "it")
    rig.output("push", "it", remote)
    shutil.rmtree(rig.store / "names")
    if command == "restore":
        rig.output("forget", good)
        copy = rig.copy_of(holder, "--from", remote, dump="it")
    else:
        copy = restore(rig, "--from", remote, *HOLDER)
    assert value(copy, "count()") == 1
    wait_until(lambda: meant(rig, "it") == good, "the store has the name")
