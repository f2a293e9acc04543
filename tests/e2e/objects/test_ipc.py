"""Memory and events that processes share. Each job is a tests/programs/team.c."""

import pytest

from e2e.rig import DONE, FAILED, REFUSED
from e2e.tree import MIB

agnostic = pytest.mark.driver_agnostic

EXPORTER, IMPORTER, THIRD = range(3)
LARGE, SMALL = 3 * MIB + 4, 6912


@pytest.fixture(autouse=True)
def one_simulated_gpu(rig):
    rig.environment["SIMCUDA_DEVICE_FILE"] = str(rig.folder / "device")


def pids(team):
    return list(team.ask_aside("members").values())


def export(team, slot, size):
    team.ask("tell", EXPORTER, "allocate", slot, size)
    team.ask("tell", EXPORTER, "export", slot, 0, f"block{slot}")


def open_block(team, slot, member=IMPORTER):
    assert team.ask("tell", member, "open", slot, f"block{slot}")["status"] == 0


def share(team, slot, size):
    export(team, slot, size)
    open_block(team, slot)


def take_turns(team, *slots, members=(IMPORTER, EXPORTER, IMPORTER)):
    """Each digest depends on what the other process last wrote."""
    for slot in slots:
        for member in members:
            team.ask("tell", member, "mix", slot)


def share_event(team):
    team.ask("tell", EXPORTER, "export_event", "event")
    team.ask("tell", IMPORTER, "open_event", "event")


def hand_over(team, slot):
    for producer, consumer in (EXPORTER, IMPORTER), (IMPORTER, EXPORTER):
        team.ask("tell", producer, "produce", slot)
        team.ask("tell", consumer, "consume", slot)


def by_replay(rig, team):
    assert {each["engine"] for each in rig.suspend(team)["processes"]} == {"replay"}
    rig.resume(team)
    return team


def by_dump(rig, team):
    rig.dump(team)
    return rig.copy_of(team)


each_interruption = pytest.mark.parametrize(
    "interrupt", [by_replay, pytest.param(by_dump, marks=pytest.mark.criu)]
)


@each_interruption
def test_blocks_stay_shared(rig, interrupt):
    team = rig.start("team", "ipc", "ipc")
    team.ask("tell", EXPORTER, "allocate", 3, SMALL)
    for slot, size in enumerate([LARGE, SMALL, SMALL]):
        share(team, slot, size)
    for _ in range(2):
        take_turns(team, 0, 1, 2)
        team = interrupt(rig, team)
    team.ask("tell", IMPORTER, "close", 1)
    take_turns(team, 0, 2)
    team.ask("tell", EXPORTER, "mix", 3)
    rig.assert_like_plain(team)


@each_interruption
def test_old_handles_open_afterwards_and_new_ones_can_be_made(rig, interrupt):
    team = rig.start("team", "ipc", "ipc")
    export(team, 0, LARGE)
    export(team, 1, SMALL)
    team.ask("tell", EXPORTER, "export_event", "event")
    team = interrupt(rig, team)
    open_block(team, 0)
    open_block(team, 1)
    team.ask("tell", IMPORTER, "open_event", "event")
    share(team, 2, LARGE)
    take_turns(team, 0, 1, 2)
    hand_over(team, 1)
    by_replay(rig, team)
    take_turns(team, 0, 1, 2)
    rig.assert_like_plain(team)


@each_interruption
def test_an_event_still_orders_the_two_processes(rig, interrupt):
    team = rig.start("team", "ipc", "ipc")
    share(team, 0, SMALL)
    share_event(team)
    hand_over(team, 0)
    team.ask("tell", EXPORTER, "produce", 0)
    team = interrupt(rig, team)
    team.ask("tell", IMPORTER, "consume", 0)
    hand_over(team, 0)
    for member in IMPORTER, EXPORTER:
        team.ask("tell", member, "destroy_event")
    share_event(team)
    hand_over(team, 0)
    rig.assert_like_plain(team)


def test_opens_are_counted(rig):
    team = rig.start("team", "ipc", "ipc")
    share(team, 0, LARGE)
    assert team.ask("tell", IMPORTER, "open", 1, "block0")["same as"] == 0
    by_replay(rig, team)
    assert team.ask("tell", IMPORTER, "open", 2, "block0")["same as"] == 0
    for slot in 1, 2:
        team.ask("tell", IMPORTER, "close", slot)
        take_turns(team, 0)
    team.ask("tell", IMPORTER, "close", 0)
    assert team.ask("tell", EXPORTER, "open", 1, "block0")["status"] != 0
    team.ask("tell", EXPORTER, "close", 0)
    rig.assert_like_plain(team)


def test_a_handle_from_an_interior_pointer_opens_as_on_the_driver(rig):
    team = rig.start("team", "ipc", "ipc")
    for slot, (size, offset) in enumerate([(LARGE, 2 * MIB + 512), (SMALL, 0), (SMALL, 512)]):
        team.ask("tell", EXPORTER, "allocate", slot, size)
        team.ask("tell", EXPORTER, "export", slot, offset, f"block{slot}")
        open_block(team, slot)
        team.ask("tell", IMPORTER, "peek", slot)
    rig.assert_like_plain(team)


def test_shared_blocks_have_the_attributes_that_the_driver_gives(rig):
    team = rig.start("team", "ipc", "ipc")
    team.ask("tell", EXPORTER, "allocate", 2, SMALL)
    share(team, 0, LARGE)
    share(team, 1, SMALL)

    def describe():
        for member in EXPORTER, IMPORTER:
            for slot in 0, 1:
                team.ask("tell", member, "describe", slot)

    describe()
    by_replay(rig, team)
    describe()
    rig.assert_like_plain(team)


@agnostic
@pytest.mark.parametrize("size", [LARGE, SMALL])
def test_a_block_at_a_freed_address_is_another_block(rig, size):
    team = rig.start("team", "ipc", "ipc")
    for _ in range(2):
        share(team, 0, size)
        by_replay(rig, team)
        take_turns(team, 0)
        team.ask("tell", IMPORTER, "close", 0)
        team.ask("tell", EXPORTER, "free", 0)
    rig.assert_like_plain(team)


@agnostic
def test_processes_that_import_from_each_other_resume_together(rig):
    team = rig.start("team", "ipc", "ipc", "ipc")
    everyone = EXPORTER, IMPORTER, THIRD
    for owner in everyone:
        team.ask("tell", owner, "allocate", owner, LARGE)
        team.ask("tell", owner, "export", owner, 0, f"block{owner}")
        for member in everyone:
            if member != owner:
                open_block(team, owner, member)
    for _ in range(2):
        by_replay(rig, team)
        take_turns(team, *everyone, members=everyone)
    rig.assert_like_plain(team)


@agnostic
@pytest.mark.parametrize("engine", ["memory", "driver"])
def test_the_other_engines_keep_blocks_shared_or_refuse(rig, engine):
    team = rig.start("team", "ipc", "ipc")
    share(team, 0, LARGE)
    assert rig.run_snapctl("suspend", team.pid, "--engine", engine).returncode in (DONE, REFUSED)
    rig.resume(team)
    take_turns(team, 0)
    rig.assert_like_plain(team)


@agnostic
@pytest.mark.parametrize(
    "ending", [("tell", IMPORTER, "close", 0), ("kill", IMPORTER)], ids=["closed", "killed"]
)
def test_one_side_is_not_suspended_alone_while_a_block_is_open(rig, ending):
    team = rig.start("team", "ipc", "ipc")
    exporter, importer = pids(team)
    share(team, 0, LARGE)
    for asked, other in (exporter, importer), (importer, exporter):
        rig.json("suspend", asked)
        assert rig.json("status", other)["state"] == "suspended"
        rig.json("resume", other)
    take_turns(team, 0)
    team.ask(*ending)
    for pid in [exporter] if "kill" in ending else [exporter, importer]:
        assert "processes" not in rig.json("suspend", pid)
        rig.json("resume", pid)
    team.ask("tell", EXPORTER, "mix", 0)
    rig.assert_like_plain(team)


def test_an_event_orders_processes_that_took_different_engines(rig):
    team = rig.start("team", "ipc", "ipc")
    share(team, 0, SMALL)
    share_event(team)
    team.ask("tell", IMPORTER, "take_managed")
    assert [each["engine"] for each in rig.suspend(team)["processes"]] == ["replay", "memory"]
    rig.resume(team)
    hand_over(team, 0)
    rig.assert_like_plain(team)


@agnostic
def test_an_event_that_its_maker_has_destroyed_is_no_obstacle(rig):
    team = rig.start("team", "ipc", "ipc")
    share_event(team)
    team.ask("tell", EXPORTER, "destroy_event")
    by_replay(rig, team)
    team.ask("tell", IMPORTER, "destroy_event")
    team.finish()


@pytest.mark.simulated
@pytest.mark.parametrize("failing", [EXPORTER, IMPORTER])
@pytest.mark.parametrize("call", ["cuMemUnmap:1", "cuDevicePrimaryCtxReset:1"])
def test_a_failed_teardown_leaves_both_running_and_sharing(rig, call, failing):
    team = rig.start("team", *(f"ipc@{call}" if each == failing else "ipc" for each in (0, 1)))
    team.command = (team.command[0], "ipc", "ipc")
    share(team, 0, LARGE)
    rig.error(FAILED, "suspend", team.pid)
    assert [rig.json("status", pid)["state"] for pid in pids(team)] == ["running"] * 2
    take_turns(team, 0)
    rig.assert_like_plain(team)


@pytest.mark.simulated
@pytest.mark.criu
def test_a_copy_needs_no_more_memory_for_what_it_has_exported(rig):
    rig.environment["SIMCUDA_MEMORY"] = str(200 * MIB)
    team = rig.start("team", "ipc")
    export(team, 0, 100 * MIB)
    team = by_dump(rig, team)
    team.ask("tell", EXPORTER, "export", 0, 0, "again")
    team.ask("tell", EXPORTER, "peek", 0)
    rig.assert_like_plain(team)


@pytest.mark.simulated
def test_a_block_can_be_open_on_two_gpus(rig):
    rig.environment["SIMCUDA_DEVICES"] = "2"
    team = rig.start("team", "ipc", "ipc")
    share(team, 0, LARGE)
    team.ask("tell", IMPORTER, "second_gpu")
    team.ask_aside("tell", IMPORTER, "open", 1, "block0")
    by_replay(rig, team)
    team.ask("tell", IMPORTER, "mix", 1)
    assert team.ask("tell", IMPORTER, "peek", 1) == team.ask("tell", EXPORTER, "peek", 0)


@agnostic
def test_either_side_can_resume_both(rig):
    team = rig.start("team", "ipc", "ipc")
    share(team, 0, SMALL)
    for member in EXPORTER, IMPORTER:
        rig.suspend(team)
        assert team.ask_aside("tell", member, "resume")["status"] == DONE
        take_turns(team, 0)
    rig.assert_like_plain(team)


@agnostic
def test_neither_side_is_rolled_back(rig):
    team = rig.start("team", "ipc", "ipc")
    share(team, 0, SMALL)
    for each in rig.snapshot(team)["processes"]:
        words = "restore", each["id"], "--into", each["pid"], "--force"
        assert "shares" in rig.error(REFUSED, *words)


def test_a_process_without_the_library_gets_an_error(rig):
    exporter, stranger = rig.start("ipc"), rig.start_plain("ipc")
    exporter.ask("allocate", 0, LARGE)
    exporter.ask("export", 0, 0, "block")
    assert stranger.ask("open", 0, "block")["status"] != 0
    assert stranger.ask("allocate", 0, LARGE) == exporter.transcript[0][1]
    stranger.finish()
