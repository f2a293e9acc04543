"""Pools of processes that together need more memory than their GPU has."""

import contextlib
import fcntl
import itertools
import json
import os
import random
import signal
import socket
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from e2e.holding import start_holder, value
from e2e.program import wait_until
from e2e.rig import RETRY
from e2e.sabotage import NEEDS_LIBC, Saboteur
from e2e.tree import MIB, PROGRAMS, SHIM

pytestmark = pytest.mark.simulated

OUT_OF_MEMORY = 2
BALLAST = 64 * MIB
ALLOCATE_BALLAST = f"driver.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t({BALLAST}))"
MEMBER = BALLAST + 42 * MIB  # with its context and the workload's buffers
STRESS_S = float(os.environ.get("GPUSNAP_TEST_STRESS_S") or 4)


def share_gpu(rig, pool, memory):
    rig.environment |= {
        "SIMCUDA_DEVICE_FILE": str(rig.folder / "gpu"),
        "SIMCUDA_MEMORY": str(memory),
        "GPUSNAP_POOL": pool,
        "GPUSNAP_LOG": "info",
    }


def make_room_for(rig, pool, members):
    """And for one more context, so that it is the memory that lacks."""
    share_gpu(rig, pool, members * MEMBER + 48 * MIB)


def start_member(rig, name="buffers", **variables):
    program = rig.start(name, **variables)
    program.ask("add_zeros", BALLAST)
    return program


def awake(rig, members):
    return [each for each in members if rig.state(each) != "suspended"]


def assert_all_like_plain(rig, *programs):
    for program in programs:
        program.ask("step")
        program.finish()
    rig.environment["SIMCUDA_DEVICE_FILE"] += "-plain"
    for program in programs:
        rig.assert_like_plain(program)


def let_fall_idle():
    time.sleep(0.3)  # nothing shows it but the choice that is tested


def test_the_least_recently_used_makes_room(rig, pool):
    make_room_for(rig, pool, 3)
    a, b, c = members = [start_member(rig) for _ in range(3)]
    for each in b, a, c:
        each.ask("step")
        let_fall_idle()
    members.append(d := start_member(rig))
    assert awake(rig, members) == [a, c, d]
    b.await_message("to make room in its pool")
    b.ask("step")
    assert awake(rig, members) == [b, c, d]
    rig.resume(a)
    assert awake(rig, members) == [a, b, d]
    assert rig.json("status", a.pid)["pool"] == pool
    assert_all_like_plain(rig, *members)


def test_room_is_made_for_a_context_too(rig, pool):
    share_gpu(rig, pool, MEMBER + 8 * MIB)
    members = [start_member(rig) for _ in range(2)]
    for each in members * 2:
        each.ask("step")
        assert awake(rig, members) == [each]
    assert_all_like_plain(rig, *members)


def replays(rig, members):
    return [rig.json("status", each.pid)["replays"] for each in members]


def test_members_that_swap_keep_their_contexts_while_there_is_room(rig, pool):
    make_room_for(rig, pool, 1)
    members = [start_member(rig) for _ in range(2)]
    for each in members * 2:
        each.ask("step")
        assert awake(rig, members) == [each]
    assert replays(rig, members) == [0, 0]
    assert_all_like_plain(rig, *members)


def test_contexts_go_before_a_second_member_does(rig, pool):
    make_room_for(rig, pool, 2)
    members = []
    for _ in range(5):
        members.append(start_member(rig))
        let_fall_idle()
        assert awake(rig, members) == members[-2:]
    members[0].await_message("ended its context")
    members[0].ask("step")
    assert replays(rig, members)[0] == 1
    assert_all_like_plain(rig, *members)


@pytest.mark.parametrize("how", ["idleness", "a suspend", "a failed resume"])
def test_a_kept_context_ends_by(rig, pool, how):
    share_gpu(rig, pool, MEMBER + 80 * MIB)
    watcher = rig.start_plain("filler")
    empty = watcher.ask("measure")["free"]
    evicted = start_member(rig, GPUSNAP_IDLE=5 if how == "idleness" else "off")
    start_member(rig).kill()
    assert "ended its context" not in evicted.errors.so_far()
    if how == "a suspend":
        rig.suspend(evicted, "--wake-on-use")
    if how == "a failed resume":
        outsider = start_member(rig, GPUSNAP_POOL="")
        rig.error(RETRY, "resume", evicted.pid)
        outsider.kill()
    wait_until(lambda: watcher.ask("measure")["free"] == empty, "the GPU is empty")
    assert_all_like_plain(rig, evicted)


@contextlib.contextmanager
def deleting_nothing_while_asleep(rig, program, watcher):
    def hold_up(listener):
        with contextlib.ExitStack() as held, contextlib.suppress(OSError):
            while True:
                caller = held.enter_context(listener.accept()[0])
                if rig.state(program) != "suspended":
                    caller.close()

    with socket.socket(socket.AF_UNIX) as listener, ThreadPoolExecutor() as threads:
        listener.bind(f"\0{watcher}")
        listener.listen()
        threads.submit(hold_up, listener)
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def test_a_member_that_is_slow_to_delete_its_last_suspend_still_gives_up_its_context(rig, pool):
    share_gpu(rig, pool, MEMBER + 8 * MIB)
    watcher = uuid.uuid4().hex
    slow = start_member(rig, preload=[PROGRAMS / "libdisk_watcher.so", SHIM], DISK_WATCHER=watcher)
    rig.suspend(slow)
    rig.resume(slow)
    with deleting_nothing_while_asleep(rig, slow, watcher):
        newcomer = start_member(rig)
    assert_all_like_plain(rig, newcomer, slow)


@contextlib.contextmanager
def being_collected(rig):
    with open(rig.store / "gpusnap-store") as marker:
        fcntl.flock(marker, fcntl.LOCK_EX)
        yield


def test_a_member_that_meets_a_collection_leaves_after_it(rig, pool):
    make_room_for(rig, pool, 1)
    first = start_member(rig)
    rig.snapshot(first)
    second = rig.start("buffers")
    let_fall_idle()
    with being_collected(rig):
        second.send("add_zeros", BALLAST)
        time.sleep(0.5)  # nothing shows that the first has been asked
    second.receive()
    assert awake(rig, [first, second]) == [second]
    assert_all_like_plain(rig, first, second)


@pytest.mark.sweep
def test_a_collection_that_never_ends_holds_no_allocation_up_for_ever(rig, pool):
    """If their waits added up, the first would be asked again before the last gave up."""
    make_room_for(rig, pool, 4)
    members = [start_member(rig) for _ in range(4)]
    rig.snapshot(members[0])
    newcomer = start_holder(rig)
    with being_collected(rig):
        assert value(newcomer, ALLOCATE_BALLAST) == OUT_OF_MEMORY
    members[0].await_message("stays awake.*space is being freed")
    assert_all_like_plain(rig, *members)


@pytest.mark.sweep
def test_members_that_fall_idle_in_turn_hold_no_allocation_up_for_ever(rig, pool):
    """If each waited anew after its 15 s pause, one or another would always be waiting."""
    make_room_for(rig, pool, 6)
    first = rig.start("buffers")
    rig.snapshot(first)
    first.finish()
    members = []
    with being_collected(rig):
        for _ in range(6):
            members.append(start_member(rig, GPUSNAP_IDLE=2))
            time.sleep(3.3)
        assert value(start_holder(rig), ALLOCATE_BALLAST) == OUT_OF_MEMORY
    assert_all_like_plain(rig, *members)


@pytest.mark.sweep
def test_an_idle_process_says_that_a_collection_keeps_it_awake(rig):
    rig.snapshot(rig.start("buffers"))
    with being_collected(rig):
        program = rig.start("buffers", GPUSNAP_IDLE=1)
        program.await_message("stays awake.*space is being freed")
    failures = f'failures_total{{pid="{program.pid}",operation="suspend"}} 1\n'
    wait_until(lambda: failures in rig.text("metrics"), "the failure is counted, once")


def test_a_wake_leaves_headroom_if_it_can(rig, pool):
    share_gpu(rig, pool, 2 * MEMBER + 4 * MIB)
    a, b = start_member(rig), start_member(rig)
    assert awake(rig, [a, b]) == [a, b]
    rig.suspend(a, "--wake-on-use")
    a.ask("step")
    assert awake(rig, [a, b]) == [a]
    a.finish()
    outsider = start_member(rig, GPUSNAP_POOL="")
    assert_all_like_plain(rig, b, outsider)


def test_a_resume_makes_room_for_its_context(rig, pool):
    share_gpu(rig, pool, MEMBER + 8 * MIB)
    members = [start_member(rig) for _ in range(2)]
    rig.resume(members[0])
    assert awake(rig, members) == members[:1]
    assert_all_like_plain(rig, *members)


@NEEDS_LIBC
def test_an_allocation_waits_for_a_member_that_has_just_taken_the_memory(rig, pool):
    share_gpu(rig, pool, 400 * MIB)
    saboteur = Saboteur(rig)
    arriving = saboteur.start("buffers", GPUSNAP_LOG="debug")
    arriving.ask("add_zeros", 200 * MIB)
    arriving.ask("scribble_on_zeros")
    other = rig.start("buffers")
    rig.suspend(arriving)
    with saboteur.hanging("driver call"):
        resume = rig.spawn_snapctl("resume", arriving.pid)
        for nth in itertools.count(1):
            saboteur.hang_at(nth)
            if " map:" in arriving.errors.so_far():
                break
        other.send("add_zeros", 200 * MIB)
        time.sleep(0.3)  # nothing shows that it waits
    resume.wait()
    assert other.read_reply() == {}


def test_a_wake_that_runs_out_late_asks_the_others_and_then_pauses(rig, pool):
    make_room_for(rig, pool, 2)
    create = "call('cuMemPoolCreate', (ctypes.c_void_p * 1)(), (ctypes.c_int * 22)(1, 0, 1))"
    failing = start_holder(rig, "start()", create, SIMCUDA_FAIL="cuMemPoolCreate:2+")
    other = start_member(rig)
    rig.suspend(failing, "--wake-on-use")
    failing.send("count()")
    failing.await_message("cannot wake yet")
    assert awake(rig, [other]) == []


@pytest.mark.criu
def test_a_member_that_is_dumped_leaves_its_room_and_takes_it_back(rig, pool):
    make_room_for(rig, pool, 1)
    other, dumped = start_member(rig), start_member(rig)
    with kept_busy(other):
        rig.dump(dumped, "--leave-running", "--timeout=20")
    assert_all_like_plain(rig, dumped, other)


def test_only_members_on_the_same_gpu_are_asked(rig, pool):
    make_room_for(rig, pool, 1)
    rig.environment["SIMCUDA_DEVICES"] = "2"
    elsewhere = start_member(rig, CUDA_VISIBLE_DEVICES=1)
    members = [start_member(rig, CUDA_VISIBLE_DEVICES=0) for _ in range(2)]
    members[0].ask("step")
    assert awake(rig, [elsewhere, *members]) == [elsewhere, members[0]]


def test_memory_that_no_member_can_free_is_refused_as_ever(rig, pool):
    make_room_for(rig, pool, 2)
    outsider, other = start_member(rig, GPUSNAP_POOL=""), start_member(rig)
    greedy = rig.start("buffers")
    greedy.send("add_zeros", 2 * MEMBER)
    assert greedy.wait() == 1
    greedy.await_message("cuMemAlloc")
    assert awake(rig, [outsider, other]) == [outsider]
    other.ask("step")
    assert_all_like_plain(rig, outsider, other)


@contextlib.contextmanager
def kept_busy(*programs):
    stops = threading.Event()

    def work(program):
        while not stops.is_set():
            program.ask_aside("poke", 0)
            program.ask_aside("poke", 0)

    with ThreadPoolExecutor() as threads:
        jobs = [threads.submit(work, program) for program in programs]
        try:
            yield
        finally:
            stops.set()
    for job in jobs:
        job.result()


def test_an_idle_member_goes_before_a_busy_one_and_none_starves(rig, pool):
    make_room_for(rig, pool, 2)
    sleeper = start_member(rig)
    rig.suspend(sleeper, "--wake-on-use")
    busy, idle = start_member(rig), start_member(rig)
    with kept_busy(busy):
        let_fall_idle()
        sleeper.ask("step")
        assert awake(rig, [idle, sleeper]) == [sleeper]
        assert "asleep" not in busy.errors.so_far()
        with kept_busy(sleeper):
            let_fall_idle()
            idle.ask("step")
    assert_all_like_plain(rig, busy, idle, sleeper)


@pytest.mark.sweep
def test_members_that_pause_between_calls_do_not_thrash(rig, pool):
    """Each pause is long enough to look idle at first. Evicting at each would swap 20 times."""
    make_room_for(rig, pool, 1)
    members = [start_member(rig) for _ in range(2)]

    def work(program):
        for _ in range(10):
            program.ask("step")
            time.sleep(0.15)

    with ThreadPoolExecutor() as threads:
        list(threads.map(work, members))
    assert sum(each.errors.so_far().count("woken") for each in members) <= 10
    assert_all_like_plain(rig, *members)


def test_a_stopped_member_is_passed_over_and_a_killed_one_is_missed_by_none(rig, pool):
    make_room_for(rig, pool, 2)
    stopped, idle = start_member(rig), start_member(rig)
    let_fall_idle()
    stopped.signal(signal.SIGSTOP)
    newcomer = start_member(rig)
    assert awake(rig, [idle, newcomer]) == [newcomer]
    stopped.kill()
    idle.ask("step")
    assert awake(rig, [idle, newcomer]) == [idle, newcomer]
    assert_all_like_plain(rig, idle, newcomer)


def test_a_table_that_others_can_write_is_refused(rig, pool):
    make_room_for(rig, pool, 2)
    start_member(rig)
    (table,) = Path("/dev/shm").glob(f"gpusnap-pool*-{pool.split()[0]}*")
    table.chmod(0o666)
    program = start_member(rig)
    program.await_message("cannot join the pool .* not this user's alone")
    assert_all_like_plain(rig, program)


@pytest.mark.sweep
def test_32_members_under_random_requests_and_kills(rig, pool):
    """Each member pokes a word of its own, so that none could pass with another's memory."""
    share_gpu(rig, pool, 6 * 42 * MIB)
    counts = dict.fromkeys(["replies", "kills", "kills in a swap"], 0)
    living, killed, ends = {}, set(), threading.Event()

    def live(number, source):
        program = living[number] = rig.spawn("buffers", GPUSNAP_IDLE=source.choice(["off", 0.2]))
        answers = []
        for question in ["", f"poke {4 * number}", *["step"] * 8]:
            if question:
                ends.wait(source.expovariate(2))
                program.send(question)
            line = program.read_line()
            if line is None:
                assert program in killed, f"{question!r} hung or failed: {program.errors.so_far()}"
                break
            answers.append((question, json.loads(line)))
            if ends.is_set():
                break
        del living[number]
        killed.add(program)
        program.kill()
        return answers[1:]

    def serve(number):
        source, lives = random.Random(number), []
        while not ends.is_set():
            lives.append(live(number, source))
        return lives

    def kill_one(source):
        states = {each["pid"]: each["state"] for each in rig.json("ps")}
        candidates = [each for each in list(living.values()) if each.pid in states]
        swapping = [each for each in candidates if states[each.pid].endswith("ing")]
        swapping = [each for each in swapping if states[each.pid] != "running"]
        if candidates:
            victim = source.choice(swapping or candidates)
            killed.add(victim)
            victim.process.kill()
            counts["kills"] += 1
            counts["kills in a swap"] += bool(swapping)

    with ThreadPoolExecutor(32) as threads:
        jobs = [threads.submit(serve, number) for number in range(32)]
        try:
            wait_until(lambda: len(living) == 32, "all have started")
            source, deadline = random.Random(0), time.monotonic() + STRESS_S
            while time.monotonic() < deadline or not counts["kills"]:
                time.sleep(0.2)
                kill_one(source)
        finally:
            ends.set()

    rig.environment["SIMCUDA_DEVICE_FILE"] += "-plain"
    for job in jobs:
        longest = max(job.result(), key=len)
        expected = rig.plain_replies(["buffers"], [question for question, _ in longest])
        for answers in job.result():
            assert [reply for _, reply in answers] == expected[: len(answers)]
            counts["replies"] += len(answers)
    print(counts)
    assert counts["replies"] > 0
