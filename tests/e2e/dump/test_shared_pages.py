"""Anonymous shared memory and memfds, which snapctl fills in CRIU's place."""

import pytest

from e2e.holding import start_holder, value
from e2e.rig import REFUSED
from e2e.tree import MIB

pytestmark = pytest.mark.criu

SETUP = """
import fcntl, hashlib, random
noise = random.Random(0).randbytes
def memfd(size, seals=0, offset=0):
    fd = os.memfd_create("m", os.MFD_ALLOW_SEALING)
    os.write(fd, noise(size))
    area = mmap.mmap(fd, size - offset, offset=offset)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    return fd, area
F_SEAL_FUTURE_WRITE = 16
sparse = mmap.mmap(-1, 64 << 20)
sparse[5 << 20 : (5 << 20) + 70000] = noise(70000)
files = [memfd(70001), memfd(3 << 20, offset=1 << 20), memfd(9000, F_SEAL_FUTURE_WRITE),
         memfd(9001, fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK)]
def digest():
    contents = [sparse[:], *(os.pread(fd, 4 << 20, 0) + area[:] for fd, area in files)]
    return [hashlib.sha256(each).hexdigest() for each in contents]
asked, told = os.pipe(), os.pipe()
if not os.fork():
    own = mmap.mmap(-1, 4096)
    own[0] = 7
    while os.read(asked[0], 1):
        sparse[0] += own[0]
        os.write(told[1], b"x")
    os._exit(0)
def have_child_add():
    os.write(asked[1], b"x"), os.read(told[0], 1)
    return sparse[0]
"""


def test_they_come_back_whole_and_shared_in_a_copy_and_in_its_copy(rig):
    program = start_holder(rig, SETUP, "start()")
    for turn in 1, 2:
        expected = value(program, "digest()")
        rig.dump(program)
        program.wait()
        program = rig.copy_of(program)
        assert value(program, "digest()") == expected
        assert value(program, "have_child_add()") == 7 * turn


ZEROED_IN_CHILD = """
fd = os.memfd_create("m")
os.write(fd, b"x" * (4 << 20))
private, shared = mmap.mmap(fd, 4 << 20, mmap.MAP_PRIVATE), mmap.mmap(fd, 4 << 20)
os.closerange(fd, fd + 3)
asked, told = os.pipe(), os.pipe()
if not os.fork():
    private[:4096] = bytes(4096)
    while os.read(asked[0], 1):
        os.write(told[1], private[:1])
    os._exit(0)
def ask_child():
    os.write(asked[1], b"x")
    return os.read(told[0], 1)[0]
"""


def test_a_private_page_of_zeros_stays_so_over_a_memfd_that_is_also_shared(rig):
    program = start_holder(rig, ZEROED_IN_CHILD, "start()")
    assert value(program, "ask_child()") == 0
    rig.dump(program)
    assert value(rig.copy_of(program), "[ask_child(), shared[0]]") == [0, ord("x")]


def test_a_memfd_that_is_sealed_against_writes_must_be_mapped_privately(rig):
    seal = "fd = os.memfd_create('m', os.MFD_ALLOW_SEALING); os.write(fd, b'ab'); import fcntl; "
    program = start_holder(rig, seal + "fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)")
    value(program, "start(); area = mmap.mmap(fd, 2, mmap.MAP_SHARED, mmap.PROT_READ)")
    assert "MAP_PRIVATE" in rig.error(REFUSED, "dump", program.pid)
    value(program, "area.close(); area = mmap.mmap(fd, 2, mmap.MAP_PRIVATE, mmap.PROT_READ)")
    rig.dump(program)
    assert value(rig.copy_of(program), "area[:] == b'ab'")


def test_pinned_memory_is_stored_once(rig):
    fill = """
import random
def pin(size):
    block = ctypes.c_void_p()
    call("cuMemHostAlloc", ctypes.byref(block), ctypes.c_size_t(size), 0)
    ctypes.memmove(block, random.randbytes(size), size)
    return (ctypes.c_char * size).from_address(block.value)
"""
    program = start_holder(rig, "start()", fill, "pin(100)")
    before = rig.dump(program, "--leave-running", "--store", "first")["stored_bytes"]
    expected = value(program, f"hash(bytes(block := pin({32 * MIB})))")
    assert rig.dump(program)["stored_bytes"] - before < 48 * MIB
    assert value(rig.copy_of(program), "hash(bytes(block))") == expected
