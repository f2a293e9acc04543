"""The stores under tests/formats, one for each version of the format, must open for ever."""

import ctypes
import hashlib
import json
import re
import shutil
import struct

import pytest

from e2e import tree
from e2e.rig import REFUSED

FORMATS = tree.SOURCE / "tests/formats"
VERSIONS = sorted(path.parent.name for path in FORMATS.glob("*/store"))
NEWER = 1000
HASH_SIZE, ROW_SIZE, FOOTER_SIZE = 16, 32, 48


def check_out(rig, version):
    """Copies a store as git would, with neither its modes nor its mtimes."""
    shutil.copytree(FORMATS / version / "store", rig.store, copy_function=shutil.copyfile)
    for path in rig.store, *rig.store.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    return json.loads((FORMATS / version / "contents.json").read_text())


@pytest.fixture(params=VERSIONS)
def kept(rig, request):
    return check_out(rig, request.param)


def assert_holds(rig, snapshot, blocks):
    for block in blocks:
        content = rig.output("cat", snapshot, block["address"])
        assert hashlib.sha256(content).hexdigest() == block["sha256"], block


def test_the_format_that_is_written_has_a_store_here(rig):
    rig.snapshot(rig.start("buffers"))
    written = {
        int(re.search(r"format (\d+)", (rig.store / "gpusnap-store").read_text())[1]),
        *(struct.unpack("<I", p.read_bytes()[8:12])[0] for p in rig.store.glob("snapshots/*")),
        *(struct.unpack("<I", p.read_bytes()[-28:-24])[0] for p in rig.store.glob("packs/*")),
    }
    assert str(max(written)) in VERSIONS, "add one with tests/formats/make_store.py"


def test_the_first_store_has_whole_chunks_of_every_codec():
    codecs = set()
    for path in FORMATS.glob("1/store/packs/*"):
        pack = path.read_bytes()
        (rows,) = struct.unpack("<I", pack[-32:-28])
        table = pack[-FOOTER_SIZE - rows * ROW_SIZE : -FOOTER_SIZE]
        codecs |= {c for size, c in struct.iter_unpack("<24xII", table) if size == tree.CHUNK}
    assert codecs == {0, 1, 2, 3}


def test_a_kept_store_is_listed_verified_and_read(rig, kept):
    listed = [(row["id"], row["tag"]) for row in rig.json("list")]
    assert listed == [(row["id"], row["tag"]) for row in kept["snapshots"]]
    rig.output("verify")
    for snapshot in kept["snapshots"]:
        assert_holds(rig, snapshot["tag"], [kept["global"], *snapshot["blocks"]])


@pytest.mark.simulated
def test_a_kept_store_is_restored_and_added_to(rig, kept):
    if tree.thread_sanitized():
        pytest.skip("ThreadSanitizer reserves the snapshot's addresses")
    newest = kept["snapshots"][-1]
    heir = rig.start_heir(newest["id"])
    assert heir.ask("init") == {"status": 0}
    # Into an empty store first, where every byte has to come from the device.
    rig.snapshot(heir, "--store", "empty")
    assert rig.snapshot(heir, "--compress", "none")["stored_bytes"] < tree.CHUNK
    heir.finish()
    assert_holds(rig, "latest", newest["blocks"])
    shutil.rmtree(rig.store)
    (rig.folder / "empty").rename(rig.store)
    assert_holds(rig, "latest", newest["blocks"])


def hash_of(content):
    class Hash(ctypes.Structure):
        _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))

    function = ctypes.CDLL("libxxhash.so.0").XXH3_128bits
    function.restype = Hash
    return bytes(function(bytes(content), ctypes.c_size_t(len(content))))


def renumber_store(store):
    (store / "gpusnap-store").write_text(f"gpusnap store, format {NEWER}\n")


def renumber_snapshots(store):
    for path in store.glob("snapshots/*"):
        body = bytearray(path.read_bytes()[:-HASH_SIZE])
        struct.pack_into("<I", body, 8, NEWER)
        path.write_bytes(body + hash_of(body))


def renumber_packs(store):
    for path in store.glob("packs/*"):
        pack = bytearray(path.read_bytes())
        (rows,) = struct.unpack("<I", pack[-32:-28])
        struct.pack_into("<I", pack, -28, NEWER)
        old = bytes(pack[-HASH_SIZE:])
        new = hash_of(pack[-FOOTER_SIZE - rows * ROW_SIZE : -HASH_SIZE])
        path.write_bytes(pack[:-HASH_SIZE] + new)
        for snapshot in store.glob("snapshots/*"):
            body = snapshot.read_bytes()[:-HASH_SIZE].replace(old, new)
            snapshot.write_bytes(body + hash_of(body))


@pytest.mark.parametrize(
    ("renumber", "name"),
    [
        (renumber_store, f"format {NEWER}"),
        (renumber_snapshots, f"format {NEWER}"),
        (renumber_packs, ".pack"),
    ],
)
def test_a_newer_version_is_refused_by_name_and_left_alone(rig, renumber, name):
    snapshot = check_out(rig, "1")["snapshots"][0]
    renumber(rig.store)
    before = {path: path.read_bytes() for path in rig.store_files()}
    complaint = rig.error(REFUSED, "cat", snapshot["id"], snapshot["blocks"][0]["address"])
    assert name in complaint and "newer gpusnap" in complaint
    for command in ["verify"] if renumber is renumber_packs else ["verify", "prune"]:
        complaint = rig.error(REFUSED, command)
        assert "newer gpusnap" in complaint and "forget" not in complaint
    assert {path: path.read_bytes() for path in rig.store_files()} == before
