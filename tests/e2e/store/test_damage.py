"""A damaged chunk never reaches a running program."""

import json
import os
import shutil

import pytest

from e2e import tree
from e2e.rig import DAMAGED, DONE
from e2e.rot import Rot
from e2e.tree import CHUNK


class Victim(Rot):
    """A program with a snapshot, and one stored byte of its memory."""

    def __init__(self, rig):
        self.program = rig.start("buffers")
        self.address = self.program.ask_aside("where")["odd"]
        self.content = rig.saved_buffer(self.program)
        self.snapshot = rig.snapshot(self.program)["id"]
        super().__init__(rig.store_files(), self.content)


@pytest.fixture
def victim(rig):
    return Victim(rig)


def test_a_resume_finds_rot_and_works_once_it_is_mended(rig, victim):
    program = victim.program
    rig.suspend(program)
    victim.flip()
    program.send("digest")
    assert victim.pack.name in rig.error(DAMAGED, "resume", program.pid)
    assert rig.state(program) == "suspended"
    assert not program.has_replied()
    victim.flip()
    rig.resume(program)
    program.receive()
    rig.assert_unharmed(program)


def test_a_roll_back_finds_rot_before_it_changes_anything(rig, victim):
    victim.program.ask("step")
    victim.flip()
    rig.error(DAMAGED, "restore", victim.snapshot, "--into", victim.program.pid, "--force")
    rig.assert_unharmed(victim.program)


def test_a_new_process_gets_no_gpu_from_a_rotten_snapshot(rig, victim):
    victim.flip()
    heir = rig.start_heir(victim.snapshot)
    for _ in range(2):
        assert heir.ask("init")["status"] != 0
        assert heir.ask("peek", victim.address)["status"] != 0
    heir.await_message(f"gpusnap: .*{victim.pack.name}")
    heir.finish()


@pytest.mark.driver_agnostic
def test_verify_and_cat_find_rot(rig, victim):
    rig.output("verify", victim.snapshot)
    victim.flip()
    assert rig.run_snapctl("verify").returncode == DAMAGED
    assert rig.run_snapctl("verify", victim.snapshot).returncode == DAMAGED
    result = rig.run_snapctl("cat", victim.snapshot, hex(victim.address))
    assert result.returncode == DAMAGED
    assert victim.content.startswith(result.stdout)


@pytest.mark.driver_agnostic
def test_a_chunk_that_verify_blamed_is_not_relied_on(rig, victim):
    victim.flip()
    assert rig.run_snapctl("verify").returncode == DAMAGED
    rig.cycle(victim.program)
    rig.assert_unharmed(victim.program)


@pytest.mark.driver_agnostic
@pytest.mark.parametrize("harm", ["cut", "deleted"])
def test_a_pack_that_is_cut_or_gone_is_not_relied_on(rig, victim, harm):
    if harm == "cut":
        os.truncate(victim.pack, victim.offset)
    else:
        victim.pack.unlink()
    rig.cycle(victim.program)
    rig.assert_unharmed(victim.program)


@pytest.mark.driver_agnostic
@pytest.mark.parametrize("harm", ["blamed", "touched", "deleted"])
def test_a_snapshot_stores_an_unchanged_chunk_again_if_its_pack_is_harmed(rig, victim, harm):
    victim.flip()
    if harm == "blamed":
        assert rig.run_snapctl("verify").returncode == DAMAGED
    elif harm == "touched":
        victim.pack.touch()
    else:
        victim.pack.unlink()
    later = rig.snapshot(victim.program)
    assert later["stored_bytes"] >= CHUNK
    rig.output("verify", later["id"])


def findings(rig):
    """What verify says of each snapshot, in a store that has damage."""
    result = rig.run_snapctl("verify", "--json")
    assert result.returncode == DAMAGED
    return {found["id"]: found for found in json.loads(result.stdout)["snapshots"]}


@pytest.mark.driver_agnostic
def test_a_cut_pack_a_flipped_bit_and_then_a_good_copy(rig, victim):
    program = victim.program
    sharers = [victim.snapshot, rig.snapshot(program)["id"]]
    older = set(rig.store_files())
    program.ask("poke", 0)
    cut = rig.snapshot(program)["id"]
    pack = max(set(rig.store_files()) - older, key=lambda path: path.stat().st_size)
    os.truncate(pack, pack.stat().st_size - 1)
    sharers.append(rig.suspend(program)["id"])
    victim.flip()

    assert victim.pack.name in rig.error(DAMAGED, "resume", program.pid)
    assert pack.name in rig.error(DAMAGED, "restore", cut, "--", "true")
    found = findings(rig)
    assert "cut short" in found[cut]["error"]
    for sharer in sharers:
        (damage,) = found[sharer]["damage"]
        assert (int(damage["address"], 16), damage["size"]) == (victim.address + 5 * CHUNK, CHUNK)

    twin = rig.start("buffers")
    assert rig.snapshot(twin)["stored_bytes"] >= CHUNK
    found = findings(rig)
    assert [snapshot for snapshot in found if not found[snapshot]["ok"]] == [cut]
    assert sum(each["healed_chunks"] for each in found.values()) == 1
    assert rig.output("cat", victim.snapshot, hex(victim.address)) == victim.content
    rig.resume(program)
    rig.assert_unharmed(program)


@pytest.mark.driver_agnostic
def test_a_raw_copy_heals_a_compressed_chunk(rig):
    program = rig.start("buffers")
    program.ask("add_zeros", 32 * CHUNK)
    rig.snapshot(program)
    older = set(rig.store_files())
    program.ask("scribble_on_zeros")
    snapshot = rig.snapshot(program, "--compress=zstd")["id"]
    packs = [path for path in set(rig.store_files()) - older if path.suffix == ".pack"]
    for pack in packs:
        with pack.open("r+b") as file:
            file.write(b"rot")
    assert not findings(rig)[snapshot]["ok"]
    rig.snapshot(program, "--compress=none")
    assert "healed" in rig.text("verify", snapshot)
    rig.output("verify")


@pytest.mark.criu
def test_damage_to_any_process_of_a_dump_is_named_by_address(rig):
    master, workers = rig.start_job("buffers", "buffers")
    workers[1].ask("step")
    address, content = workers[1].ask_aside("where")["odd"], rig.saved_buffer(workers[1])
    dump = rig.dump(master, "--leave-running", "--compress=none")["id"]
    packs = [
        path for path in rig.store_files() if content[5 * CHUNK :][:CHUNK] in path.read_bytes()
    ]
    for pack in packs:  # the program has a copy in host memory too
        Rot([pack], content).flip()
    places = [(each["pid"], each["address"]) for each in findings(rig)[dump]["damage"]]
    assert (workers[1].pid, hex(address + 5 * CHUNK)) in places


def test_a_snapshot_of_many_packs_is_read_under_a_low_limit_on_descriptors(rig):
    program = rig.start("buffers")
    for number in range(20):
        program.ask("poke", number * CHUNK)
        rig.snapshot(program)
    verify = ["--nofile=16:4096", tree.SNAPCTL, "verify", "latest"]
    assert rig.spawn(shutil.which("prlimit"), *verify, preload=()).wait() == DONE
