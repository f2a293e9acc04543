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
        ("array", "array"),
    ],
)
def test_memory_that_cannot_be_made_again_is_refused_until_it_is_freed(rig, thing, name):
    program = rig.start("unsupported")
    program.ask(thing)
    assert_suspend_refused(rig, program, name)
    assert re.search(name, str(rig.json("status", program.pid)["reasons"]), re.IGNORECASE)
    assert rig.listed() == []
    program.ask("use")
    program.ask("release")
    rig.cycle(program)
    rig.assert_unharmed(program)


def test_a_snapshot_is_never_partial(rig):
    program = rig.start("unsupported")
    program.ask("device_heap")
    assert_suspend_refused(rig, program, "malloc")
    assert "malloc" in rig.error(REFUSED, "snapshot", program.pid)
    rig.assert_unharmed(program)


@simulated
@pytest.mark.parametrize("thing", ["second_gpu", "idle_second_gpu"])
def test_gpus_of_different_kinds_go_to_the_driver(rig, thing):
    rig.environment["SIMCUDA_GPUS"] = "0,1:Other GPU:80"
    program = rig.start("unsupported")
    program.ask(thing)
    assert_suspend_refused(rig, program, "compute capabilities")
    assert rig.suspend(program)["engine"] == "driver"
    rig.resume(program)
    rig.assert_unharmed(program)


@simulated
def test_what_rules_out_replay_still_allows_a_snapshot(rig):
    program = rig.start("unsupported")
    program.ask("newer_entry_point")
    assert_suspend_refused(rig, program, "cuFutureFeature")
    snapshot = rig.snapshot(program)["id"]
    assert "cuFutureFeature" in rig.text("show", snapshot)
    assert "cuFutureFeature" in rig.error(REFUSED, "restore", snapshot, "--", "true")
    rig.assert_unharmed(program)


@pytest.mark.driver_agnostic
def test_a_new_process_cannot_be_given_graphs(rig):
    program = rig.start("unsupported")
    program.ask("graph")
    snapshot = rig.snapshot(program)["id"]
    assert "cuGraphInstantiate(<1 nodes>" in rig.text("log", snapshot)
    assert "graphs" in rig.error(REFUSED, "restore", snapshot, "--", "true")


@pytest.mark.parametrize("leak", ["leak_from_kernel", "leak_from_host", "leak_to_pinned"])
def test_a_stored_address_of_a_global_is_refused_until_it_is_gone(rig, leak):
    program = rig.start("global_addresses")
    program.ask(leak)
    assert_suspend_refused(rig, program, "counter")
    program.ask("use_leak")
    program.ask("free_leak")
    rig.cycle(program)
    rig.assert_unharmed(program)
