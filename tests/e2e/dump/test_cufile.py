"""Restoring a dump through cuFile. A copy in the background has no input, so it ends at once."""

import json
import random

import pytest

from e2e import tree
from e2e.holding import start_holder, value
from e2e.rig import DAMAGED, FAILED
from e2e.rot import Rot
from e2e.tree import CHUNK, MIB

pytestmark = pytest.mark.criu

# NVIDIA's cuFile needs /proc/modules, and takes files only from a drive that udev has described.
UNFIT_HOST = ["cannot load cuFile", "/proc/modules", "cuFileHandleRegister"]


@pytest.fixture(autouse=True)
def simulated_cufile(rig):
    if tree.DRIVER == "simulated":
        rig.environment["LD_LIBRARY_PATH"] += f":{tree.SIMULATOR / 'cufile'}"


def dump_mixture(rig, codec):
    """3 MiB each of noise and of something like bf16, then zeros."""
    source = random.Random(1)
    noise, weights = source.randbytes(3 * MIB), bytearray(source.randbytes(3 * MIB))
    weights[1::2] = weights[1::2].translate(bytes(0x3C + i % 2 for i in range(256)))
    weights[:CHUNK] = b"text" * (CHUNK // 4)
    (rig.folder / "content").write_bytes(noise + weights + bytes(2 * MIB))
    size = f"ctypes.c_size_t({8 * MIB})"
    program = start_holder(
        rig,
        f"start({8 * MIB})",
        "import pathlib; content = pathlib.Path('content').read_bytes",
        f"call('cuMemcpyHtoD_v2', address, content(), {size})",
        f"def is_intact(): held = ctypes.create_string_buffer({8 * MIB}); "
        f"call('cuMemcpyDtoH_v2', held, address, {size}); return held.raw == content()",
        GPUSNAP_COMPRESS=codec,
    )
    saved_bytes = 6 * MIB - rig.snapshot(program)["stored_bytes"]
    assert (saved_bytes > CHUNK / 2) == (codec != "none")
    rot = Rot(rig.store_files(), noise)
    rig.dump(program)
    return program, rot


def test_raw_and_coded_chunks_come_through_cufile(rig):
    program, _ = dump_mixture(rig, "floats")
    restore = rig.run_snapctl("restore", "latest", "--io", "cufile", "--json")
    complaint = restore.stderr.decode()
    if tree.DRIVER == "real" and any(words in complaint for words in UNFIT_HOST):
        pytest.skip(complaint)
    assert not complaint
    report = json.loads(restore.stdout)
    assert (report["io"], report["cufile_bytes"]) == ("cufile", 6 * MIB)
    assert value(rig.copy_of(program, GPUSNAP_IO="cufile"), "is_intact()")
    assert not (rig.folder / "cufile.log").exists()


@pytest.mark.simulated
def test_what_cufile_cannot_read_goes_the_ordinary_way(rig):
    """In exclusive mode, the copy starts only if cuFile's context has ended too."""
    rig.environment |= {"SIMCUDA_DEVICE_FILE": str(rig.folder / "device"), "SIMCUDA_EXCLUSIVE": "1"}
    program, _ = dump_mixture(rig, "lz4")
    times = [path.stat().st_mtime_ns for path in rig.store_files()]
    for fault, words in ("read", "cuFileRead failed"), ("bytes", "wrong bytes"):
        copy = rig.copy_of(program, "--io=cufile", SIMCUFILE_FAIL=fault)
        assert words in copy.errors.so_far()
        assert value(copy, "is_intact()")
        copy.finish()
    assert [path.stat().st_mtime_ns for path in rig.store_files()] == times, "a pack was blamed"
    report = rig.json("restore", "latest", "--io=cufile", SIMCUFILE_FAIL="file")
    assert (report["io"], report["cufile_bytes"]) == ("cached", 0)


@pytest.mark.simulated
def test_only_a_forced_cufile_has_to_open_and_rot_is_still_found(rig):
    _, rot = dump_mixture(rig, "none")
    forced = ["restore", "latest", "--io=cufile"]
    assert "cuFileDriverOpen failed" in rig.error(FAILED, *forced, SIMCUFILE_FAIL="open")
    assert rig.json("restore", "latest", "--io=direct", SIMCUFILE_FAIL="open")["io"] == "direct"
    assert "only its compatibility mode" in rig.text("doctor")
    rot.flip()
    assert rot.pack.name in rig.error(DAMAGED, *forced)
