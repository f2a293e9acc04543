"""After a replay, instantiated graphs are built while the program runs."""

import pytest

from e2e.by_hand import BEGIN, LOAD, RELEASE, RESUME, Operation
from e2e.objects.test_graphs import assert_replay_refused, each_family
from e2e.tree import MIB

GRAPHS = 40
AT_RESUME = 2 * GRAPHS + 1  # the program instantiates each, and so does its first suspend


def resume_and_hold(rig, program):
    """The resume builds what is left only once its client has hung up."""
    assert rig.suspend(program)["engine"] == "replay"
    return Operation(program, RESUME, BEGIN, LOAD, RELEASE).socket


@pytest.fixture
def small_gpu(rig):
    rig.environment["SIMCUDA_MEMORY"] = str(160 * MIB)
    rig.environment["SIMCUDA_DEVICE_FILE"] = str(rig.folder / "device")


@each_family
def test_the_programs_own_calls_build_what_they_need(rig, family):
    program = rig.start("graphs", *family)
    for _ in range(2):
        with resume_and_hold(rig, program):
            program.ask("step")
    rig.assert_unharmed(program)


@pytest.mark.simulated
def test_a_request_builds_only_its_own_graph_and_the_resume_the_rest(rig):
    program = rig.start("many_graphs", SIMCUDA_FAIL=f"cuGraphInstantiateWithFlags:{AT_RESUME + 2}")
    with resume_and_hold(rig, program):
        for index in 30, 7, 30:
            program.ask("request", index)
        assert rig.state(program) == "running"
        assert "failing" not in program.errors.so_far()
    program.await_message("simcuda: failing")
    rig.assert_unharmed(program)  # the one that failed is built at its launch


@pytest.mark.simulated
def test_a_graph_that_could_not_be_built_outlasts_each_engine(rig):
    program = rig.start("many_graphs", SIMCUDA_FAIL=f"cuGraphInstantiateWithFlags:{AT_RESUME}")
    for engine in "replay", "memory", "driver", "replay":
        rig.suspend(program, "--engine", engine)
        rig.resume(program)
    program.await_message("simcuda: failing")
    rig.assert_unharmed(program)


def test_a_change_to_a_kernel_comes_after_the_graphs_that_use_it(rig):
    program = rig.start("many_graphs")
    with resume_and_hold(rig, program):
        program.ask("lower_limit")
        program.ask("step")
    rig.assert_like_plain(program)


@pytest.mark.simulated
def test_a_suspend_does_not_try_them_again_after_mere_requests(rig):
    program = rig.start("many_graphs", SIMCUDA_FAIL=f"cuGraphCreate:{AT_RESUME}")
    rig.cycle(program)
    program.ask("request", 3)
    program.ask("step")
    assert rig.suspend(program)["engine"] == "replay"
    assert "failing" not in program.errors.so_far()


@pytest.mark.parametrize("change", ["lower_limit", "unload"])
def test_it_does_after_a_change_to_what_they_use(rig, change):
    program = rig.start("many_graphs")
    rig.cycle(program)
    program.ask(change)
    assert_replay_refused(rig, program, "graph")


def test_a_graph_that_was_never_instantiated_is_always_tried(rig):
    program = rig.start("many_graphs")
    program.ask("keep_plain_graph")
    rig.cycle(program)
    program.ask("lower_limit")
    assert_replay_refused(rig, program, "graph")


def test_each_operation_may_come_while_they_are_being_built(rig):
    program = rig.start("many_graphs")
    rig.suspend(program)
    for engine in "replay", "replay", "memory", "replay", "driver", "replay":
        rig.resume(program)
        rig.suspend(program, "--engine", engine)
    rig.resume(program)
    rig.json("snapshot", program.pid)
    rig.assert_unharmed(program)


@pytest.mark.simulated
@pytest.mark.usefixtures("small_gpu")
def test_another_process_cannot_take_the_memory_of_the_graphs(rig):
    program, filler = rig.start("many_graphs"), rig.start("filler")
    with resume_and_hold(rig, program):
        assert filler.ask_aside("leave_only", 0)["free"] < 2 * MIB
        program.ask("step")
    filler.kill()
    rig.assert_like_plain(program)


@pytest.mark.simulated
@pytest.mark.usefixtures("small_gpu")
def test_nor_can_the_program(rig):
    program = rig.start("many_graphs")
    with resume_and_hold(rig, program):
        program.send("take_all_memory")
        assert rig.state(program) == "running"
    program.receive()
    rig.assert_unharmed(program)


@pytest.mark.simulated
@pytest.mark.usefixtures("small_gpu")
def test_on_a_full_gpu_the_resume_builds_them_all_first(rig):
    program = rig.start("many_graphs", SIMCUDA_FAIL=f"cuGraphInstantiateWithFlags:{3 * GRAPHS}")
    filler = rig.start("filler")
    filler.ask_aside("leave_only", 4 * MIB)
    rig.suspend(program)
    assert b"cuGraphInstantiate" in rig.run_snapctl("resume", program.pid).stderr
    rig.resume(program)
    filler.kill()
    rig.assert_unharmed(program)
