"""The copy of device memory that a suspended process may keep in RAM."""

import re
from pathlib import Path

import pytest

from e2e.rig import DAMAGED
from e2e.tree import CHUNK, MIB
from e2e.weights import assert_intact, contents, flip_middle_of_largest_pack, start_with


def tier_bytes(rig, program):
    return rig.json("status", program.pid)["ram_bytes"]


def test_a_resume_takes_device_memory_from_the_tier_and_not_the_store(rig):
    program = start_with(rig, "bf16", "noise", "bf16", "bf16", GPUSNAP_RAM="1G")
    rig.suspend(program)
    assert tier_bytes(rig, program) == 6 * MIB
    rig.output("verify")
    flip_middle_of_largest_pack(rig)
    rig.resume(program)
    rig.error(DAMAGED, "verify")
    assert_intact(rig, program)


def test_what_does_not_fit_comes_from_the_store(rig):
    program = start_with(rig, "noise", "bf16", "text")
    for limit, held in ("5M", 4 * MIB), ("2MiB", 2 * MIB), ("1M", 0), ("8M", 6 * MIB), ("off", 0):
        rig.suspend(program, "--ram", limit)
        assert tier_bytes(rig, program) == held
        rig.resume(program)
        program.ask("digest")
    assert_intact(rig, program)


def test_the_tier_follows_changes_and_does_not_grow(rig):
    program = start_with(rig, "noise", "noise", GPUSNAP_RAM="1G")
    for _ in range(3):
        program.ask("change")
        rig.cycle(program)
        assert tier_bytes(rig, program) == 4 * MIB
    assert_intact(rig, program)
    assert "damaged" not in program.errors.whole()


def test_damage_to_the_tier_is_mended_from_the_store(rig):
    program = start_with(rig, "noise", GPUSNAP_RAM="1G")
    (content,) = contents(rig, program).values()
    rig.suspend(program)
    smaps = Path(f"/proc/{program.pid}/smaps").read_text()
    starts = re.findall(r"^(\w+)-\w+ rw-p.*\n(?:[A-Z].*\n)*?VmFlags:.* dc .*", smaps, re.MULTILINE)
    with open(f"/proc/{program.pid}/mem", "r+b", buffering=0) as memory:
        for start in starts:
            memory.seek(int(start, 16))
            if memory.read(CHUNK) == content[:CHUNK]:
                memory.write(b"rot")
    rig.resume(program)
    program.await_message("RAM tier was damaged")
    assert tier_bytes(rig, program) == 0
    assert_intact(rig, program)


@pytest.mark.criu
def test_a_dump_leaves_the_tier_out(rig):
    program = start_with(rig, "bf16", GPUSNAP_RAM="1G")
    rig.cycle(program)
    rig.dump(program)
    copy = rig.copy_of(program)
    assert tier_bytes(rig, copy) == 0
    rig.cycle(copy)
    assert tier_bytes(rig, copy) == 2 * MIB
    assert_intact(rig, copy)
