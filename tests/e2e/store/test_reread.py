"""Rot in what an earlier operation has stored never costs a healthy process its life."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from e2e import tree
from e2e.holding import start_holder, value
from e2e.rot import Rot, flip_bit
from e2e.store.test_damage import victim  # noqa: F401
from e2e.store.test_trust import NOBODY
from e2e.tree import CHUNK, MIB

pytestmark = pytest.mark.driver_agnostic


def bytes_read(program):
    return int(Path(f"/proc/{program.pid}/io").read_text().split()[1])


def rot_every_pack(rig):
    """In each chunk that is not tiny, and not in the tables."""
    for pack in rig.store.glob("packs/*.pack"):
        for offset in range(100, pack.stat().st_size * 9 // 10 - 100, CHUNK // 2):
            flip_bit(pack, offset)


@pytest.fixture
def stranger(rig):
    """Another user's program."""
    with tempfile.TemporaryDirectory() as name:
        public = Path(name)
        tree.share_workload(public)
        through = [*NOBODY, "env", "-C", public, f"LD_LIBRARY_PATH={public}"]
        program = rig.start(public / "buffers", through=through, preload=[public / tree.SHIM.name])
        program.command = (str(tree.PROGRAMS / "buffers"),)
        yield program


@pytest.mark.parametrize("before", [[], ["--ram=64M"]])
def test_a_suspend_stores_a_rotten_chunk_again(rig, victim, before):  # noqa: F811
    if before:  # a resume from the RAM tier has not checked the store
        rig.suspend(victim.program, *before)
        rig.resume(victim.program)
    victim.flip()
    assert rig.suspend(victim.program)["stored_bytes"] >= CHUNK
    rig.resume(victim.program)
    rig.assert_unharmed(victim.program)


def test_only_what_a_resume_has_checked_is_not_reread_unless_asked(rig, victim):  # noqa: F811
    program = victim.program
    for words, rereads in ([], True), ([], False), (["--verify"], True):
        before = bytes_read(program)
        rig.suspend(program, *words)
        assert (bytes_read(program) - before > 4 * MIB) == rereads
        rig.resume(program)

    program.ask("poke", 0)
    rig.snapshot(program)  # which no resume has read
    rot_every_pack(rig)
    rig.cycle(program)
    rig.assert_unharmed(program)


def test_a_module_image_is_trusted_only_if_the_resume_has_replayed_it(rig):
    image = tree.IMAGES / "kernels.cubin"
    holder = start_holder(
        rig,
        "start()",
        f"libc = ctypes.CDLL(None); fd = os.open({str(image)!r}, os.O_RDONLY)",
        "libc.mmap.restype = ctypes.c_void_p",
        f"at = libc.mmap(None, {image.stat().st_size}, mmap.PROT_READ, mmap.MAP_PRIVATE, fd, None)",
        "call('cuModuleLoadData', ctypes.byref(ctypes.c_void_p()), ctypes.c_void_p(at))",
    )
    rig.suspend(holder, "--engine=memory")
    rig.resume(holder)
    content = image.read_bytes()
    offset, pack = max((path.read_bytes().find(content), path) for path in rig.store_files())
    flip_bit(pack, offset + 100)
    rig.cycle(holder)
    assert value(holder, "count()") == 1


def test_a_sleeper_wakes_though_its_twins_snapshot_has_rotted(rig, victim):  # noqa: F811
    victim.flip()
    sleeper = rig.start("buffers", GPUSNAP_IDLE="50ms")
    rig.await_state(sleeper, "suspended")
    sleeper.ask("step")
    rig.assert_like_plain(sleeper)


@pytest.mark.criu
def test_a_copy_trusts_only_the_store_that_its_restore_has_read(rig):
    program = rig.start("buffers")
    rig.dump(program)
    other = shutil.copytree(rig.store, rig.folder / "other")
    for store, rereads in (other, True), (rig.store, False):
        copy = rig.copy_of(program)
        before = bytes_read(copy)
        rig.suspend(copy, "--store", store)
        assert (bytes_read(copy) - before > 4 * MIB) == rereads


@pytest.mark.criu
def test_a_dump_stores_again_its_memory_pages_and_files(rig):
    content = os.urandom(MIB)
    (rig.folder / "data").write_bytes(content)
    program = rig.start("buffers")
    words = "--include", rig.folder / "data"
    rig.dump(program, "--leave-running", *words)
    Rot(rig.store_files(), content).flip()
    rig.output("verify", rig.dump(program, "--leave-running", *words)["id"])
    rot_every_pack(rig)
    rig.output("verify", rig.dump(program, "--leave-running", *words)["id"])
    rot_every_pack(rig)
    rig.output("verify", rig.dump(program, *words)["id"])
    rig.assert_unharmed(rig.copy_of(program))


@pytest.mark.criu
@pytest.mark.simulated
def test_a_dump_of_another_users_process_does_not_build_on_rot(rig, stranger):
    rig.dump(stranger, "--leave-running")
    rot_every_pack(rig)
    rig.output("verify", rig.dump(stranger, "--leave-running")["id"])
