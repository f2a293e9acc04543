"""Each process keeps what it needs, and the store stays near the size of that."""

import os
import signal
from pathlib import Path

import pytest

from e2e.dump.test_dump_failures import fake_criu
from e2e.holding import start_holder, value
from e2e.program import wait_until
from e2e.rot import flip_bit
from e2e.store.test_prune import await_tidy, size, step_and_save
from e2e.store.test_reread import stranger  # noqa: F401
from e2e.tree import CHUNK, MIB

pytestmark = pytest.mark.driver_agnostic


@pytest.mark.criu
def test_keep_spares_a_dump_if_the_newer_one_has_rotted(rig):
    program = rig.start("buffers", GPUSNAP_KEEP=2, GPUSNAP_TAG="job")
    whole = rig.dump(program, "--leave-running")["id"]
    older = set(rig.store.glob("packs/*"))
    program.ask("step")
    rig.dump(program, "--leave-running")
    flip_bit(max(set(rig.store.glob("packs/*")) - older, key=os.path.getsize))
    first, *_ = (step_and_save(rig, program) for _ in range(3))
    wait_until(lambda: first not in rig.listed(), "the oldest snapshot is dropped")
    rig.output("verify", whole)


@pytest.mark.criu
@pytest.mark.parametrize("tag", [{}, {"GPUSNAP_TAG": "job"}])
def test_keep_follows_a_job_through_restores_and_tells_its_clones_apart(rig, tag):
    job = rig.start("buffers", GPUSNAP_KEEP=1, **tag)
    for _ in range(2):
        dump = rig.dump(job)["id"]
        assert rig.listed() == [dump]
        job = rig.copy_of(job)
    clone = rig.copy_of(job)
    dumps = [rig.dump(each)["id"] for each in (job, clone)]
    assert rig.listed() == dumps
    dumps[1] = rig.dump(rig.copy_of(clone, dump=dumps[1]))["id"]
    rig.output("prune", "--keep-last=1")
    assert rig.listed() == dumps


@pytest.mark.criu
@pytest.mark.parametrize(("keep", "tag"), [(2, {}), (1, {"GPUSNAP_TAG": "job"})])
def test_keep_follows_a_job_whose_workers_come_and_go(rig, keep, tag):
    job = start_holder(rig, "pool = [start_child(), start_child()]", GPUSNAP_KEEP=keep, **tag)
    dumps = []
    for _ in range(3):
        value(job, "pool.pop(0).communicate(); pool.append(start_child())")
        dumps.append(rig.dump(job, "--leave-running")["id"])
    assert rig.listed() == dumps[-keep:]
    dumps.append(rig.dump(job)["id"])
    dumps.append(rig.dump(rig.copy_of(job))["id"])
    assert rig.listed() == dumps[-keep:]


@pytest.mark.criu  # for the privilege
def test_programs_in_two_containers_keep_a_snapshot_each(rig):
    def save_in_container():
        through = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        program = rig.start("buffers", through=through, GPUSNAP_KEEP=1, GPUSNAP_TAG="job")
        pid = Path(f"/proc/{program.pid}/task/{program.pid}/children").read_text().strip()
        return program, [rig.json("snapshot", pid)["id"] for _ in range(2)][1]

    (first, kept), (second, other) = save_in_container(), save_in_container()
    await_tidy(rig, [kept, other])
    first.finish()
    second.finish()
    await_tidy(rig, [save_in_container()[1]])


@pytest.mark.criu
def test_periodic_dumps_stay_near_their_size_though_the_title_hides_the_setting(rig):
    program = rig.start("buffers", GPUSNAP_KEEP=1)
    start, end = Path(f"/proc/{program.pid}/stat").read_text().rsplit(")", 1)[1].split()[47:49]
    with open(f"/proc/{program.pid}/mem", "r+b", buffering=0) as memory:
        at = os.pread(memory.fileno(), int(end) - int(start), int(start)).index(b"GPUSNAP_KEEP")
        os.pwrite(memory.fileno(), b" ", int(start) + at)
    lasting = []
    for _ in range(8):
        lasting.append(os.urandom(CHUNK))
        (rig.folder / "data").write_bytes(b"".join(lasting) + os.urandom(8 * MIB))
        dump = rig.dump(program, "--leave-running", "--include", rig.folder / "data")
    fresh = rig.dump(program, "--include", rig.folder / "data", "--store=empty")
    assert rig.listed() == [dump["id"]]
    assert size(rig) < 2 * fresh["stored_bytes"]


@pytest.mark.criu
def test_prune_repacks_before_it_drops_a_snapshot_for_size(rig):
    program = rig.start("buffers")
    kept = [rig.snapshot(rig.start("buffers"), "--tag=other")["id"]]
    lasting, dumps = os.urandom(CHUNK), []
    for content in lasting + os.urandom(16 * MIB), lasting:
        (rig.folder / "data").write_bytes(content)
        dumps.append(rig.dump(program, "--leave-running", "--include", rig.folder / "data"))
    rig.output("forget", dumps[0]["id"])
    kept.append(dumps[1]["id"])
    before, listed = size(rig), rig.json("list")
    report = rig.json("prune", f"--max-size={before - 12 * MIB}")
    assert (report["repacked"], rig.json("list")) == (kept[1:], listed)
    assert report["freed_bytes"] == before - size(rig) == before - report["kept_bytes"]
    rig.output("verify")
    rig.assert_unharmed(rig.copy_of(program))


def test_a_sleepers_snapshot_lasts_as_long_as_the_sleeper(rig):
    def sleep_and_wake():
        program = rig.start("buffers")
        snapshot = rig.suspend(program, "--wake-on-use")["id"]
        program.ask("step")
        return program, snapshot

    program, snapshot = sleep_and_wake()
    rig.output("prune")
    assert rig.listed() == [snapshot]
    program.finish()
    assert (rig.listed(), size(rig)) == ([], 0)

    sleep_and_wake()[0].kill()
    asleep = rig.start("buffers", GPUSNAP_IDLE="50ms")
    rig.await_state(asleep, "suspended")
    await_tidy(rig, [rig.json("status", asleep.pid)["snapshot"]])
    asleep.kill()
    rig.output("prune")
    assert (rig.listed(), size(rig)) == ([], 0)


@pytest.mark.criu
def test_a_dump_frees_the_snapshot_of_the_sleeper_that_it_ends(rig):
    program = rig.start("buffers")
    rig.suspend(program, "--wake-on-use")
    assert [rig.dump(program)["id"]] == rig.listed()


def test_the_suspends_of_ended_runs_count_together(rig):
    for _ in range(3):
        program = rig.start("buffers")
        newest = rig.suspend(program)["id"]
        program.kill()
    assert not rig.json("prune")["forgotten"]
    rig.output("prune", "--keep-last=1")
    assert rig.listed() == [newest]


def interrupt_dump(rig, program):
    """Kills snapctl while the program is parked, and cannot react."""
    started = rig.folder / "started"
    stuck = fake_criu(rig, f"touch {started}; cat <&3")
    dump = rig.spawn_snapctl("dump", program.pid, "--criu", stuck)
    wait_until(started.exists, "the program is parked")
    started.unlink()
    program.signal(signal.SIGSTOP)
    status = Path(f"/proc/{program.pid}/status")
    wait_until(lambda: "(stopped)" in status.read_text(), "the program is stopped")
    dump.kill()


@pytest.mark.criu
@pytest.mark.simulated
@pytest.mark.parametrize("is_anothers", [False, True])
def test_a_part_stays_just_as_long_as_its_process_may_need_it(rig, request, is_anothers):
    program = request.getfixturevalue("stranger") if is_anothers else rig.start("buffers")
    interrupt_dump(rig, program)
    rig.output("prune")
    program.signal(signal.SIGCONT)
    program.ask("step")
    wait_until(lambda: size(rig) < CHUNK, "the process has freed its part")

    interrupt_dump(rig, program)
    program.kill()
    assert size(rig) > 6 * MIB
    wait_until(lambda: rig.output("prune") and size(rig) < CHUNK, "the part is pruned")
