"""Sleeping when idle, and waking on use."""

import signal
from pathlib import Path

import pytest

from e2e.program import wait_until
from e2e.rig import REFUSED, USAGE
from e2e.tree import MIB, RUNNER

agnostic = pytest.mark.driver_agnostic


def status(rig, program):
    return rig.json("status", program.pid)


def doze(rig, program, *words):
    report = rig.suspend(program, "--wake-on-use", *words)
    assert status(rig, program)["wakes_on_use"]
    return report


def assert_asleep(rig, program, replays):
    now = status(rig, program)
    assert (now["state"], now["wakes_on_use"], now["replays"]) == ("suspended", True, replays)


@pytest.mark.parametrize("name", ["buffers", "contexts", "per_thread_streams"])
def test_the_next_call_wakes_it(rig, name):
    program = rig.start(name)
    for cycle in range(2):
        assert doze(rig, program)["engine"] == "replay"
        assert_asleep(rig, program, cycle)
        program.ask("step")
    assert not status(rig, program)["wakes_on_use"]
    rig.assert_unharmed(program)


def test_it_sleeps_whenever_it_is_idle_and_keeps_one_snapshot(rig):
    program = rig.start_plain("buffers", through=[RUNNER, "run", "--idle=50ms", "--log=info"])
    for _ in range(3):
        rig.await_state(program, "suspended")
        program.ask("step")
        program.await_message(r"woken by cu\w+, which waited")
    rig.await_state(program, "suspended")
    assert status(rig, program)["idle_s"] == 0.05
    wait_until(lambda: len(rig.listed()) == 1, "the older snapshots have gone")
    rig.assert_like_plain(program)


def test_no_result_changes_when_it_sleeps_at_every_pause(rig):
    program = rig.start("poller", GPUSNAP_IDLE="1ms")
    program.ask("watch")
    for _ in range(15):
        program.ask("step")
        program.ask("await_rounds")
        program.ask("new_thread")
    rig.await_state(program, "suspended")
    rig.assert_like_plain(program)


@pytest.mark.parametrize("engine", ["replay", "memory"])
def test_polls_are_answered_and_do_not_wake_it(rig, engine):
    program = rig.start("poller")
    doze(rig, program, "--engine", engine)
    program.ask("poll")
    program.ask("watch")
    program.ask("await_rounds")
    assert_asleep(rig, program, 0)
    program.ask("new_thread")
    program.ask("await_rounds")
    doze(rig, program, "--engine", engine)
    program.ask("ask_badly")  # only the driver can say how that fails
    rig.assert_unharmed(program)


def test_polls_are_answered_in_a_suspend_that_does_not_wake_on_use_too(rig):
    program = rig.start("poller")
    program.ask("watch")
    rig.suspend(program)
    program.ask("poll")
    program.ask("await_rounds")
    assert rig.state(program) == "suspended"
    rig.resume(program)
    rig.assert_unharmed(program)


@pytest.mark.gpu
def test_the_runtimes_polls_neither_keep_it_awake_nor_wake_it(rig):
    program = rig.start("static_runtime", GPUSNAP_IDLE="0.2", GPUSNAP_LOG="info")
    program.ask("watch")
    rig.await_state(program, "suspended")
    program.ask_aside("rounds")
    assert "woken" not in program.errors.so_far()
    program.ask("step")
    rig.assert_like_plain(program)


def test_a_busy_program_or_a_long_kernel_keeps_it_awake(rig):
    busy, spinner = (rig.start(name, GPUSNAP_IDLE=1) for name in ("busy_threads", "spinner"))
    busy.ask("step")
    spinner.ask("spin")
    replays = [status(rig, each)["replays"] for each in (busy, spinner)]
    clock = rig.start("buffers", GPUSNAP_IDLE=1.5)
    rig.await_state(clock, "suspended")
    assert [status(rig, each)["replays"] for each in (busy, spinner)] == replays
    spinner.ask("stop")
    rig.await_state(spinner, "suspended")
    assert not spinner.errors.so_far()
    spinner.ask("step")
    rig.assert_like_plain(spinner)
    rig.assert_like_plain(busy)


@agnostic
def test_a_plain_suspend_keeps_it_suspended(rig):
    program = rig.start("buffers")
    doze(rig, program)
    rig.suspend(program)
    program.send("step")
    assert not status(rig, program)["wakes_on_use"]
    assert not program.has_replied()
    rig.suspend(program, "--wake-on-use")
    program.receive()
    rig.suspend(program)
    assert "resume it first" in rig.error(REFUSED, "suspend", program.pid, "--wake-on-use")
    rig.resume(program)
    doze(rig, program)
    rig.resume(program)
    rig.assert_unharmed(program)


@agnostic
def test_a_snapshot_wakes_it_first(rig):
    program = rig.start("buffers")
    doze(rig, program)
    assert not rig.snapshot(program)["for_suspend"]
    doze(rig, program)
    program.signal(signal.SIGUSR2)
    program.await_message("on the device")
    rig.assert_unharmed(program)


@pytest.mark.criu
def test_a_sleeping_member_is_dumped_and_its_copy_sleeps_too(rig, pool):
    program = rig.start("buffers", GPUSNAP_IDLE="0.1", GPUSNAP_POOL=pool)
    program.ask("step")
    rig.await_state(program, "suspended")
    rig.dump(program, "--leave-running", "--tag", "warm")
    copy = rig.copy_of(program, dump="warm")
    for each in program, copy:
        rig.await_state(each, "suspended")
        each.ask("step")
        assert "gpusnap-pool" in Path(f"/proc/{each.pid}/maps").read_text()
        rig.assert_like_plain(each)


def test_the_drivers_checkpoint_is_never_left_to_a_use(rig):
    program = rig.start("unsupported")
    program.ask("array")
    words = "suspend", program.pid, "--wake-on-use", "--engine", "driver"
    assert "fails for good" in rig.error(REFUSED, *words)
    assert doze(rig, program)["engine"] == "memory"
    program.ask("step")
    program.ask("use")
    rig.assert_unharmed(program)


@pytest.mark.simulated
def test_on_a_full_gpu_the_call_waits_until_there_is_room(rig):
    rig.environment["SIMCUDA_DEVICE_FILE"] = str(rig.folder / "gpu")
    rig.environment["SIMCUDA_MEMORY"] = str(256 * MIB)
    program, filler = rig.start("buffers"), rig.start_plain("filler")
    doze(rig, program)
    filler.ask("leave_only", 0)
    program.send("step")
    program.await_message("cannot wake yet")
    assert not program.has_replied()
    filler.finish()
    program.receive()
    rig.assert_unharmed(program)
    assert program.errors.whole().count("cannot wake yet") == 1


@agnostic
def test_one_that_cannot_sleep_says_why_and_runs_on(rig):
    (rig.folder / "file").touch()
    program = rig.start("buffers", GPUSNAP_IDLE="10ms", GPUSNAP_STORE=rig.folder / "file/store")
    program.await_message("it stays awake: .*file/store")
    rig.assert_unharmed(program)


def test_a_lender_wakes_for_a_borrower_and_they_then_sleep_together(rig):
    rig.environment["SIMCUDA_DEVICE_FILE"] = str(rig.folder / "gpu")
    lender, borrower = rig.start("ipc"), rig.start("ipc")
    lender.ask("allocate", 0, 3 * MIB)
    lender.ask("export", 0, 0, "block")
    doze(rig, lender)
    assert borrower.ask("open", 0, "block")["status"] == 0
    assert rig.state(lender) in ("running", "resuming")
    doze(rig, borrower)
    assert rig.state(lender) == "suspended"
    assert borrower.ask("peek", 0) == lender.ask("peek", 0)


@agnostic
def test_bad_settings_are_named(rig):
    assert "not a duration" in rig.error(USAGE, "run", "--idle", "soon", "true")
    assert "63 bytes" in rig.error(USAGE, "run", "--pool", "x" * 64, "true")
    program = rig.start("buffers", GPUSNAP_IDLE="soon", GPUSNAP_POOL=" Off ")
    program.await_message("ignoring GPUSNAP_IDLE")
    now = status(rig, program)
    assert (now["idle_s"], now["pool"]) == (None, None)
    rig.assert_unharmed(program)
