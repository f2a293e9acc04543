"""Compressed snapshots, from the GPU to the store and back."""

import pytest

from e2e.rig import DAMAGED, USAGE
from e2e.tree import MIB
from e2e.weights import (
    assert_holds,
    assert_intact,
    contents,
    flip_middle_of_largest_pack,
    start_with,
)

# What 2 MiB each of bf16, text and noise come to.
STORED_MIB = {"none": 6, "floats": 5.25, "auto": 5.25, "lz4": 4.5, "zstd": 4}


@pytest.mark.parametrize("codec", STORED_MIB)
def test_each_codec_shrinks_what_it_can_and_loses_nothing(rig, codec):
    program = start_with(rig, "bf16", "text", "noise", GPUSNAP_IO="direct")
    report = rig.suspend(program, "--compress", codec)
    assert report["stored_bytes"] / MIB == pytest.approx(STORED_MIB[codec], abs=0.2)
    rig.output("verify")
    rig.resume(program)
    assert_holds(rig, report["id"], contents(rig, program))
    assert_intact(rig, program)


def test_chunks_are_shared_whatever_their_codec(rig):
    program = start_with(rig, "bf16", GPUSNAP_COMPRESS=" None ")
    assert rig.snapshot(program)["stored_bytes"] > 2 * MIB
    program.ask("add", "bf16", 2 * MIB)
    assert rig.snapshot(program, "--compress", "floats")["stored_bytes"] < 1.5 * MIB
    program.ask("add", "text", 2 * MIB)
    assert rig.suspend(program, "--compress=zstd")["stored_bytes"] < MIB
    rig.resume(program)
    assert_intact(rig, program)


@pytest.mark.parametrize("codec", ["floats", "zstd"])
def test_damage_to_a_coded_chunk_is_found(rig, codec):
    program = start_with(rig, "bf16")
    rig.suspend(program, "--compress", codec)
    flip_middle_of_largest_pack(rig)
    assert ".pack" in rig.error(DAMAGED, "resume", program.pid)
    rig.error(DAMAGED, "verify")
    flip_middle_of_largest_pack(rig)
    rig.resume(program)
    assert_intact(rig, program)


@pytest.mark.criu
def test_a_dump_compresses_the_cpu_side_too(rig):
    program = start_with(rig, "bf16", "text")
    raw = rig.dump(program, "--leave-running", "--compress", "none", "--store", "raw")
    assert rig.dump(program, "--compress", "zstd")["stored_bytes"] < raw["stored_bytes"] / 2
    assert_intact(rig, rig.copy_of(program))


def test_bad_values_are_named(rig):
    assert "zstd" in rig.error(USAGE, "snapshot", 1, "--compress", "gzip")
    assert "lots" in rig.error(USAGE, "suspend", 1, "--ram", "lots")
