"""A job of several ranks sleeps, wakes and takes its turn in a pool as one."""

import itertools
import os
import random
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.holding import start_holder, value
from e2e.program import wait_until
from e2e.ranks import TAKE_IN, Job
from e2e.rig import REFUSED, RETRY
from e2e.tree import MIB, SHIM, SNAPCTL

simulated = pytest.mark.simulated

BALLAST = 24 * MIB
RANK = BALLAST + 36 * MIB  # with its context
STRESS_S = float(os.environ.get("GPUSNAP_TEST_STRESS_S") or 1)


def share_gpus(rig, pool, count, memory=RANK + 44 * MIB):
    rig.environment |= {
        "SIMCUDA_DEVICES": str(count),
        "SIMCUDA_MEMORY": str(memory),
        "GPUSNAP_POOL": pool,
        "GPUSNAP_LOG": "info",
    }


def start_member(rig, devices, tie="memory"):
    job = Job(rig, devices, tie)
    job.ask_all(f"bool(allocate({BALLAST}))")
    return job


def test_a_use_in_any_rank_wakes_a_job_that_was_suspended_until_then(rig):
    job = Job(rig, [0] * 3)
    for cycle, rank in enumerate([2, 0]):
        rig.json("suspend", job.pids[1], "--wake-on-use")
        assert job.is_all("suspended")
        job.ask(rank, "bump()")
        job.await_all("running")
        assert {each["replays"] for each in job.statuses()} == {cycle + 1}
        job.assert_still_shared()


def test_a_job_sleeps_only_when_all_its_ranks_are_idle(rig):
    job = Job(rig, tie="nccl", GPUSNAP_IDLE=0.5, GPUSNAP_LOG="info")
    job.ask(1, "keep_busy()")
    job.ask(0, "bump()")
    job.await_all("running")
    replays = [each["replays"] for each in job.statuses()]
    rig.await_state(rig.start("buffers", GPUSNAP_IDLE=0.7), "suspended")
    assert job.is_all("running")
    assert [each["replays"] for each in job.statuses()] == replays
    job.ask(1, "let_up()")
    job.await_all("suspended")
    assert job.ask(0, "bump()") == 2
    job.launcher.await_message("woken by a use in its job")
    assert "stays awake" not in job.launcher.errors.so_far()


def test_no_result_changes_when_a_job_sleeps_at_every_pause(rig):
    job, source = Job(rig, [0] * 3, GPUSNAP_IDLE="1ms"), random.Random(0)
    for turn in range(1, 15):
        time.sleep(source.uniform(0, 0.06))
        assert (job.ask(1, "bump()") if turn % 2 else job.ask(2, "bump(1)")) == turn
    job.await_all("suspended")
    job.assert_still_shared()


@pytest.mark.driver_agnostic
def test_when_a_rank_dies_in_its_sleep_the_rest_wake_without_its_memory(rig):
    job = Job(rig, [0] * 4)
    rig.suspend(job.launcher, "--wake-on-use")
    job.kill(1)
    assert [job.ask(rank, "bump()") for rank in (3, 2, 0)] == [1, 1, 1]
    assert [job.ask(rank, "bump(1)") for rank in (3, 2)] == [2, None]


@simulated
def test_a_job_stays_asleep_while_one_of_its_gpus_is_full_and_says_so(rig):
    rig.environment |= {"SIMCUDA_DEVICES": "2", "SIMCUDA_MEMORY": str(256 * MIB)}
    job = Job(rig, [0, 1])
    filler = rig.start_plain("filler")
    rig.suspend(job.launcher, "--wake-on-use")
    filler.ask("leave_only", 0)
    assert "out of memory" in rig.error(RETRY, "resume", job.pids[1])
    job.send(1, "bump(1)")
    job.launcher.await_message("cannot wake yet.*out of memory")
    assert "running" not in job.states()
    filler.finish()
    assert job.receive() == 1


@pytest.mark.driver_agnostic
def test_a_job_that_cannot_find_snapctl_is_not_left_to_wake_on_use(rig):
    library = shutil.copy(SHIM, rig.folder)
    job = Job(rig, preload=[library], PATH="/nowhere")
    assert "cannot find snapctl" in rig.error(REFUSED, "suspend", job.pids[0], "--wake-on-use")
    job.assert_still_shared()


@pytest.mark.criu  # for the right to make a namespace
def test_a_launcher_that_is_pid_1_is_left_no_zombies(rig):
    job = Job(rig, through=["unshare", "--pid", "--fork", "--mount-proc"])
    for _ in range(2):
        rig.suspend(job.launcher, "--wake-on-use")
        job.assert_still_shared()
    processes = "sorted(int(name) for name in os.listdir('/proc') if name.isdigit())"
    wait_until(lambda: value(job.launcher, processes) == [1, *job.pids], "snapctl has gone")


@simulated
def test_an_exporter_does_not_start_over_once_its_memory_may_have_been_opened(rig, pool):
    share_gpus(rig, pool, 1, 256 * MIB)
    job = Job(rig, SIMCUDA_FAIL="cuGraphCreate:3")  # the second is the suspend's trial
    job.ask(0, "driver.cuGraphCreate(ctypes.byref(ctypes.c_void_p()), 0)")
    rig.suspend(job.launcher)
    assert "out of memory" in rig.error(RETRY, "resume", job.launcher.pid)
    rig.resume(job.launcher)
    job.assert_still_shared()


@simulated
def test_two_jobs_on_eight_gpus_swap_as_wholes(rig, pool):
    share_gpus(rig, pool, 8)
    jobs = [start_member(rig, range(8)), start_member(rig, range(7, -1, -1))]
    for job, other in itertools.permutations(jobs):
        job.ask(3, "bump()")
        job.await_all("running")
        other.await_all("suspended")
        job.assert_still_shared()
        assert "cannot wake" not in job.launcher.errors.so_far()


@simulated
def test_a_late_eviction_spares_a_job_that_has_slept_and_woken_since(rig, pool):
    """Each rank that is asked to leave starts a snapctl, and the first does the work."""

    def evict(asked_ns):
        kind = 7  # even if it is busy
        words = ["snapctl (on an errand)", kind, job.pids[1], 0, 0, 0, "", asked_ns]
        environment = rig.environment_with([])
        subprocess.run(map(str, words), executable=SNAPCTL, env=environment, check=True)

    share_gpus(rig, pool, 2)
    job = start_member(rig, [0, 1])
    asked_ns = time.monotonic_ns()
    evict(asked_ns)
    assert job.is_all("suspended")
    job.ask(0, "bump()")
    evict(asked_ns)
    job.await_all("running")


@simulated
def test_jobs_that_wake_at_once_do_not_each_take_a_part_of_the_gpus(rig, pool):
    share_gpus(rig, pool, 2)
    jobs = [start_member(rig, devices, "nccl") for devices in ([0, 1], [1, 0])]
    for turn in range(1, 3):
        for job in jobs:
            rig.suspend(job.launcher, "--wake-on-use")
        for job in jobs:
            job.send_all("bump()")
        assert [job.receive() for job in jobs] == [[turn] * 2] * 2
    assert not any("cannot wake" in job.launcher.errors.so_far() for job in jobs)


@simulated
def test_a_single_member_evicts_a_whole_job_but_a_rank_never_evicts_its_own(rig, pool):
    share_gpus(rig, pool, 2, 2 * RANK + 16 * MIB)
    job = start_member(rig, [0, 0, 1])
    allocation = f"driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t({BALLAST}))"
    assert job.ask(1, allocation) == 2
    assert "asleep" not in job.launcher.errors.so_far()
    single = start_holder(rig, TAKE_IN, "start_on(0)", f"allocate({BALLAST})")
    job.await_all("suspended")
    job.ask(2, "bump()")
    rig.await_state(single, "suspended")
    job.assert_still_shared()


@simulated
@pytest.mark.criu
def test_a_sleeping_job_is_dumped_and_its_copy_sleeps_too(rig, pool):
    job = Job(rig, GPUSNAP_IDLE=0.05, GPUSNAP_POOL=pool)
    job.await_all("suspended")
    rig.dump(job.launcher, "--leave-running", "--tag", "warm")
    job.assert_still_shared()
    job.launcher = rig.copy_of(job.launcher, dump="warm")
    wait_until(lambda: {each["state"] for each in job.statuses()} == {"suspended"}, "it sleeps")
    assert [job.ask(1, "bump(1)"), job.ask(0, "bump()")] == [1, 2]


@simulated
@pytest.mark.sweep
def test_a_job_that_is_always_busy_leaves_once_it_has_had_its_turn(rig, pool):
    share_gpus(rig, pool, 2)
    job = start_member(rig, [0, 1])
    job.ask(0, "keep_busy()")
    start_holder(rig, TAKE_IN, "start_on(1)", f"allocate({BALLAST})")
    job.ask(0, "let_up()")
    job.assert_still_shared()


@simulated
@pytest.mark.sweep
def test_jobs_that_overlap_under_random_requests_and_kills(rig, pool):
    share_gpus(rig, pool, 3, 2 * RANK + 48 * MIB)
    rig.environment["SIMCUDA_DEVICE_FILE"] = str(rig.folder / "gpus")
    deadline = time.monotonic() + STRESS_S

    def live(source):
        devices = source.sample([0, 1, 2] * 2, source.randint(2, 3))
        job = start_member(rig, devices, source.choice(["memory", "nccl"]))
        for turn in range(1, source.randint(2, 8)):
            time.sleep(source.expovariate(5))
            assert job.ask_all("bump()") == [turn] * len(devices)
        victim, survivor = source.sample(range(len(devices)), 2)
        time.sleep(source.expovariate(5))
        job.send(survivor, "bump()")
        time.sleep(source.expovariate(30))
        job.kill(victim)
        assert job.receive() == turn + 1
        job.launcher.kill()

    def serve(number):
        source = random.Random(number)
        live(source)
        while time.monotonic() < deadline:
            live(source)

    with ThreadPoolExecutor(5) as threads:
        list(threads.map(serve, range(5)))
