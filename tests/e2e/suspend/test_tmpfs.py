"""A store in tmpfs: its packs lie on huge pages, and on few CPUs the GPU reads them there."""

import os
import re
import tempfile
from pathlib import Path

import pytest

from e2e.rig import DAMAGED
from e2e.tree import MIB
from e2e.weights import assert_intact, flip_middle_of_largest_pack, start_with

KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
HAS_HUGE_PAGES = KERNEL >= (6, 1) and Path("/sys/kernel/mm/transparent_hugepage").exists()
SIZE = 24 * MIB
THIRD_REGISTRATION = "cuMemHostRegister:3"  # the suspend and the resume each make a workspace


@pytest.fixture(autouse=True)
def in_tmpfs_on_one_cpu(rig):
    allowed = os.sched_getaffinity(0)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        rig.store = Path(folder, "store")
        rig.environment["GPUSNAP_STORE"] = str(rig.store)
        os.sched_setaffinity(0, [sorted(allowed)[os.getpid() % len(allowed)]])
        yield
        os.sched_setaffinity(0, allowed)


def test_coded_and_raw_chunks_come_back_and_damage_is_found(rig):
    program = start_with(rig, "bf16", "noise", size=SIZE)
    report = rig.suspend(program)
    on_disk = sum(path.stat().st_blocks * 512 for path in rig.store_files())
    assert on_disk < report["stored_bytes"] + 4 * MIB
    flip_middle_of_largest_pack(rig)
    assert ".pack" in rig.error(DAMAGED, "resume", program.pid)
    flip_middle_of_largest_pack(rig)
    rig.resume(program)
    assert_intact(rig, program)


@pytest.mark.simulated
@pytest.mark.skipif(not HAS_HUGE_PAGES, reason="the kernel cannot put a file on huge pages")
def test_a_pack_that_the_driver_will_not_register_is_copied(rig):
    program = start_with(rig, "noise", "noise", size=SIZE, SIMCUDA_FAIL=THIRD_REGISTRATION)
    rig.cycle(program)
    program.await_message("simcuda: failing")
    assert_intact(rig, program)


@pytest.mark.criu
def test_a_restore_refuses_a_pack_that_is_cut_short_and_loads_a_whole_one(rig):
    program = start_with(rig, "noise", "noise", size=SIZE)
    rig.dump(program)
    pack = max(rig.store_files(), key=lambda path: path.stat().st_size)
    whole = pack.read_bytes()
    os.truncate(pack, len(whole) // 2)
    assert pack.name in rig.error(DAMAGED, "restore", "latest")
    pack.write_bytes(whole)
    assert_intact(rig, rig.copy_of(program))
