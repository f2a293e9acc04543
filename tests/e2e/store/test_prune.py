"""forget, prune, du and GPUSNAP_KEEP."""

import contextlib
import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from e2e import tree
from e2e.faults.test_faults import small_disk  # noqa: F401
from e2e.program import PATIENCE_S, wait_until
from e2e.rig import DONE, FAILED, MISSING, REFUSED, RETRY, USAGE
from e2e.tree import CHUNK, MIB

pytestmark = pytest.mark.driver_agnostic


def step_and_save(rig, program, *words):
    program.ask("step")
    return rig.snapshot(program, *words)["id"]


def size(rig):
    return rig.store_size() - (rig.store / "gpusnap-store").stat().st_size


def await_tidy(rig, listed):
    def is_tidy():
        return rig.listed() == listed and not rig.json("du")["reclaimable_bytes"]

    wait_until(is_tidy, f"the store has only {listed}")


@contextlib.contextmanager
def writer_at_work(rig):
    with open(rig.store / "gpusnap-store") as marker:
        fcntl.flock(marker, fcntl.LOCK_SH)
        yield


def await_collector(rig):
    def is_waiting():
        folder = os.open(rig.store / "packs", os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(folder)
        return False

    wait_until(is_waiting, "a collector waits for its turn")


def test_an_absent_store_is_empty_and_wrong_usage_is_named(rig):
    assert rig.json("du")["total_bytes"] == rig.json("prune")["freed_bytes"] == 0
    rig.error(MISSING, "forget", "latest")
    assert "ID" in rig.error(USAGE, "forget")
    assert "no ID" in rig.error(USAGE, "forget", "latest", "--keep-last=1")
    for wrong in "--keep-last=0", "--keep-last=-1", "--keep-last=", "--max-size=big":
        assert wrong.partition("=")[0] in rig.error(USAGE, "prune", wrong)
    assert not rig.store.exists()


def test_du_foretells_what_forget_and_prune_free_and_names_who_pins(rig):
    program = rig.start("buffers")
    first, second = (step_and_save(rig, program) for _ in range(2))
    program.ask("step")
    pinned = rig.suspend(program)["id"]
    usage = rig.json("du")
    assert (usage["total_bytes"], usage["reclaimable_bytes"]) == (size(rig), 0)
    holders = [[holder["pid"] for holder in each["pinned_by"]] for each in usage["snapshots"]]
    assert holders == [[], [], [program.pid]]
    assert usage["pinned_bytes"] == usage["snapshots"][2]["bytes"] > 6 * MIB
    assert f"process {program.pid}" in rig.text("du")

    assert f"process {program.pid}" in rig.error(REFUSED, "forget", first, pinned)
    rig.error(MISSING, "forget", first, "nothing")
    assert rig.json("forget", first, "--dry-run")["forgotten"] == [first]
    assert rig.listed() == [first, second, pinned]
    with writer_at_work(rig):  # keeps the suspend's own collector out
        rig.output("forget", first[:8], second, first)
        before, reclaimable = size(rig), rig.json("du")["reclaimable_bytes"]
        assert rig.json("prune", "--dry-run")["freed_bytes"] == reclaimable > 11 * MIB
        assert size(rig) == before
    rig.output("prune")
    assert size(rig) == before - reclaimable == usage["pinned_bytes"]
    rig.resume(program)
    rig.assert_unharmed(program)


def test_policies_drop_the_oldest_and_say_what_must_stay(rig):
    program = rig.start("buffers")
    named = step_and_save(rig, program, "--tag=named")
    plain = [step_and_save(rig, program) for _ in range(3)]
    assert rig.json("prune", "--keep-last=1", "--dry-run")["forgotten"] == plain[:2]
    assert rig.json("prune", "--keep-last=2")["forgotten"] == plain[:1]
    assert rig.json("prune", "--max-size=14M")["forgotten"] == [named]
    assert size(rig) <= 14 * MIB
    program.ask("step")
    pinned = rig.suspend(program)["id"]
    assert "over 1.0 MiB" in rig.error(RETRY, "prune", "--max-size=1M")
    assert rig.listed() == [plain[2], pinned]  # a suspend's is no substitute for one on disk
    rig.resume(program)


def test_a_snapshot_that_frees_no_pack_is_not_dropped_for_size(rig):
    program = rig.start("buffers")
    base = rig.snapshot(program)["id"]
    between = step_and_save(rig, program)
    newest = rig.snapshot(rig.start("buffers"))["id"]
    assert rig.json("prune", "--max-size=8M")["forgotten"] == [between]
    assert rig.listed() == [base, newest]
    rig.error(RETRY, "prune", "--max-size=1M")
    assert rig.listed() == [base, newest]


def test_a_short_tag_that_is_gone_does_not_stand_for_an_id(rig):
    program = rig.start("buffers")
    other = rig.snapshot(program)["id"]
    rig.snapshot(program, f"--tag={other[:3]}")
    rig.output("forget", other[:3])
    assert "8 digits" in rig.error(MISSING, "forget", other[:3])
    assert rig.listed() == [other]
    assert rig.json("forget", other[:8])["forgotten"] == [other]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give files away")
def test_root_deletes_nothing_through_a_link_in_a_users_store(rig, tmp_path):
    rig.snapshot(rig.start("buffers"))
    theirs = tmp_path / "theirs"
    theirs.mkdir(0o700)
    (theirs / "snapshots").mkdir(0o700)
    (theirs / "gpusnap-store").touch()
    (theirs / "packs").symlink_to(rig.store / "packs")
    for path in theirs, *theirs.iterdir():
        os.lchown(path, 12345, -1)
    refusal = rig.run_snapctl("prune", "--store", theirs)
    rig.output("verify", "latest")
    assert refusal.returncode == FAILED


def test_an_unreadable_snapshot_keeps_only_the_packs_that_are_older(rig):
    broken = step_and_save(rig, rig.start("buffers"))
    file = rig.store / "snapshots" / f"{broken}.snapshot"
    content = file.read_bytes()
    os.truncate(file, 40)
    program = rig.start("buffers", GPUSNAP_KEEP=1)
    program.ask("step")
    whole = [step_and_save(rig, program) for _ in range(4)][-1]
    wait_until(lambda: size(rig) < 14 * MIB, "the later snapshots' packs are collected")
    pruned = rig.run_snapctl("prune")
    assert pruned.returncode == DONE and f"snapctl forget {broken}" in pruned.stderr.decode()
    assert rig.json("du")["reclaimable_bytes"] == 0

    file.write_bytes(content)
    rig.output("verify")
    os.truncate(file, 40)
    rig.output("forget", broken[:8])
    rig.output("prune")
    assert size(rig) < 7 * MIB
    rig.output("verify", whole)


def test_prune_waits_for_a_writer_and_may_be_killed(rig):
    program = rig.start("buffers")
    old, kept = (step_and_save(rig, program) for _ in range(2))
    program.finish()
    with writer_at_work(rig):
        rig.output("forget", old)
        before = size(rig)
        assert "timed out" in rig.error(RETRY, "prune", "--timeout=20ms")
        killed = rig.spawn_snapctl("prune")
        await_collector(rig)
        killed.kill()
        patient = rig.spawn_snapctl("prune")
        await_collector(rig)
        assert size(rig) == before
    assert patient.wait() == DONE
    assert size(rig) < before - 5 * MIB
    rig.output("verify", kept)


@pytest.mark.usefixtures("small_disk")
def test_prune_works_on_a_disk_with_no_byte_free(rig):
    program = rig.start("buffers")
    rig.snapshot(program)
    with pytest.raises(OSError, match="No space"):
        (rig.store / "filler").write_bytes(bytes(9 * MIB))
    rig.output("du")
    rig.output("forget", "latest")
    rig.output("prune")
    step_and_save(rig, program)
    rig.output("verify")


def test_a_writer_that_is_killed_lists_nothing_and_its_packs_are_freed(rig):
    program = rig.start("buffers")
    kept = rig.snapshot(program)["id"]
    before = size(rig)
    program.ask("step")
    older = os.listdir(rig.store / "packs")
    program.signal()
    deadline = time.monotonic() + PATIENCE_S
    while len(os.listdir(rig.store / "packs")) == len(older):  # a pause would miss the moment
        assert time.monotonic() < deadline
    program.kill()
    finished = rig.listed()[1:]  # if the kill came too late
    rig.output("verify")
    for snapshot in finished:
        rig.output("forget", snapshot)
    rig.output("prune")
    assert (rig.listed(), size(rig)) == ([kept], before)


def test_keep_bounds_snapshots_however_they_are_asked_for(rig):
    bystander = rig.snapshot(rig.start("buffers"))["id"]
    program = rig.start_plain("buffers", through=[tree.RUNNER, "run", "--keep=2"])
    named = rig.snapshot(program, "--tag=named")["id"]
    saved = [rig.snapshot(program)["id"] for _ in range(3)]
    await_tidy(rig, [bystander, named, *saved[1:]])
    program.ask("step")
    program.signal()
    saved.append(program.await_message(r"snapshot (\w+):")[1])
    await_tidy(rig, [bystander, named, *saved[2:]])
    rig.output("verify")
    program.finish()

    caller = rig.start("chooser", GPUSNAP_KEEP=1)
    caller.ask_aside("open")
    mine = [caller.ask_aside("snapshot named")["id"] for _ in range(2)]
    assert rig.listed() == [bystander, *saved[2:], mine[1]]


def test_keep_frees_space_once_other_writers_let_it(rig):
    program = rig.start("buffers", GPUSNAP_KEEP=1)
    rig.snapshot(program)
    with writer_at_work(rig):
        newest = step_and_save(rig, program)
        await_collector(rig)
        assert size(rig) > 12 * MIB
    wait_until(lambda: size(rig) < 7 * MIB, "the space is freed")
    assert rig.listed() == [newest]


def test_a_bad_keep_is_named_and_drops_nothing(rig):
    program = rig.start("buffers", GPUSNAP_KEEP=0)
    program.await_message("ignoring GPUSNAP_KEEP: '0'")
    assert [rig.snapshot(program)["id"] for _ in range(2)] == rig.listed()


@pytest.mark.criu
def test_keep_counts_dumps_and_never_drops_the_newest(rig):
    program = rig.start("buffers", GPUSNAP_KEEP=1)
    rig.dump(program, "--leave-running")
    dump = rig.dump(program, "--leave-running")["id"]
    assert rig.listed() == [dump]
    rig.snapshot(program)
    newest = rig.snapshot(program)["id"]
    await_tidy(rig, [dump, newest])
    rig.error(RETRY, "prune", "--keep-last=1", "--max-size=0")
    assert rig.listed() == [dump, newest]
    rig.output("verify")


def test_sixteen_writers_and_a_pruner_get_no_byte_wrong(rig):
    """They share most chunks, and go back to ones that the pruner is deleting."""
    programs = [rig.spawn("buffers", GPUSNAP_KEEP="all" if i % 2 else 1) for i in range(16)]

    def write(number):
        program = programs[number]
        program.read_reply()
        for _ in range(2):
            program.ask_aside("poke", number % 4 * CHUNK)
            snapshot = rig.snapshot(program)["id"]
        expected = program.ask_aside("digest")
        rig.suspend(program)
        rig.resume(program)
        assert program.ask_aside("digest") == expected
        program.ask_aside("poke", 5 * CHUNK)
        rig.output("restore", snapshot, "--into", program.pid, "--force")
        assert program.ask_aside("digest") == expected
        return snapshot

    forgotten = 0
    with ThreadPoolExecutor(len(programs)) as pool:
        writers = [pool.submit(write, number) for number in range(len(programs))]
        while not all(writer.done() for writer in writers):
            forgotten += len(rig.json("prune", "--keep-last=1")["forgotten"])
    assert forgotten
    rig.output("prune", "--keep-last=1")
    found = rig.json("verify")["snapshots"]
    assert len(found) == 2 * len(programs)
    assert {writer.result() for writer in writers} <= {each["id"] for each in found}
    assert rig.json("du")["reclaimable_bytes"] == 0


def test_each_member_of_a_job_keeps_a_round_to_fall_back_on(rig):
    rig.environment |= {"GPUSNAP_KEEP": "1", "GPUSNAP_TAG": "job"}
    master, _ = rig.start_job("buffers", "buffers")
    rounds = [{each["id"] for each in rig.snapshot(master)["processes"]} for _ in range(3)]
    wait_until(lambda: set(rig.listed()) == rounds[1] | rounds[2], "two rounds are left")


def test_a_snapshot_gives_way_to_a_prune_that_waits(rig):
    program = rig.start("buffers")
    rig.snapshot(program)
    with writer_at_work(rig):
        rig.output("forget", "latest")
        pruner = rig.spawn_snapctl("prune")
        await_collector(rig)
        snapshot = rig.spawn_snapctl("snapshot", program.pid)
        rig.await_state(program, "snapshotting")
        assert "busy" in rig.error(RETRY, "snapshot", program.pid, "--timeout=200ms")
        assert rig.listed() == []
    assert (pruner.wait(), snapshot.wait()) == (DONE, DONE)
    rig.output("verify", "latest")


def test_a_program_that_changes_its_title_stays_in_one_series(rig):
    program = rig.start("buffers", GPUSNAP_KEEP=1)
    title = int(Path(f"/proc/{program.pid}/stat").read_text().rsplit(")", 1)[1].split()[45])
    for step in range(3):
        with open(f"/proc/{program.pid}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), b"step %d" % step, title)
        newest = step_and_save(rig, program)
    await_tidy(rig, [newest])


def test_slips_of_the_hand_cost_no_snapshot(rig):
    program = rig.start("buffers")
    saved = [step_and_save(rig, program) for _ in range(2)]
    assert "no unit" in rig.error(USAGE, "prune", "--max-size", 200)
    assert "--keep-last" in rig.error(USAGE, "prune", "--keep", 2)
    assert "'forget'" in rig.error(USAGE, "rm", saved[0])
    assert "needs a value" in rig.error(USAGE, "snapshot", program.pid, "--tag", "--json")
    assert "no store" in rig.error(MISSING, "verify", "--store=typo")
    assert rig.listed() == saved
