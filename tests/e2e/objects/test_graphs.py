"""CUDA graphs and their execs. Each scenario is in tests/programs/graphs."""

import re

import pytest

from e2e.program import wait_until
from e2e.rig import REFUSED

CAPTURED = [
    "fork",
    "exec_alone",
    "launch_attributes",
    "programmatic_launch",
    "large_shared_memory",
    "packed_parameters",
    "library_kernels",
    "host_work",
    "memsets_and_copies",
    "external_events",
    "timing_events",
    "extended_capture",
    "global",
]
BUILT = [
    "every_type",
    "tagged_nodes",
    "memory_operations",
    "kernel_handle",
    "embedded_graphs",
    "late_nodes",
    "edge_data",
    "mixed_edges",
    "moved_child",
    "node_attributes",
    "held_parameters",
    "replaced_nodes",
    "clones",
    "empty",
    "churn",
    "two_contexts",
]
UPDATED = [
    "node_updates",
    "child_update",
    "event_updates",
    "disabled_nodes",
    "recapture",
    "mixed_updates",
    "own_update",
    "update_after_edits",
    "failed_updates",
    "edge_order",
    "flags",
    "update_to_global",
    "moved_memory",
]

each_family = pytest.mark.parametrize(
    "family", [CAPTURED, BUILT, UPDATED], ids=["captured", "built", "updated"]
)


def assert_replay_refused(rig, program, cause):
    complaint = rig.error(REFUSED, "suspend", program.pid, "--engine=replay")
    assert re.search(cause, complaint, re.IGNORECASE)
    assert rig.state(program) == "running"


def cycle_by_driver(rig, program):
    assert rig.suspend(program)["engine"] == "driver"
    rig.resume(program)


@pytest.mark.parametrize("scenario", CAPTURED + BUILT + UPDATED)
@pytest.mark.sweep
def test_a_graph_is_replayed(rig, scenario):
    program = rig.start("graphs", scenario)
    assert rig.json("status", program.pid)["engine"] == "replay"
    rig.step_through_replays(program)
    rig.assert_unharmed(program)


@pytest.mark.driver_agnostic
@each_family
def test_graphs_that_never_ran_outlast_two_replays_in_a_row(rig, family):
    program = rig.start("graphs", *family)
    rig.cycle(program)
    rig.cycle(program)
    program.ask("step")
    rig.assert_unharmed(program)


@pytest.mark.driver_agnostic
@each_family
@pytest.mark.sweep
def test_replayed_graphs_outlast_the_other_engines(rig, family):
    program = rig.start("graphs", *family)
    for engine in "replay", "driver", "memory":
        program.ask("step")
        rig.suspend(program, "--engine", engine)
        rig.resume(program)
    rig.assert_unharmed(program)


@pytest.mark.criu
@each_family
def test_a_copy_has_the_graphs(rig, family):
    program = rig.start("graphs", *family)
    program.ask("step")
    assert rig.dump(program)["engine"] == "replay"
    copy = rig.copy_of(program)
    copy.ask("step")
    rig.cycle(copy)
    rig.assert_unharmed(copy)


def destructions(program):
    return set(program.ask_aside("count").values())


def assert_each_destroyed_once_when_released(rig, program):
    program.ask_aside("release_spares")
    rig.cycle(program)
    assert destructions(program) == {0}
    program.ask_aside("release_all")
    wait_until(lambda: 0 not in destructions(program), "every destructor has run")
    rig.cycle(program)
    assert destructions(program) == {1}
    program.finish()


def test_a_user_object_ends_with_its_last_owner_and_not_in_a_suspend(rig):
    program = rig.start("user_objects")
    rig.cycle(program)
    assert_each_destroyed_once_when_released(rig, program)


@pytest.mark.criu
def test_a_copy_has_the_user_objects(rig):
    program = rig.start("user_objects")
    rig.dump(program)
    assert_each_destroyed_once_when_released(rig, rig.copy_of(program))


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param("conditional", marks=pytest.mark.gpu),
        "allocation",
        "device_launch",
        "device_update",
    ],
)
def test_a_graph_that_cannot_be_rebuilt_goes_to_the_driver(rig, scenario):
    program = rig.start("graphs", scenario, "fork")
    program.ask("step")
    assert rig.json("status", program.pid)["engine"] == "driver"
    assert_replay_refused(rig, program, "graph")
    cycle_by_driver(rig, program)
    rig.assert_unharmed(program)


@pytest.mark.parametrize("scenario", ["freed_module", "freed_event", "freed_memory"])
def test_an_exec_that_outlived_what_it_uses_goes_to_the_driver_until_it_is_destroyed(rig, scenario):
    program = rig.start("graphs", scenario)
    program.ask("step")
    assert_replay_refused(rig, program, "graph")
    cycle_by_driver(rig, program)
    program.ask("destroy_execs")
    rig.cycle(program)
    rig.assert_unharmed(program)


def test_a_graph_that_outlived_its_module_is_never_read(rig):
    program = rig.start("graphs", "graph_of_freed_module")
    assert_replay_refused(rig, program, "graph")
    assert rig.suspend(program, "--engine=memory")["engine"] == "memory"
    rig.resume(program)
    rig.assert_unharmed(program)
