"""Ranks that share VMM memory by descriptor, as NCCL's do. Each is a tests/programs/rank.c."""

import itertools

import pytest

from e2e import tree
from e2e.holding import start_holder
from e2e.objects.test_ipc import by_dump, by_replay, each_interruption, pids
from e2e.program import wait_until
from e2e.ranks import Job
from e2e.rig import REFUSED
from e2e.tree import MIB

agnostic = pytest.mark.driver_agnostic


@pytest.fixture(autouse=True)
def shared_gpus(rig):
    rig.environment["SIMCUDA_DEVICE_FILE"] = str(rig.folder / "device")


def share(team, owner, importer):
    team.ask("tell", owner, "export")
    team.ask("tell", importer, "import", owner)


def start_ranks(rig, count=2, connected=True, gpus=1):
    team = rig.start("team", *["rank"] * count)
    for rank in range(count):
        team.ask("tell", rank, "start", rank, count, rank % gpus)
    for owner, importer in itertools.permutations(range(count), 2) if connected else ():
        share(team, owner, importer)
    return team


def exchange(team, count=2):
    """Each digest depends on what another process last wrote."""
    for owner in range(count):
        for writer in (owner + 1) % count, owner:
            team.ask("tell", writer, "mix", owner)


@each_interruption
def test_memory_stays_shared(rig, interrupt):
    team = start_ranks(rig, 3)
    for _ in range(2):
        exchange(team, 3)
        team = interrupt(rig, team)
    exchange(team, 3)
    rig.assert_like_plain(team)


@each_interruption
@pytest.mark.parametrize("memory", ["host", "pool"])
def test_so_do_memory_on_the_host_and_a_pools_blocks(rig, interrupt, memory):
    rig.environment["RANK_MEMORY"] = memory
    team = start_ranks(rig)
    exchange(team)
    team = interrupt(rig, team)
    exchange(team)
    for owner in 0, 1:
        team.ask("tell", 1 - owner, "release", owner)
        team.ask("tell", owner, "mix", owner)
        team.ask("tell", owner, "release", owner)
    by_replay(rig, team)
    if tree.DRIVER != "real":  # which cannot share these; the digests are those of any memory
        del rig.environment["RANK_MEMORY"]
    rig.assert_like_plain(team)


@pytest.mark.parametrize("driver_exports", ["0", "1"])
def test_an_importer_without_the_library_gets_an_error_or_the_drivers_own(rig, driver_exports):
    team = rig.start("team", "rank", "-rank", GPUSNAP_DRIVER_EXPORTS=driver_exports)
    for rank in 0, 1:
        team.ask("tell", rank, "start", rank, 2, 0)
    team.ask("tell", 0, "export")
    is_shared = team.ask("tell", 1, "import", 0)["status"] == 0
    assert is_shared == (driver_exports == "1")
    assert rig.suspend(team)["engine"] == ("memory" if is_shared else "replay")
    rig.resume(team)
    assert team.ask("tell", int(is_shared), "mix", 0) == team.ask("tell", 0, "peek", 0)


def test_an_import_from_a_process_without_it_is_an_obstacle_until_it_is_released(rig):
    team = rig.start("team", "-rank", "rank")
    for rank in 0, 1:
        team.ask("tell", rank, "start", rank, 2, 0)
    share(team, 0, 1)
    assert "shared by the driver" in rig.error(REFUSED, "suspend", team.pid, "--engine=replay")
    team.ask("tell", 1, "release", 0)
    assert rig.suspend(team)["engine"] == "replay"


@agnostic
@pytest.mark.parametrize("engine", ["memory", "driver"])
def test_the_other_engines_keep_it_shared_too(rig, engine):
    team = start_ranks(rig)
    rig.suspend(team, "--engine", engine)
    rig.resume(team)
    exchange(team)
    rig.assert_like_plain(team)


@pytest.mark.simulated
def test_a_suspend_frees_it_and_stores_it_once(rig):
    watcher = rig.start_plain("filler")
    empty = watcher.ask("measure")["free"]
    team = start_ranks(rig)
    for each in rig.suspend(team)["processes"]:
        assert 2 * MIB < each["device_bytes"] < 3 * MIB
    assert watcher.ask("measure")["free"] == empty


@each_interruption
def test_an_open_descriptor_stays_good_and_new_ones_can_be_made(rig, interrupt):
    team = start_ranks(rig, connected=False)
    team.ask("tell", 0, "export")
    team.ask("tell", 1, "receive")
    team = interrupt(rig, team)
    team.ask("tell", 1, "import", 0)
    share(team, 1, 0)
    exchange(team)
    by_replay(rig, team)
    exchange(team)
    rig.assert_like_plain(team)


@each_interruption
def test_a_descriptor_keeps_what_its_maker_has_released(rig, interrupt):
    team = start_ranks(rig, connected=False)
    team.ask("tell", 0, "export")
    team.ask("tell", 0, "release", 0)
    team.ask("tell", 1, "receive")
    team = interrupt(rig, team)
    team.ask("tell", 1, "import", 0)
    team.ask("tell", 1, "mix", 0)
    team.ask("tell", 1, "release", 0)
    assert min(each["device_bytes"] for each in rig.snapshot(team)["processes"]) < MIB
    rig.assert_like_plain(team)


def test_a_process_can_import_its_own(rig):
    team = start_ranks(rig, connected=False)
    team.ask("tell", 0, "export")
    team.ask("tell", 0, "import", 1)
    by_replay(rig, team)
    team.ask("tell", 0, "mix", 0)
    team.ask("tell", 0, "release", 0)
    team.ask("tell", 0, "mix", 1)
    rig.assert_like_plain(team)


@each_interruption
def test_an_import_keeps_what_its_maker_has_released(rig, interrupt):
    team = start_ranks(rig, 3)
    team.ask("tell", 0, "release", 0)
    for rank in 1, 2:
        team = interrupt(rig, team)
        team.ask("tell", 2, "mix", 0)
        team.ask("tell", rank, "mix", 0)
        team.ask("tell", rank, "release", 0)
    rig.assert_like_plain(team)


@pytest.mark.simulated
@pytest.mark.parametrize("ending", [("tell", 1, "release", 0), ("kill", 1)], ids=lambda e: e[0])
def test_it_is_freed_when_the_last_importer_lets_go(rig, ending):
    team = start_ranks(rig, connected=False)
    maker = pids(team)[0]
    share(team, 0, 1)
    team.ask("tell", 0, "release", 0)
    assert rig.json("status", maker)["device_bytes"] > 2 * MIB
    team.ask(*ending)
    wait_until(lambda: rig.json("status", maker)["device_bytes"] < MIB, "it is freed")


@agnostic
def test_what_an_ended_process_shared_is_an_obstacle_until_it_is_released(rig):
    team = start_ranks(rig)
    team.ask("kill", 0)
    assert "has ended" in rig.error(REFUSED, "suspend", team.pid)
    team.ask("tell", 1, "mix", 0)
    team.ask("tell", 1, "release", 0)
    rig.cycle(team)
    team.ask("tell", 1, "mix", 1)
    rig.assert_like_plain(team)


@agnostic
def test_ranks_that_have_let_go_of_each_other_are_independent(rig):
    team = start_ranks(rig)
    for rank in 0, 1:
        team.ask("tell", rank, "release", 1 - rank)
    for rank, pid in enumerate(pids(team)):
        assert rig.json("suspend", pid)["engine"] == "replay"
        team.ask("tell", 1 - rank, "mix", 1 - rank)
        rig.json("resume", pid)
    rig.assert_like_plain(team)


@pytest.mark.simulated
def test_what_ended_with_its_suspended_maker_can_be_unmapped_in_one_call(rig):
    job = Job(rig, tie=None)
    job.ask_all("from handles import *")
    job.ask(1, "mailbox = open_mailbox('mailbox')")
    job.ask(0, "send_handles([create(), create()], 'mailbox')")
    job.ask(1, "address = map_all(receive_handles(mailbox))")
    rig.suspend(job.launcher)
    job.kill(0)
    job.launcher.ask_aside("ranks[0].wait()")
    rig.resume(job.launcher)
    assert job.ask(1, "unmap(address, 2)") == 0
    rig.cycle(job.launcher)


def assert_independent_busy_processes_stop(rig, **options):
    """Each one's work is long, and the two hardly ever end at the same moment."""
    lines = ["from handles import *", "start()"]
    child = f"child = start_child(*{lines}, 'work_forever(710_000)')"
    program = start_holder(rig, *lines, child, "work_forever(530_000)", **options)
    assert len(rig.snapshot(program, "--timeout=4")["processes"]) == 2


def test_independent_busy_processes_stop(rig):
    assert_independent_busy_processes_stop(rig)


def run_collectives(rig, team, count, interrupt):
    for rank in range(count):
        team.ask("tell", rank, "run", 400)
    team = interrupt(team)
    (rig.folder / "hurry").touch()
    for rank in range(count):
        team.ask("tell", rank, "join")
    for rank in range(count):
        team.ask("tell", rank, "peek", rank)
    rig.assert_like_plain(team)


@pytest.mark.parametrize("count", [2, 4])
def test_ranks_stop_though_one_is_always_ahead(rig, count):
    def interrupt(team):
        for _ in range(3):
            rig.snapshot(team)
            by_replay(rig, team)
        return team

    run_collectives(rig, start_ranks(rig, count), count, interrupt)


@pytest.mark.criu
def test_ranks_are_dumped_amid_their_collectives(rig):
    run_collectives(rig, start_ranks(rig), 2, lambda team: by_dump(rig, team))
