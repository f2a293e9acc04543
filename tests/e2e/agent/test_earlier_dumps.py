"""A user who had dumps before the host had an agent."""

import shutil
import subprocess

import pytest

from e2e.agent.host import ALICE
from e2e.rig import REFUSED

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]


def test_a_job_whose_dump_is_in_the_users_own_store_is_not_started_cold(host, alice):
    dump = alice.dump_of()
    own = alice.folder / "store"
    shutil.move(host.store_of(), own)
    subprocess.run(["chown", "-R", str(ALICE), own], check=True)
    job = ["run", "--restore", "warm", "--on-signal", "dump-exit"]
    assert dump in alice.error(REFUSED, *job, "true", GPUSNAP_STORE=own)
    assert dump in alice.run_snapctl(*job, "--store", own, "true").stderr.decode()
    assert alice.run_snapctl(*job, "true").returncode == 0
    assert alice.run_snapctl("run", "--restore", "warm", "true", GPUSNAP_STORE=own).returncode == 0
