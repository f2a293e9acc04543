"""The driver and memory engines, and the choice among the three."""

import pytest

from e2e.rig import FAILED, REFUSED, RETRY, USAGE
from e2e.tree import MIB

simulated = pytest.mark.simulated


def cycle(rig, program, *words):
    engine = rig.suspend(program, *words)["engine"]
    assert rig.state(program) == "suspended"
    assert rig.resume(program)["engine"] == engine
    return engine


@pytest.mark.parametrize("thing", ["array", "device_heap"])
def test_auto_falls_back_on_the_driver(rig, thing):
    program = rig.start("unsupported")
    program.ask(thing)
    assert rig.json("status", program.pid)["engine"] == "driver"
    for _ in range(2):
        assert cycle(rig, program) == "driver"
        program.ask("use")
    rig.assert_unharmed(program)


@pytest.mark.parametrize("name", ["buffers", "host_memory", "streams"])
def test_the_engines_may_follow_one_another(rig, name):
    program = rig.start(name)
    for engine in "driver", "replay", "memory", "driver":
        program.ask("step")
        assert cycle(rig, program, "--engine", engine.upper()) == engine
    rig.assert_unharmed(program)


def test_a_stale_address_found_while_saving_changes_the_engine(rig):
    program = rig.start("global_addresses")
    program.ask("leak_from_kernel")
    assert cycle(rig, program) == "driver"
    program.ask("use_leak")
    rig.assert_unharmed(program)


@pytest.mark.driver_agnostic
@pytest.mark.parametrize(
    ("thing", "possible", "remedy"),
    [
        ("pool", ["replay", "driver", "memory", "snapshot", "dump"], ""),
        ("array", ["driver", "memory", "snapshot", "dump"], "destroy them"),
        ("managed", ["memory", "snapshot"], "use cudaMalloc"),
    ],
)
def test_status_says_what_is_possible_and_what_to_do(rig, thing, possible, remedy):
    program = rig.start("unsupported")
    program.ask(thing)
    status = rig.json("status", program.pid)
    assert status["possible"] == [
        name for name in possible if name != "dump" or not status["why_no_dump"]
    ]
    text = rig.text("status", program.pid)
    assert f"{possible[0]}: a suspend frees" in text
    assert ("In the way" in text) == bool(remedy)
    assert remedy in text


@pytest.mark.driver_agnostic
def test_memory_that_the_driver_kept_makes_a_snapshot_good_only_for_resuming(rig):
    program = rig.start("unsupported")
    program.ask("array")
    snapshot = rig.suspend(program)["id"]
    rig.output("verify", snapshot)
    assert "array" in rig.error(REFUSED, "restore", snapshot, "--", "true")
    rig.resume(program)
    program.ask("release")
    assert "resume" in rig.error(REFUSED, "restore", snapshot, "--into", program.pid, "--force")
    rig.assert_unharmed(program)


def test_a_checkpointed_program_can_exit(rig):
    program = rig.start("buffers")
    rig.suspend(program, "--engine=driver")
    program.finish()


@pytest.mark.exclusive
def test_the_driver_restores_only_when_there_is_room(rig):
    rig.environment |= {"SIMCUDA_DEVICE_FILE": str(rig.folder / "device")}
    program = rig.start("buffers")
    filler = rig.start_plain("filler")
    before = filler.ask_aside("measure")["free"]
    rig.suspend(program, "--engine=driver")
    assert filler.ask_aside("measure")["free"] >= before + 32 * MIB
    filler.ask_aside("leave_only", 8 * MIB)
    assert "GPU memory" in rig.error(RETRY, "resume", program.pid)
    assert rig.state(program) == "suspended"
    filler.finish()
    rig.resume(program)
    rig.assert_unharmed(program)


@simulated
@pytest.mark.parametrize("call", ["Lock", "Checkpoint"])
def test_a_failed_checkpoint_leaves_the_program_running(rig, call):
    program = rig.start("buffers", SIMCUDA_FAIL=f"cuCheckpointProcess{call}:1")
    assert call in rig.error(FAILED, "suspend", program.pid, "--engine=driver")
    assert rig.listed() == []
    rig.assert_unharmed(program)


@simulated
def test_a_restore_that_fails_for_good_loses_the_process(rig):
    host = rig.folder / "host"
    program = rig.start("buffers", SIMCUDA_HOST_FILE=host)
    rig.suspend(program, "--engine=driver")
    host.write_text(f"SIMCUDA_MEMORY={MIB}\n")
    assert "lost" in rig.error(FAILED, "resume", program.pid)
    assert rig.state(program) == "lost"
    program.send("step")
    assert program.wait() == 1


@pytest.mark.driver_agnostic
def test_an_unknown_engine_is_named(rig):
    assert "'fast' is not an engine" in rig.error(USAGE, "suspend", "1", "--engine=fast")
