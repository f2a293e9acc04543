"""The stand-in for NVIDIA's cuda-checkpoint."""

import subprocess

import pytest

from e2e import tree
from e2e.program import PATIENCE_S
from e2e.rig import REFUSED

both_ways = pytest.mark.parametrize("start", ["start", "start_plain"])


def run(rig, program, *words):
    command = [tree.CUDA_CHECKPOINT, *words, "--pid", str(program.pid)]
    environment = rig.environment_with(())
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S
    )


def state_after(rig, program, *words):
    result = run(rig, program, *words)
    assert result.returncode == 0, result.stderr
    return run(rig, program, "--get-state").stdout.strip()


@both_ways
def test_the_four_actions(rig, start):
    program = getattr(rig, start)("buffers")
    assert state_after(rig, program, "--action", "lock", "--timeout", "5000") == "locked"
    program.send("step")
    assert state_after(rig, program, "--action", "checkpoint") == "checkpointed"
    assert bool(rig.listed()) == (start == "start")
    assert state_after(rig, program, "--action", "restore") == "locked"
    assert not program.has_replied()
    assert state_after(rig, program, "--action", "unlock") == "running"
    program.receive()
    rig.assert_like_plain(program)


@both_ways
@pytest.mark.driver_agnostic
def test_toggle_and_an_action_out_of_turn(rig, start):
    program = getattr(rig, start)("buffers")
    refused = run(rig, program, "--action", "restore")
    assert refused.returncode == 1
    assert f"process ID {program.pid}" in refused.stderr
    assert state_after(rig, program, "--toggle") == "checkpointed"
    assert state_after(rig, program, "--toggle") == "running"
    program.ask("step")
    rig.assert_like_plain(program)


@pytest.mark.driver_agnostic
def test_a_lock_that_times_out_leaves_the_program_running(rig):
    program = rig.start("spinner")
    program.ask("spin")
    assert run(rig, program, "--action", "lock", "--timeout", "200").returncode == 1
    program.ask("stop")
    rig.assert_unharmed(program)


@pytest.mark.driver_agnostic
def test_a_refused_toggle_unlocks_again(rig):
    program = rig.start("unsupported")
    program.ask("managed")
    assert "managed" in run(rig, program, "--toggle").stderr
    rig.assert_unharmed(program)


@pytest.mark.driver_agnostic
@pytest.mark.parametrize("words", [["--toggle"], ["--action", "lock"]])
def test_snapctl_resume_lets_it_run(rig, words):
    program = rig.start("buffers")
    state_after(rig, program, *words)
    rig.resume(program)
    rig.assert_unharmed(program)


@pytest.mark.criu
@pytest.mark.driver_agnostic
def test_a_locked_process_is_dumped_once_it_is_unlocked(rig):
    program = rig.start("buffers")
    state_after(rig, program, "--action", "lock")
    assert "unlock it first" in rig.error(REFUSED, "dump", program.pid)
    state_after(rig, program, "--action", "unlock")
    rig.dump(program)


@pytest.mark.simulated
def test_a_driver_before_580_takes_no_device_map(rig):
    rig.environment["SIMCUDA_VERSION"] = "12090"
    program = rig.start_plain("buffers")
    state_after(rig, program, "--toggle")
    refused = run(rig, program, "--toggle", "--device-map", f"{'0' * 32}={'1' * 32}")
    assert "needs driver 580" in refused.stderr
    assert state_after(rig, program, "--toggle") == "running"


def launch_job(rig, *words, **variables):
    command = [tree.CUDA_CHECKPOINT, *words]
    environment = rig.environment_with((), **variables)
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE_S
    )


@both_ways
@pytest.mark.driver_agnostic
def test_a_launched_job_keeps_the_pid_and_can_be_toggled(rig, start):
    program = getattr(rig, start)("buffers", through=[tree.CUDA_CHECKPOINT, "--launch-job"])
    assert state_after(rig, program, "--toggle") == "checkpointed"
    assert state_after(rig, program, "--toggle") == "running"
    program.ask("step")
    rig.assert_like_plain(program)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("version", "has_nvidias", "file"),
    [(13000, True, "/dev/null"), (13010, True, "theirs"), (13010, False, "")],
)
def test_only_nvidias_program_makes_a_job_file(rig, version, has_nvidias, file):
    theirs = rig.folder / "cuda-checkpoint"
    theirs.write_text('#!/bin/sh\nshift\nCUDA_CHECKPOINT_JOB_FILE=theirs exec "$@"\n')
    theirs.chmod(0o755 if has_nvidias else 0o644)
    command = ["/bin/sh", "-c", 'echo "$CUDA_CHECKPOINT_JOB_FILE,$0"; exit 7', "--help"]
    path = f"{tree.CUDA_CHECKPOINT.parent}:{rig.folder}"
    result = launch_job(rig, "-j", *command, PATH=path, SIMCUDA_VERSION=version)
    assert (result.returncode, result.stdout) == (7, f"{file},--help\n")
    assert ("no job file" in result.stderr) == (not file)


@pytest.mark.simulated
@pytest.mark.parametrize(("words", "cause"), [([], "needs a command"), (["/none"], "'/none'")])
def test_a_job_that_cannot_be_launched(rig, words, cause):
    result = launch_job(rig, "--launch-job", *words, PATH="")
    assert result.returncode == 1
    assert cause in result.stderr
