"""deploy/slurm, under a Slurm of one node that tracks its jobs by their cgroups."""

import os
import shutil
from pathlib import Path

import pytest
from e2e import tree

from .daemons import Daemons, await_value, run, succeeds, write

pytestmark = pytest.mark.timeout(600)

HOME = Path("/var/lib/home")
PREEMPTIONS = 5
SETTINGS = f"""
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
Include {tree.SOURCE}/deploy/slurm/preemption.conf
"""
ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin", "HOME": str(HOME)}
TRAINING = "/usr/bin/python3", "-BS", "training.py"


def as_user(*words):
    user = "--reuid=student", "--regid=student", "--init-groups"
    return run("setpriv", *user, *words, env=ENVIRONMENT, cwd=HOME).strip()


@pytest.fixture(scope="module")
def slurm(installed):
    shutil.copytree(installed, "/usr/local", dirs_exist_ok=True)
    run("useradd", "--create-home", "--home-dir", HOME, "student")
    for path in (
        "deploy/slurm/requeue.sbatch",
        "tests/cluster/training.py",
        "tests/programs/holder.py",
    ):
        shutil.copy(tree.SOURCE / path, HOME)
    shutil.copy((tree.SIMULATOR / "libcuda.so.1").resolve(), "/usr/local/lib")
    run("ldconfig")
    write("/etc/slurm/slurm.conf", SETTINGS)
    write("/etc/slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n")
    os.symlink("slurmstepd-wlm", "/usr/sbin/slurmstepd")
    for folder in "/etc/munge", "/run/munge", "/var/lib/munge":
        os.makedirs(folder, exist_ok=True)
    run("mungekey", "--force")
    daemons = Daemons()
    try:
        daemons.start("munged", "--foreground")
        daemons.await_value(lambda: succeeds("munge", "--no-input"), "munged answers")
        daemons.start("slurmctld-wlm", "-D")
        daemons.start("slurmd-wlm", "-D")
        daemons.await_value(lambda: "idle" in run("sinfo"), "the node is idle")
        yield daemons
    finally:
        daemons.close()


def submit(*command):
    return as_user(
        "sbatch", "--parsable", "--output=%j.out", "--error=%j.err", "requeue.sbatch", *command
    )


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


def preempt():
    run("sbatch", "--wait", "--partition=urgent", "--output=/dev/null", "--wrap=true", cwd="/")


def test_a_users_job_that_is_preempted_gives_the_output_of_a_plain_run(slurm):
    write(HOME / "limit", "0")
    job = submit(*TRAINING)
    for turn in range(PREEMPTIONS):
        write(HOME / "limit", str(100 * turn + 100))
        await_steps(job, 100 * turn + 10)
        preempt()
    write(HOME / "limit", "1000")
    await_value(lambda: state_of(job) in ("COMPLETED", "FAILED"), "the job has ended")
    assert output_of(job).strip() == as_user(*TRAINING)
    assert output_of(job, "err").count("Restored snapshot") == PREEMPTIONS
    assert state_of(job) == "COMPLETED"
