"""What the log cannot rebuild is refused by name, and the program comes to no harm."""

import re

import pytest

from .rig import REFUSED

simulated = pytest.mark.simulated


def assert_suspend_refused(rig, program, name):
    listed = rig.listed()
    complaint = rig.error(REFUSED, "suspend", program.pid, "--engine=replay")
    assert re.search(name, complaint, re.IGNORECASE)
    assert rig.state(program) == "running"
    assert rig.listed() == listed


@pytest.mark.parametrize(
    ("thing", "name"),
    [
        ("managed", "managed"),
        ("pool", "pool"),
        ("array", "array"),
    ],
)
def test_memory_that_cannot_be_saved_is_refused_until_it_is_freed(rig, thing, name):
    program = rig.start("unsupported")
    program.ask(thing)
    assert_suspend_refused(rig, program, name)
    assert re.search(name, rig.error(REFUSED, "snapshot", program.pid), re.IGNORECASE)
    assert re.search(name, str(rig.json("status", program.pid)["reasons"]), re.IGNORECASE)
    assert rig.listed() == []
    program.ask("use")
    program.ask("release")
    rig.cycle(program)
    rig.assert_unharmed(program)


@pytest.mark.parametrize(
    ("thing", "name"),
    [
        ("device_heap", "malloc"),
        pytest.param("second_gpu", "GPUs|one GPU", marks=simulated),
        pytest.param("idle_second_gpu", "GPUs", marks=simulated),
    ],
)
def test_a_snapshot_is_never_partial(rig, thing, name):
    rig.environment["SIMCUDA_DEVICES"] = "2"
    program = rig.start("unsupported")
    program.ask(thing)
    assert_suspend_refused(rig, program, name)
    assert re.search(name, rig.error(REFUSED, "snapshot", program.pid))
    rig.assert_unharmed(program)


@pytest.mark.parametrize(
    ("thing", "name"),
    [("graph", "graph"), pytest.param("newer_entry_point", "cuFutureFeature", marks=simulated)],
)
def test_what_rules_out_replay_still_allows_a_snapshot(rig, thing, name):
    program = rig.start("unsupported")
    program.ask(thing)
    assert_suspend_refused(rig, program, name)
    snapshot = rig.snapshot(program)["id"]
    assert re.search(name, rig.text("show", snapshot), re.IGNORECASE)
    assert re.search(name, rig.error(REFUSED, "restore", snapshot, "--", "true"), re.IGNORECASE)
    program.ask("use")
    rig.assert_unharmed(program)


def test_a_destroyed_graph_is_no_obstacle(rig):
    program = rig.start("unsupported")
    for command in ["graph", "use", "release"]:
        program.ask(command)
    rig.cycle(program)
    rig.assert_unharmed(program)


@pytest.mark.parametrize("leak", ["leak_from_kernel", "leak_from_host", "leak_to_pinned"])
def test_a_stored_address_of_a_global_is_refused_until_it_is_gone(rig, leak):
    program = rig.start("global_addresses")
    program.ask(leak)
    assert_suspend_refused(rig, program, "counter")
    program.ask("use_leak")
    program.ask("free_leak")
    rig.cycle(program)
    rig.assert_unharmed(program)


def test_legacy_ipc_fails_with_a_message(rig):
    program = rig.start("unsupported")
    assert program.ask_aside("legacy_ipc")["status"] != 0
    program.await_message("gpusnap: .*(IPC|cuIpcGetMemHandle)")
    rig.cycle(program)
    rig.assert_unharmed(program)
