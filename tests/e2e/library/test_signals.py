"""The trigger signal, and the settings that the library reads."""

import os
import shlex
import signal

import pytest

from e2e import tree
from e2e.holding import HOLDER, PYTHON, start_holder, value

SNAPSHOT_LINE = r"gpusnap: snapshot (\w+):"
tells_handlers_apart = pytest.mark.skipif(
    tree.thread_sanitized(), reason="ThreadSanitizer puts one handler of its own in place of all"
)


def test_the_signal_takes_a_snapshot_and_the_program_runs_on(rig):
    program = rig.start("buffers", GPUSNAP_TAG="nightly")
    taken = []
    for _ in range(2):
        program.ask("step")
        program.signal()
        taken.append(program.await_message(SNAPSHOT_LINE)[1])
    assert rig.listed() == taken
    assert rig.json("show", "nightly")["id"] == taken[-1]
    rig.await_state(program, "running")
    rig.assert_unharmed(program)


@pytest.mark.driver_agnostic
def test_a_signal_before_cuda_is_used_only_says_so(rig):
    program = rig.start("own_handler")
    program.signal()
    program.await_message("gpusnap: .*no GPU state")
    program.ask("open")
    rig.assert_unharmed(program)
    assert rig.listed() == []


def test_the_signal_can_suspend(rig):
    program = rig.start("buffers", GPUSNAP_ON_SIGNAL="suspend")
    program.signal()
    rig.await_state(program, "suspended")
    rig.resume(program)
    rig.assert_unharmed(program)


@pytest.mark.parametrize(
    "order",
    [
        "install open",
        "open install",
        pytest.param("open install compile", marks=tells_handlers_apart),
        "compile open install",
    ],
)
def test_the_programs_handler_runs_beside_the_snapshot(rig, order):
    program = rig.start("own_handler")
    for command in order.split():
        program.ask(command)
    taken = []
    for _ in range(2):
        program.signal()
        assert program.ask_aside("await_signal") == {"sender": os.getpid()}
        taken.append(program.await_message(SNAPSHOT_LINE)[1])
    assert program.ask("count_unawaited") == {"signals": 0}
    assert rig.listed() == taken
    program.ask("step")
    rig.assert_like_plain(program)


@pytest.mark.driver_agnostic
def test_a_compilers_crash_handler_neither_ends_the_process_nor_undoes_its_settings(rig):
    program = rig.start("own_handler")
    for command in "open", "compile", "ignore_term":
        program.ask(command)
    for _ in range(2):
        program.signal()
        program.await_message(SNAPSHOT_LINE)
        program.signal(signal.SIGTERM)
    program.ask("step")
    rig.assert_like_plain(program)


@pytest.mark.driver_agnostic
def test_a_signal_that_the_program_raises_for_its_own_handler_is_no_request(rig):
    program = rig.start("own_handler")
    for command in "open", "install", "raise":
        program.ask(command)
    assert program.ask_aside("await_signal") == {"sender": program.pid}
    snapshot = rig.snapshot(program)["id"]
    rig.assert_unharmed(program)
    assert rig.listed() == [snapshot]


@tells_handlers_apart
def test_a_shell_with_a_trap_on_exit_lives_and_one_on_the_signal_runs(rig):
    for trap in "'kill $w' EXIT", "'echo trapped >&2' USR2":
        script = f"trap {trap}; {shlex.join(HOLDER)} <&0 & w=$!; wait; wait"
        program = rig.start("/bin/bash", "-c", script, **PYTHON)
        program.signal()
        program.await_message(SNAPSHOT_LINE)
        assert value(program, "count(), os.getppid()") == [1, program.pid]
    assert "trapped" in program.errors.so_far()


@pytest.mark.driver_agnostic
def test_a_program_can_raise_the_signal_once_it_has_compiled(rig):
    program = rig.start("own_handler")
    for command in "open", "compile", "raise":
        program.ask(command)
    program.await_message(SNAPSHOT_LINE)


@pytest.mark.parametrize("front", ["pass", "start()"], ids=["launcher", "with GPU state"])
@pytest.mark.parametrize("action", ["snapshot", "suspend"])
def test_the_signal_reaches_the_workers_of_a_front_process(rig, front, action):
    workers = "workers = [start_child(), start_child()]"
    program = start_holder(rig, front, workers, GPUSNAP_ON_SIGNAL=action)
    program.signal()
    taken = {program.await_message(SNAPSHOT_LINE)[1] for _ in range(2 + (front != "pass"))}
    assert set(rig.listed()) == taken
    if action == "suspend":
        states = {each["state"] for each in rig.json("status", program.pid)["processes"]}
        assert states == {"suspended"}
        rig.resume(program)
    assert value(program, "[ask(worker, 'count()') for worker in workers]") == [1, 1]
    assert value(program, "os.waitpid(-1, os.WNOHANG)") == [0, 0]


@pytest.mark.driver_agnostic
@pytest.mark.parametrize("setting", ["usr1", " SIGUSR1 ", "10"])
def test_the_trigger_can_be_changed(rig, setting):
    program = rig.start("buffers", GPUSNAP_SIGNAL=setting)
    program.signal(signal.SIGUSR1)
    snapshot = program.await_message(SNAPSHOT_LINE)[1]
    assert rig.listed() == [snapshot]


@pytest.mark.driver_agnostic
@pytest.mark.parametrize("setting", ["none", "usr1"])
def test_a_signal_that_is_not_the_trigger_keeps_its_default_action(rig, setting):
    program = rig.start("buffers", GPUSNAP_SIGNAL=setting)
    rig.snapshot(program)
    program.signal()
    assert program.wait() == -signal.SIGUSR2


@pytest.mark.driver_agnostic
def test_each_bad_setting_is_named_once_and_ends_nothing(rig):
    bad = {
        "GPUSNAP_SIGNAL": "loud",
        "GPUSNAP_ON_SIGNAL": "panic",
        "GPUSNAP_LOG": "chatty",
        "GPUSNAP_TAG": "latest",
    }
    if "GPUSNAP_ARENA" not in rig.environment:  # where it is set, the default would not do
        bad["GPUSNAP_ARENA"] = "somewhere"
    program = rig.start("buffers", **bad)
    rig.cycle(program)
    rig.assert_unharmed(program)
    lines = program.errors.whole().splitlines()
    for name, setting in bad.items():
        (complaint,) = (line for line in lines if name in line)
        assert complaint.startswith("gpusnap: ")
        assert setting in complaint


@pytest.mark.driver_agnostic
def test_empty_settings_are_unset_and_a_quiet_run_says_nothing(rig):
    program = rig.start("buffers", GPUSNAP_SIGNAL="", GPUSNAP_LOG="")
    rig.cycle(program)
    rig.assert_unharmed(program)
    assert program.errors.whole() == ""


@pytest.mark.driver_agnostic
@pytest.mark.parametrize(
    ("setting", "place"),
    [("a store/née", "a store/née"), ("~/saved", "home/saved"), ("", "data/gpusnap")],
    ids=["relative", "home", "default"],
)
def test_the_store_is_where_the_setting_says(rig, setting, place):
    program = rig.start(
        "buffers",
        GPUSNAP_STORE=setting,
        HOME=rig.folder / "home",
        XDG_DATA_HOME=rig.folder / "data",
    )
    snapshot = rig.snapshot(program)["id"]
    assert rig.listed("--store", rig.folder / place) == [snapshot]
    assert (rig.folder / place).stat().st_mode & 0o777 == 0o700
