"""deploy/slurm, under a Slurm of one node that tracks its jobs by their cgroups."""

import functools
import os
import shutil
from pathlib import Path

import pytest
from e2e import sharing, tree

from .daemons import Daemons, await_value, run, succeeds, write

pytestmark = pytest.mark.timeout(600)

HOME = Path("/var/lib/home")
STORES, REMOTE = Path("/var/lib/slurm-stores"), Path("/var/lib/slurm-remote")
PREEMPTIONS = 5
SETTINGS = """
ClusterName=test
SlurmctldHost=node
SlurmUser=root
StateSaveLocation=/var/lib/slurmctld
SlurmdSpoolDir=/var/lib/slurmd
MailProg=/bin/true
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
AuthInfo=cred_expire=5
MpiDefault=none
NodeName=node CPUs=1
Include /etc/slurm/preemption.conf
"""
ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin", "HOME": str(HOME)}
TRAINING = "/usr/bin/python3", "-BS", "training.py"


def as_user(*words):
    user = "--reuid=student", "--regid=student", "--init-groups"
    return run("setpriv", *user, *words, env=ENVIRONMENT, cwd=HOME).strip()


def start_agent(daemons):
    remote = f"--remote=:local:{REMOTE}", "--rclone=slow-rclone"
    daemons.start("snapctl", "agent", f"--store={STORES}", *remote)
    daemons.await_value(Path("/run/gpusnap-agent/socket").exists, "the agent listens")


@pytest.fixture(scope="module")
def slurm(installed):
    shutil.copytree(installed, "/usr/local", dirs_exist_ok=True)
    run("useradd", "--create-home", "--home-dir", HOME, "student")
    for path in "deploy/slurm/*.sbatch", "tests/cluster/training.py", "tests/programs/holder.py":
        run("cp", *tree.SOURCE.glob(path), HOME)
    write("/usr/local/bin/slow-rclone", f'#!/bin/sh\nsleep 0.5\nexec {sharing.RCLONE} "$@"\n')
    os.chmod("/usr/local/bin/slow-rclone", 0o755)
    shutil.copy((tree.SIMULATOR / "libcuda.so.1").resolve(), "/usr/local/lib")
    run("ldconfig")
    write("/etc/slurm/slurm.conf", SETTINGS)
    shutil.copy(tree.SOURCE / "deploy/slurm/preemption.conf", "/etc/slurm")
    write("/etc/slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n")
    os.symlink("slurmstepd-wlm", "/usr/sbin/slurmstepd")
    for folder in "/etc/munge", "/run/munge", "/var/lib/munge", "/var/lib/slurmd":
        os.makedirs(folder, exist_ok=True)
    run("mungekey", "--force")
    daemons = Daemons()
    try:
        start_agent(daemons)
        daemons.start("munged", "--foreground")
        daemons.await_value(lambda: succeeds("munge", "--no-input"), "munged answers")
        daemons.start("slurmctld-wlm", "-D")
        daemons.start("slurmd-wlm", "-D")
        daemons.await_value(lambda: "idle" in run("sinfo"), "the node is idle")
        yield daemons
    finally:
        daemons.close()


def submit(script, *command):
    streams = "--output=%j.out", "--error=%j.err"
    return as_user("sbatch", "--parsable", *streams, f"{script}.sbatch", *command)


def output_of(job, kind="out"):
    path = HOME / f"{job}.{kind}"
    return path.read_text() if path.exists() else ""


def state_of(job):
    return run("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", job).strip()


def await_steps(job, count):
    def has_come():
        assert state_of(job) != "FAILED", output_of(job, "err")
        return output_of(job).count("\n") >= count

    await_value(has_come, f"job {job} has taken {count} steps")


def preempt(command="true"):
    words = "--wait", "--partition=urgent", "--output=/dev/null", f"--wrap={command}"
    run("sbatch", *words, cwd="/")


def assert_ends_as_a_plain_run(job):
    write(HOME / "limit", "1000")
    await_value(lambda: state_of(job) in ("COMPLETED", "FAILED"), "the job has ended")
    assert output_of(job).strip() == plain_output(), output_of(job, "err")
    assert state_of(job) == "COMPLETED"
    assert not succeeds("pgrep", "--uid=student")


@functools.cache
def plain_output():
    return as_user(*TRAINING)


def pushed():
    return set(REMOTE.glob("*/snapshots/*"))


def test_a_users_job_that_is_preempted_gives_the_output_of_a_plain_run(slurm):
    write(HOME / "limit", "0")
    job = submit("requeue", *TRAINING)
    for turn in range(PREEMPTIONS):
        write(HOME / "limit", str(100 * turn + 100))
        await_steps(job, 100 * turn + 10)
        [pid] = run("pgrep", "--full", f"^{TRAINING[0]} -BS").split()
        assert f"/job_{job}/" in Path(f"/proc/{pid}/cgroup").read_text()
        before = pushed()
        preempt()
        assert pushed() - before, output_of(job, "err")
        if turn == 1:  # it goes on as on another node
            [store] = STORES.glob("user-*/store")
            shutil.rmtree(store)
        if turn == 2:
            slurm.stop("snapctl")
            start_agent(slurm)
    assert_ends_as_a_plain_run(job)
    assert output_of(job, "err").count("Restored snapshot") == PREEMPTIONS
    assert "will not" not in output_of(job, "err")
    assert as_user("snapctl", "list", "--json") == "[]"
    assert not pushed()


def test_a_job_does_not_go_on_from_an_earlier_one_that_had_its_id(slurm):
    write(HOME / "limit", "10")
    earlier = submit("requeue", *TRAINING)
    await_steps(earlier, 10)
    run("scancel", earlier)
    await_value(lambda: state_of(earlier) == "CANCELLED", "the job has ended")
    assert pushed()
    shutil.rmtree(*STORES.glob("user-*/store"))
    write(HOME / "limit", "1000")
    same = "SLURM_CLUSTER_NAME=test", f"SLURM_JOB_ID={earlier}"
    assert as_user("env", *same, "bash", "requeue.sbatch", *TRAINING) == plain_output()
    assert not pushed()


def test_a_users_job_that_is_suspended_gives_the_output_of_a_plain_run(slurm):
    write(HOME / "limit", "100")
    job = submit("suspend", *TRAINING)
    await_steps(job, 10)
    preempt("until ls /dev/shm/gpusnap-*/snapshots/*; do sleep 0.1; done")
    assert_ends_as_a_plain_run(job)
