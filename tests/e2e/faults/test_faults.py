"""Trouble with the disk or with snapctl loses neither program nor snapshot."""

import random
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from e2e.rig import FAILED, REFUSED, RETRY
from e2e.tree import SNAPCTL

OPERATIONS = ["snapshot", "suspend"]
NAMESPACE = ["unshare", "--map-root-user", "--mount"]

# Remounts its tmpfs with each line that it reads.
MOUNTER = """mount -t tmpfs -o size=9m,mode=700 none "$0" && echo {} &&
while read -r options; do mount -o "remount,$options" "$0" && echo {} || exit; done"""


@pytest.fixture
def small_disk(rig):
    """Moves the store to a private tmpfs that has room for one snapshot of the workload."""
    disk = rig.folder / "disk"
    disk.mkdir()
    trial = subprocess.run([*NAMESPACE, "mount", "-t", "tmpfs", "none", disk], capture_output=True)
    if trial.returncode != 0:
        pytest.skip(f"cannot mount in a private namespace: {trial.stderr.decode().strip()}")
    mounter = rig.start(shutil.which("sh"), "-c", MOUNTER, disk, through=NAMESPACE, LD_PRELOAD="")
    rig.store = Path(f"/proc/{mounter.pid}/root{disk}/store")
    rig.environment["GPUSNAP_STORE"] = str(rig.store)
    return mounter


def test_a_full_disk_says_so_and_traps_nothing(rig, small_disk):
    program = rig.start("buffers")
    earlier = rig.snapshot(program)["id"]
    size = rig.store_size()
    program.ask("step")
    for operation in OPERATIONS:
        assert re.search(r"\d MiB.*disk", rig.error(RETRY, operation, program.pid))
        assert rig.state(program) == "running"
    assert rig.listed() == [earlier]
    assert rig.store_size() == size
    rig.output("verify")
    rig.suspend(program, "--store", "elsewhere")
    rig.resume(program)
    small_disk.ask("size=32m")
    rig.cycle(program)
    rig.assert_unharmed(program)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_what_a_killed_sleeper_has_left_makes_room_at_once(rig, small_disk, operation):
    sleeper, program = rig.start("buffers"), rig.start("buffers")
    rig.suspend(sleeper, "--wake-on-use")
    sleeper.kill()
    program.ask("step")
    assert [rig.json(operation, program.pid)["id"]] == rig.listed()


@pytest.mark.driver_agnostic
def test_a_read_only_store_takes_nothing_and_still_restores(rig, small_disk):
    program = rig.start("buffers")
    earlier = rig.snapshot(program)["id"]
    small_disk.ask("ro")
    program.ask_aside("poke 0")
    for operation in OPERATIONS:
        assert "Read-only" in rig.error(FAILED, operation, program.pid)
    rig.output("verify")
    rig.json("restore", earlier, "--into", program.pid, "--force")
    rig.assert_unharmed(program)


@pytest.mark.driver_agnostic
def test_a_store_that_cannot_be_made_is_named(rig):
    (rig.folder / "file").touch()
    program = rig.start("buffers", GPUSNAP_STORE="file/store")
    for operation in OPERATIONS:
        assert "file" in rig.error(FAILED, operation, program.pid)
    program.signal()
    program.await_message("gpusnap: .*Not a directory")
    rig.await_state(program, "running")
    rig.assert_unharmed(program)


@pytest.mark.driver_agnostic
def test_a_store_that_others_can_write_is_refused(rig):
    rig.store.mkdir()
    rig.store.chmod(0o1777)
    program = rig.start("buffers")
    assert "name a new folder inside it" in rig.error(REFUSED, "suspend", program.pid)
    rig.snapshot(program, "--store", rig.store / "inside")
    rig.store.chmod(0o777)
    complaint = rig.error(REFUSED, "suspend", program.pid)
    assert str(rig.store) in complaint and "chmod go-w, or name a new folder" in complaint
    rig.snapshot(program, "--store=new")
    rig.store.chmod(0o755)
    rig.cycle(program)
    rig.assert_unharmed(program)


@pytest.mark.parametrize(
    "operation", ["snapshot", "suspend", pytest.param("resume", marks=pytest.mark.driver_agnostic)]
)
def test_killing_snapctl_at_any_moment_loses_nothing(rig, operation):
    moments = random.Random(operation)
    program = rig.start("buffers")
    earlier = rig.snapshot(program)["id"]
    duration_s = None
    for _ in range(7):
        program.ask("step")
        if operation == "resume":
            rig.suspend(program)
        started = time.monotonic()
        client = rig.spawn(SNAPCTL, operation, program.pid, preload=())
        if duration_s is None:
            client.finish()
            duration_s = time.monotonic() - started
        else:
            time.sleep(moments.uniform(0, duration_s))
            client.kill()
        rig.resume(program)
    assert earlier in rig.listed()
    rig.output("verify")
    rig.assert_unharmed(program)
