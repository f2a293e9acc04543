"""Whichever call fails, and whoever dies at it, nothing that was acknowledged is
lost, and a program that was not itself killed runs on or can be resumed."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from e2e import sharing, tree
from e2e.objects.test_graphs import BUILT, CAPTURED, UPDATED
from e2e.objects.test_ranks import exchange, share, start_ranks
from e2e.rig import DONE, FAILED, RETRY, USAGE
from e2e.sabotage import (
    CRIU_HARMS,
    CRIU_KINDS,
    HARMS,
    KINDS,
    NEVER,
    SABOTEUR,
    SWEEP_MARKS,
    Saboteur,
)

pytestmark = SWEEP_MARKS

WITHOUT_DRIVER = KINDS[:2]

# Between them, they have each kind of object, and take each engine.
PROGRAMS = "arrays attributes contexts events libraries managed own_vmm pools streams two_gpus"
WORKLOADS = {name: [name] for name in PROGRAMS.split()}
WORKLOADS["graphs"] = ["graphs", CAPTURED[0], BUILT[0], UPDATED[0]]


def assert_ended_cleanly(result, point):
    if result.returncode == -signal.SIGKILL and point[1] == "death":
        return
    assert result.returncode >= 0 and result.returncode != USAGE, result.stderr
    assert result.returncode == DONE or result.stderr


def is_alive(rig, program):
    return rig.run_snapctl("status", program.pid).returncode == DONE


def start_afresh(saboteur, old, number):
    """In a store of its own, since a small store keeps the counts of calls alike."""
    rig = saboteur.rig
    if old:
        old.kill()
        shutil.rmtree(rig.store, ignore_errors=True)  # a full sweep's would take tens of gigabytes
    rig.store = rig.folder / f"store{number}"
    rig.environment["GPUSNAP_STORE"] = str(rig.store)
    return saboteur.start("buffers")


def assert_goes_on(rig, program, digest, point):
    result = rig.run_snapctl("resume", program.pid)
    if result.returncode == DONE:
        assert program.ask("digest") == digest
    else:
        assert point[1] == "death", (result.stderr, program.process.poll())
        assert program.wait() == -signal.SIGKILL


def assert_holds(rig, snapshot, address, expected):
    assert rig.output("cat", snapshot, hex(address)) == expected


@pytest.mark.parametrize("operation", ["snapshot", "suspend", "resume"])
def test_an_operation_on_a_process(rig, operation):
    saboteur, program = Saboteur(rig), None
    for number, point in enumerate(saboteur.points()):
        if number % 8 == 0 or not is_alive(rig, program):
            program = start_afresh(saboteur, program, number)
            address = program.ask_aside("where")["odd"]
            acknowledged = {rig.snapshot(program)["id"]: rig.saved_buffer(program)}
        program.ask("step")
        digest, content = program.ask("digest"), rig.saved_buffer(program)
        if operation == "resume":
            rig.suspend(program)

        result = saboteur.run_snapctl(point, operation, program.pid, "--json")
        assert_ended_cleanly(result, point)
        if point[:2] == ("driver call", "once") and result.returncode != DONE:
            assert result.returncode in (FAILED, RETRY), result.stderr
            found = "suspended" if operation == "resume" else "running"
            assert rig.state(program) == found, result.stderr
            rig.json(operation, program.pid)
        if result.returncode == DONE and operation == "snapshot":
            acknowledged[json.loads(result.stdout)["id"]] = content
        assert_goes_on(rig, program, digest, point)
        for snapshot, expected in list(acknowledged.items())[-2:]:
            assert_holds(rig, snapshot, address, expected)
        rig.output("verify")


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("operation", ["snapshot", "suspend", "resume"])
def test_a_failing_driver_call_leaves_a_program_whole(rig, operation, workload):
    saboteur = Saboteur(rig)
    rig.environment["SIMCUDA_DEVICES"] = "2"
    program = saboteur.start(*WORKLOADS[workload], GPUSNAP_KEEP=1)
    failures = 0
    rig.suspend(program)  # the first makes more calls than those that are to fail
    rig.resume(program)
    for point in saboteur.points(["driver call"], HARMS[:2], times=2):
        program.ask("step")
        if operation == "resume":
            rig.suspend(program)
        found = rig.state(program)
        result = saboteur.run_snapctl(point, operation, program.pid)
        assert_ended_cleanly(result, point)
        if result.returncode != DONE:
            failures += 1
            cannot_go_back = point[1] != "once" and b"is suspended" in result.stderr
            assert rig.state(program) == ("suspended" if cannot_go_back else found), result.stderr
        rig.resume(program)
    assert failures
    rig.assert_unharmed(program)


def test_a_prune(rig):
    saboteur, program = Saboteur(rig), rig.start("buffers")
    address = program.ask_aside("where")["odd"]
    for point in saboteur.points(WITHOUT_DRIVER):
        for _ in range(2):
            program.ask("step")
            newest = rig.snapshot(program)["id"]
        assert_ended_cleanly(saboteur.run_snapctl(point, "prune", "--keep-last=1"), point)
        assert_holds(rig, newest, address, rig.saved_buffer(program))
        rig.output("verify")
        rig.output("prune", "--keep-last=1")
        assert rig.listed() == [newest]


@pytest.mark.criu
def test_a_dump(rig):
    saboteur, program = Saboteur(rig), None
    for number, point in enumerate(saboteur.points()):
        if number % 8 == 0 or program.process.poll() is not None:
            program = start_afresh(saboteur, program, number)
            snapshot = rig.dump(program, "--leave-running")["id"]
            digest = program.ask("digest")
        result = saboteur.run_snapctl(point, "dump", program.pid, "--leave-running", "--json")
        assert_ended_cleanly(result, point)
        assert_goes_on(rig, program, digest, point)
        if result.returncode == DONE:
            snapshot = json.loads(result.stdout)["id"]
        copy = rig.copy_of(program, dump=snapshot)
        assert copy.ask("digest") == digest
        copy.finish()
        saboteur.stand_down()  # the restore may have put back the orders that stood at the dump


@pytest.mark.criu
@pytest.mark.parametrize(("kind", "kills"), [(CRIU_KINDS[0], True), (CRIU_KINDS[1], False)])
def test_a_dump_whose_criu_is_signalled(rig, kind, kills):
    """At many of its ptrace calls CRIU has a thread's registers, which SIGKILL would lose."""
    saboteur, program = Saboteur(rig), rig.start("buffers")
    criu, harms = saboteur.make_criu(), [harm for harm in CRIU_HARMS if ("KILL" in harm) == kills]
    rig.dump(program, "--leave-running")  # CRIU's first run on a host makes more calls
    for point in saboteur.points([kind], harms, times=2 if kills else 1):
        program.ask("step")
        digest = program.ask("digest")
        with saboteur.striking(point):
            result = rig.run_snapctl("dump", program.pid, "--leave-running", "--criu", criu)
        if "both" in point[1] and saboteur.count >= point[2]:
            assert result.returncode == -signal.Signals[point[1].split()[0]], result.stderr
        else:
            assert result.returncode in (DONE, FAILED), result.stderr
        assert program.ask("digest") == digest
    rig.dump(program, "--leave-running")
    rig.output("verify")
    for each in rig.copy_of(program), program:
        rig.assert_unharmed(each)


def test_a_helper_ends_rather_than_dump_without_its_metadata(rig):
    """It starts its metadata before it looks for the process, and here it is given none."""
    saboteur = Saboteur(rig)

    def run_helper(nth):
        with saboteur.striking(("allocation", "once", nth)):
            return subprocess.run(
                ["snapctl (on an errand)", *"00000", ""],
                executable=tree.SNAPCTL,
                env=rig.environment_with([SABOTEUR], SABOTAGE=saboteur.path),
                start_new_session=True,
                capture_output=True,
            )

    assert run_helper(NEVER).returncode != RETRY and saboteur.count
    for nth in range(1, saboteur.count + 1):
        result = run_helper(nth)
        assert (result.returncode, result.stderr) == (RETRY, b"snapctl: out of host memory\n"), nth


@pytest.mark.criu
def test_a_restore(rig):
    saboteur = Saboteur(rig)
    with saboteur.out_of_reach():
        program = saboteur.start("buffers")
        digest = program.ask("digest")
        rig.dump(program)
    for point in saboteur.points():
        with saboteur.striking(point):
            copy = saboteur.spawn_snapctl("restore", "latest", "--foreground")
            lines = iter(copy.errors.take, None)
            is_restored = any("as process" in line for line in lines)
        copy.send("digest")
        reply = copy.read_line() if is_restored else None
        if reply is None:
            assert copy.wait() not in [DONE, USAGE]
            assert point[1] == "death" or (copy.wait() > 0 and copy.errors.whole())
        else:
            assert json.loads(reply) == digest
        copy.kill()
    assert rig.copy_of(program).ask("digest") == digest


@pytest.mark.rclone
def test_a_pull(rig):
    sharing.isolate(rig)
    rig.environment |= sharing.imitating(rig)
    saboteur, program = Saboteur(rig), rig.start("buffers")
    address, content = program.ask_aside("where")["odd"], rig.saved_buffer(program)
    rig.output("push", rig.snapshot(program)["id"], "remote")
    for number, point in enumerate(saboteur.points(WITHOUT_DRIVER)):
        rig.environment["GPUSNAP_STORE"] = f"store{number}"
        result = saboteur.run_snapctl(point, "pull", "remote")
        assert_ended_cleanly(result, point)
        if result.returncode != DONE and not rig.listed():
            rig.output("pull", "remote")
        assert_holds(rig, "latest", address, content)


def test_the_moving_of_a_name(rig):
    saboteur, program = Saboteur(rig), rig.start("buffers")
    old, new = (rig.snapshot(program)["id"] for _ in range(2))
    rig.output("tag", new, "prod")
    for point in saboteur.points(WITHOUT_DRIVER):
        rig.output("tag", old, "prod")
        result = saboteur.run_snapctl(point, "tag", new, "prod")
        assert_ended_cleanly(result, point)
        (name,) = rig.json("tag")
        assert {name["id"], name["previous"]} == {old, new}
        assert name["id"] == new or result.returncode != DONE


def test_a_step_that_hangs_in_the_driver_is_given_up(rig):
    saboteur = Saboteur(rig)
    program = saboteur.start("buffers")
    rig.suspend(program)
    with saboteur.hanging("driver call"):
        assert "no progress" in rig.error(RETRY, "resume", program.pid, "--timeout=100ms")
    rig.resume(program)
    program.ask("step")
    rig.assert_unharmed(program)


@pytest.mark.parametrize(
    "operation", ["snapshot", "suspend", "resume", pytest.param("dump", marks=pytest.mark.criu)]
)
def test_the_death_of_one_of_eight_ranks(rig, operation):
    """The others go on, and still share what is theirs."""
    saboteur, ranks = Saboteur(rig), range(8)
    rig.environment |= {"SIMCUDA_DEVICES": "8", "SIMCUDA_DEVICE_FILE": str(rig.folder / "device")}
    for point in saboteur.points(["driver call"], ["death"]):
        team = saboteur.start("team", *["rank"] * len(ranks))
        for rank in ranks:
            team.ask("tell", rank, "start", rank, len(ranks), rank)
        for rank in ranks:
            share(team, rank, rank - 1 if rank else ranks[-1])
        before = [team.ask("tell", rank, "mix", rank) for rank in ranks]
        pids = team.ask("members").values()
        if operation == "resume":
            rig.suspend(team)
        with saboteur.striking(point):
            options = ["--leave-running"] * (operation == "dump")
            assert_ended_cleanly(rig.run_snapctl(operation, team.pid, *options), point)
        rig.resume(team)

        living = [rank for rank, pid in enumerate(pids) if Path(f"/proc/{pid}/exe").exists()]
        assert len(living) >= len(ranks) - 1
        for rank in living:
            assert team.ask("tell", rank, "peek", rank) == before[rank]
            if rank - 1 in living:
                assert team.ask("tell", rank - 1, "mix", rank) == team.ask(
                    "tell", rank, "peek", rank
                )
        team.kill()
        shutil.rmtree(rig.store, ignore_errors=True)


@pytest.mark.parametrize(
    "operation", ["suspend", "resume", pytest.param("dump", marks=pytest.mark.criu)]
)
def test_the_death_of_snapctl_among_ranks(rig, operation):
    saboteur = Saboteur(rig)
    rig.environment["SIMCUDA_DEVICE_FILE"] = str(rig.folder / "device")
    team = start_ranks(rig, 3)
    for point in saboteur.points(["file call"], ["death"], times=2):
        if operation == "resume":
            rig.suspend(team)
        saboteur.run_snapctl(
            point, operation, team.pid, *["--leave-running"] * (operation == "dump")
        )
        rig.resume(team)
        exchange(team, 3)
    rig.assert_like_plain(team)
