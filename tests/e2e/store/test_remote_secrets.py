"""A program's arguments and environment stay out of what a remote shows."""

import os
import shutil

import pytest

from e2e import sharing
from e2e.holding import HOLDER, start_holder, value
from e2e.sharing import all_of, imitating

pytestmark = [pytest.mark.rclone, pytest.mark.driver_agnostic]


@pytest.fixture(autouse=True)
def remote(rig):
    sharing.isolate(rig)
    rig.environment |= imitating(rig)
    return rig.folder / "remote"


def test_a_gpu_snapshot_takes_no_argument_title_or_variable_along(rig, remote):
    ranks = {"WORLD_SIZE": 7654321, "LOCAL_WORLD_SIZE": 1}
    holder = start_holder(rig, "start()", "'hush-argument'", MY_KEY="hush-variable", **ranks)
    titled = rig.start("buffers", through=["bash", "-c", 'exec -a "hush-title" "$0"'])
    for program in holder, titled:
        rig.output("push", rig.snapshot(program)["id"], remote)
    for secret in "hush", "7654321":
        assert secret in rig.text("list", "--json")
        assert secret.encode() not in all_of(remote)

    named, unnamed = rig.json("list", "--remote", remote)
    assert named["command"].startswith(f"{os.path.basename(HOLDER[0])} [hidden ")
    assert named["reasons"] == ["a job that spans hosts"]
    assert unnamed["command"].startswith("[hidden ")


@pytest.mark.criu
def test_a_dump_has_them_only_in_its_packs(rig, remote):
    program = start_holder(rig, "start()", "'hush-argument'", MY_KEY="hush-variable")
    rig.output("push", rig.dump(program)["id"], remote)
    shutil.rmtree(rig.store)
    rig.output("pull", remote)
    assert value(rig.copy_of(program), "sys.argv[-1]") == "'hush-argument'"
    shutil.rmtree(remote / "packs")
    assert b"hush" not in all_of(remote)


@pytest.mark.criu  # for the right to make namespaces
def test_programs_with_one_pid_stay_apart_after_a_pull(rig, remote):
    saved = []
    for model in "'one'", "'another'":
        contained = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        holder = start_holder(rig, "start()", model, through=contained)
        saved += [rig.snapshot(holder) for _ in range(2)]
    assert {snapshot["pid"] for snapshot in rig.json("list")} == {1}
    ids = [snapshot["id"] for snapshot in saved]
    for snapshot in ids:
        rig.output("push", snapshot, remote)
        rig.output("pull", remote, snapshot, "--store=other")

    passed_on = rig.json("push", "latest", "second", "--store=other")
    assert passed_on["command"] == rig.json("list", "--remote", remote)[-1]["command"]
    assert sorted(rig.json("prune", "--keep-last=1", "--store=other")["forgotten"]) == sorted(
        ids[::2]
    )


@pytest.mark.criu
def test_clones_are_told_apart_after_a_pull(rig, remote):
    job = rig.start("buffers", GPUSNAP_TAG="job")
    dumps = [rig.dump(job)["id"]]
    dumps += [rig.dump(rig.copy_of(job, dump=dumps[0]))["id"] for _ in range(2)]
    for dump in dumps:
        rig.output("push", dump, remote)
        rig.output("pull", remote, dump, "--store=other")
    assert rig.json("prune", "--keep-last=1", "--store=other")["forgotten"] == dumps[:1]
