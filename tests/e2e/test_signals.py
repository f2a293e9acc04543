"""The trigger signal, and the settings that the library reads."""

import os
import signal

import pytest

SNAPSHOT_LINE = r"gpusnap: snapshot (\w+):"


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


def test_a_handler_from_before_cuda_runs_beside_the_snapshot(rig):
    program = rig.start("own_handler")
    program.ask("install")
    program.ask("open")
    program.signal()
    assert program.ask_aside("await_signal") == {"sender": os.getpid()}
    snapshot = program.await_message(SNAPSHOT_LINE)[1]
    assert rig.listed() == [snapshot]
    program.ask("step")
    rig.assert_like_plain(program)


def test_a_later_handler_takes_the_signal_and_snapctl_needs_none(rig):
    program = rig.start("own_handler")
    program.ask("open")
    program.ask("install")
    program.signal()
    assert program.ask_aside("await_signal") == {"sender": os.getpid()}
    snapshot = rig.snapshot(program)["id"]
    assert rig.listed() == [snapshot]
    rig.cycle(program)
    assert program.ask("count_unawaited") == {"signals": 0}
    rig.assert_unharmed(program)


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
    for name, value in bad.items():
        (complaint,) = (line for line in lines if name in line)
        assert complaint.startswith("gpusnap: ")
        assert value in complaint


@pytest.mark.driver_agnostic
def test_empty_settings_are_unset_and_a_quiet_run_says_nothing(rig):
    program = rig.start("buffers", GPUSNAP_SIGNAL="", GPUSNAP_LOG="", GPUSNAP_TAG="")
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
