"""Whatever is aimed at one rank of a job, or at all of them, makes one operation on the job."""

import contextlib
import fcntl
import itertools
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from e2e.by_hand import (
    BEGIN,
    LOAD,
    PUBLISH,
    RELEASE,
    RESUME,
    SAVE,
    STOP,
    SUSPEND,
    TEAR_DOWN,
    Operation,
)
from e2e.holding import start_holder, value
from e2e.program import wait_until
from e2e.ranks import TAKE_IN, Job, helpers_of
from e2e.rig import DONE, REFUSED, RETRY

pytestmark = pytest.mark.driver_agnostic

SNAPSHOT_LINE = r"gpusnap: snapshot (\w+):"
STEPS = {SUSPEND: [BEGIN, STOP, SAVE, PUBLISH, TEAR_DOWN], RESUME: [BEGIN, LOAD, RELEASE]}


def saved_pids(rig):
    return sorted(snapshot["pid"] for snapshot in rig.json("list"))


@contextlib.contextmanager
def held_up(rig, job):
    """No operation gets past its first step, however late a rank is with its request."""
    rig.snapshot(job.launcher)  # which makes the store
    rig.json("forget", *rig.listed())
    with open(rig.store / "gpusnap-store") as marker:
        fcntl.flock(marker, fcntl.LOCK_EX)
        yield


def await_helpers(pids):
    wait_until(lambda: len(helpers_of(pids)) == len(pids), "each has asked")


def begin_call(job, rank, line):
    job.post(rank, line)
    wait_until(lambda: not job.is_all("running"), "it has begun")


def call_in_both(job, line):
    """Rank 1's call comes first. Stops the snapctl of rank 0's, and gives its pid."""
    begin_call(job, 1, line)
    job.post(0, line)
    await_helpers(job.pids)
    (second,) = helpers_of(job.pids[:1])
    os.kill(second, signal.SIGSTOP)
    return job.rig.adopt(second)


@pytest.mark.parametrize("tie", ["memory", "nccl"])
def test_a_command_on_one_rank_acts_on_its_job_and_on_no_other_process(rig, tie):
    job = Job(rig, [0] * 3, tie)
    stranger = value(job.launcher, f"(other := start_child({TAKE_IN!r}, 'start_on(0)')).pid")
    value(job.launcher, "ask(other, 'load_nccl()')")
    rig.json("snapshot", job.pids[1])
    assert saved_pids(rig) == sorted(job.pids)
    rig.json("suspend", job.pids[0])
    assert job.states() == ["suspended"] * 3
    assert rig.json("status", stranger)["state"] == "running"
    rig.json("resume", job.pids[2])
    assert job.ask_all("bump()") == [1] * 3


def test_a_connection_ties_only_processes_that_both_use_nccl_and_only_while_it_lasts(rig):
    job = Job(rig, tie="socket")
    for rank, line, state in [
        (0, "load_nccl()", "running"),
        (1, "load_nccl()", "suspended"),
        (1, "sockets.pop().close()", "running"),
    ]:
        job.ask(rank, line)
        rig.json("suspend", job.pids[0])
        assert job.states() == ["suspended", state]
        rig.json("resume", job.pids[0])


@pytest.mark.parametrize("tie", ["memory", None])
def test_a_signal_to_the_whole_group_saves_each_process_once(rig, tie):
    job = Job(rig, [0] * 3, tie)
    everyone = [job.launcher.pid, *job.pids]
    with held_up(rig, job):
        os.killpg(job.launcher.pid, signal.SIGUSR2)
        await_helpers(everyone if tie else everyone[:1])
        wait_until(lambda: tie or job.is_all("snapshotting"), "each has begun")
    wait_until(lambda: not helpers_of(everyone) and job.is_all("running"), "all have ended")
    assert saved_pids(rig) == sorted(job.pids)
    os.kill(job.pids[1], signal.SIGUSR2)
    for _ in range(3 + (3 if tie else 1)):
        job.launcher.await_message(SNAPSHOT_LINE)
    assert saved_pids(rig) == sorted(job.pids + (job.pids if tie else job.pids[1:2]))


def test_a_rank_is_not_rolled_back_alone(rig):
    job = Job(rig, tie="nccl")
    rank = rig.snapshot(job.launcher)["processes"][0]
    words = "restore", rank["id"], "--into", rank["pid"], "--force"
    assert "other ranks" in rig.error(REFUSED, *words)


@pytest.mark.parametrize("tie", ["memory", "nccl"])
def test_a_rank_that_was_short_of_descriptors_does_not_forget_its_job(rig, tie):
    job = Job(rig, tie=tie)
    rig.suspend(job.launcher)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limit = resource.prlimit(job.pids[0], resource.RLIMIT_NOFILE, (3, hard))
    rig.error(RETRY, "resume", job.pids[0], "--timeout=200ms")
    resource.prlimit(job.pids[0], resource.RLIMIT_NOFILE, limit)
    assert job.is_all("suspended")
    rig.json("resume", job.pids[0])
    assert job.is_all("running")


def take_until_last_step(job, operation, ranks):
    """Gives the last step only to these ranks, and hangs up. Returns those in which it failed."""
    *steps, last = STEPS[operation]
    number = time.time_ns()
    each = [Operation(SimpleNamespace(pid=pid), operation, job=number) for pid in job.pids]
    for step, one in itertools.product(steps, each):
        one.take(step)

    def end(rank):
        with each[rank].socket:
            if rank in ranks:
                each[rank].take(last)

    with ThreadPoolExecutor(len(each)) as threads:  # a teardown waits for the importers
        ends = [threads.submit(end, rank) for rank in range(len(each))]
    wait_until(lambda: {*job.states()} <= {"running", "suspended"}, "all have ended it")
    return [rank for rank, ended in enumerate(ends) if ended.exception()]


@pytest.mark.parametrize("tie", ["memory", "nccl"])
def test_ranks_that_lose_snapctl_all_take_the_last_step_if_any_was_given_it(rig, tie):
    job = Job(rig, [0] * 3, tie)
    for operation, ranks, state in [
        (SUSPEND, [], "running"),
        (SUSPEND, [0, 1], "suspended"),
        (RESUME, [], "suspended"),
        (RESUME, [0], "running"),
        (SUSPEND, [2], "suspended"),
        (RESUME, [2], "running"),
    ]:
        assert take_until_last_step(job, operation, ranks) == []
        assert job.is_all(state), (operation, ranks)
    if tie == "memory":
        job.assert_still_shared()


@pytest.mark.simulated
@pytest.mark.parametrize("call", ["cuMemUnmap:1", "cuDevicePrimaryCtxReset:1"])
def test_a_rank_whose_teardown_fails_does_not_run_on_without_its_exporters(rig, call):
    job = Job(rig, tie=None)
    last = f"start_child({TAKE_IN!r}, 'start_on(0)', SIMCUDA_FAIL={call!r})"
    job.pids.append(value(job.launcher, f"ranks.append({last}) or ranks[-1].pid"))
    job.tie("memory")
    assert take_until_last_step(job, SUSPEND, range(3)) == [2]
    assert job.is_all("suspended")
    rig.resume(job.launcher)
    job.assert_still_shared()


def test_a_signal_to_one_rank_suspends_its_job(rig):
    job = Job(rig, tie="nccl", GPUSNAP_ON_SIGNAL="suspend")
    os.kill(job.pids[1], signal.SIGUSR2)
    job.await_all("suspended")
    rig.resume(job.launcher)
    assert job.ask_all("bump()") == [1, 1]


def test_calls_in_all_ranks_make_one_snapshot_of_each_and_a_later_call_another(rig):
    job = Job(rig, [0] * 3)
    with held_up(rig, job):
        job.send_all("snapshot(b'rank-%d' % os.getpid())")
        await_helpers(job.pids)
    answers = job.receive()
    stored = {snapshot["tag"]: snapshot["id"] for snapshot in rig.json("list")}
    assert answers == [[DONE, stored[f"rank-{pid}"]] for pid in job.pids]
    assert saved_pids(rig) == sorted(job.pids)
    _, later = job.ask(1, "snapshot(b'later')")
    assert saved_pids(rig) == sorted(job.pids * 2)
    assert [each["id"] for each in rig.json("list") if each["tag"] == "later"] == [later]


@pytest.mark.simulated
def test_a_call_is_not_answered_by_a_snapshot_that_failed_in_another_rank(rig):
    job = Job(rig, [0, 1], "nccl", SIMCUDA_DEVICES=2)
    with held_up(rig, job):
        limit = resource.prlimit(job.pids[1], resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        second = call_in_both(job, "snapshot()")
    failure, _ = job.collect(1)
    resource.prlimit(job.pids[1], resource.RLIMIT_FSIZE, limit)
    os.kill(second, signal.SIGCONT)
    result, name = job.collect(0)
    assert (failure != DONE, result, name in rig.listed()) == (True, DONE, True)
    assert saved_pids(rig) == sorted(job.pids)


def test_a_call_goes_on_without_a_rank_that_ends_meanwhile(rig):
    job = Job(rig, tie="nccl")
    first, last = map(job.pids.index, sorted(job.pids))
    with held_up(rig, job):
        begin_call(job, first, "snapshot()")
        job.post(last, "library.exit(0)")
        assert value(job.launcher, f"ranks[{last}].wait()") == 0
    assert job.collect(first)[0] == DONE
    assert saved_pids(rig) == [job.pids[first]]


@pytest.mark.criu
def test_a_call_waits_its_turn_behind_a_dump_that_is_given_up(rig):
    job = Job(rig, tie=None)
    with held_up(rig, job):
        dump = rig.spawn_snapctl("dump", job.launcher.pid)
        wait_until(lambda: "dumping" in job.states(), "it has begun")
        rank = job.states().index("dumping")
        job.post(rank, "snapshot()")
        assert "dumping" in job.states()
        dump.kill()
    assert job.collect(rank)[0] == DONE


def start_below_one_that_never_collects(rig):
    job = Job(rig)
    value(job.launcher, "library.prctl(36, 1)")  # PR_SET_CHILD_SUBREAPER
    last = job.pids.index(max(job.pids))
    assert job.ask(last, "[library.gpusnap_resume() for _ in range(12)]") == [DONE] * 12
    return job, last


def test_zombies_do_not_pile_up(rig):
    job, _ = start_below_one_that_never_collects(rig)
    collect = "len(list(iter(lambda: os.waitpid(-1, os.WNOHANG)[0], 0)))"
    assert value(job.launcher, collect) <= 8


@pytest.mark.criu
def test_a_dump_does_not_wait_for_a_snapctl_that_is_waiting_for_it(rig):
    job, last = start_below_one_that_never_collects(rig)
    with held_up(rig, job):
        dump = rig.spawn_snapctl("dump", job.launcher.pid, "--leave-running")
        wait_until(lambda: "dumping" in job.states(), "it has begun")
        job.post(last, "snapshot()")
        await_helpers([job.pids[last]])
    assert dump.wait() == DONE
    assert job.collect(last)[0] == RETRY
    job.assert_still_shared()


def test_a_rank_that_is_late_to_call_suspend_is_not_parked_on_its_way(rig):
    job = Job(rig)
    assert job.ask(0, "library.gpusnap_suspend()") == DONE
    assert job.is_all("suspended")
    assert job.ask(1, "bump()") == 1
    with held_up(rig, job):
        second = call_in_both(job, "library.gpusnap_suspend()")
    assert job.collect(1) == DONE
    assert [each["wakes_on_use"] for each in job.statuses()] == [False] * 2
    os.kill(second, signal.SIGCONT)
    assert job.collect(0) == DONE
    assert job.is_all("suspended")
    assert job.ask_all("library.gpusnap_resume()") == [DONE] * 2
    job.assert_still_shared()


@pytest.mark.criu
def test_the_dump_of_one_rank_is_refused_with_the_pid_to_use(rig):
    job = Job(rig, tie="nccl")
    assert f"dump process {job.launcher.pid}" in rig.error(REFUSED, "dump", job.pids[1])
    apart = start_holder(rig, TAKE_IN, "start_on(0)", f"open_block({job.ask(0, 'export()')!r})")
    assert "no common parent" in rig.error(REFUSED, "dump", apart.pid)
    assert job.ask_all("bump()") == [1, 1]


@pytest.mark.criu
def test_calls_of_dump_in_several_ranks_make_one_dump_of_the_job(rig):
    job = Job(rig, [0] * 3)
    with held_up(rig, job):
        job.launcher.send("ask_all(ranks[1:], 'dump()')")
        await_helpers(job.pids[1:])
    answers = job.receive()
    wait_until(lambda: not helpers_of(job.pids), "all have ended")
    (dump,) = rig.json("list")
    assert (dump["pid"], answers) == (job.launcher.pid, [[DONE, 0, dump["id"]]] * 2)
    job.assert_still_shared()
    job.launcher.kill()
    job.launcher = rig.copy_of(job.launcher)
    assert job.receive() == [[DONE, 1, ""]] * 2
    job.assert_still_shared()
    rig.suspend(job.launcher, "--wake-on-use")
    job.assert_still_shared()
