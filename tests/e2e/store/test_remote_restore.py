"""--from: a dump is restored while it is pulled."""

import fcntl
import shutil
import signal
import time
from pathlib import Path

import pytest

from e2e import sharing
from e2e.holding import HOLDER, PYTHON, ask_port, start_holder, value
from e2e.program import wait_until
from e2e.rig import DAMAGED, FAILED, MISSING, REFUSED, USAGE
from e2e.tree import MIB
from e2e.weights import assert_intact, start_with

pytestmark = [pytest.mark.rclone, pytest.mark.criu, pytest.mark.driver_agnostic]

TURN = Path("/run/gpusnap.turn")


@pytest.fixture(autouse=True)
def remote(rig):
    sharing.isolate(rig)
    return rig.folder / "remote"


def move_to_remote(rig, remote, **variables):
    pushed = rig.json("push", "latest", remote, **variables)["id"]
    shutil.rmtree(rig.store)
    return pushed


def await_stored(rig, *ids):
    wait_until(lambda: not list(rig.store.glob("gpusnap-[pt]*")), "the pull has ended")
    assert rig.listed() == list(ids)
    rig.output("verify")


def holding_back(rig, pack):
    """An rclone that brings that pack last, and only once the file `go` is there."""
    return sharing.imitating(
        rig,
        f"""for word; do
    case $word in --files-from-raw=*) list=${{word#*=}};; esac
    from=$to to=$word
done
if [ -n "$list" ] && grep -q {pack.name} "$list"; then
    (cd "$from" && grep -v {pack.name} "$list" | xargs -r cp --parents -t "$to")
    echo packs/{pack.name} > "$list"
    touch {rig.folder}/waiting
    until [ -e {rig.folder}/go ]; do echo | tee -a "$to/packs/partial"; sleep 0.05; done
fi""",
    )


def last_pack(remote):
    return max((remote / "packs").iterdir())


@pytest.mark.parametrize("compress", ["off", "auto", "zstd"])
def test_it_restores_and_fills_the_store(rig, remote, compress):
    program = start_with(rig, "bf16", "noise")
    rig.dump(program, "--tag=warm", "--compress", compress)
    pushed = move_to_remote(rig, remote)
    copy = rig.copy_of(program, "--from", remote, dump="warm")
    assert_intact(rig, copy)
    await_stored(rig, pushed)


def test_in_the_background_it_ends_once_the_store_has_the_dump(rig, remote):
    rig.dump(start_holder(rig))
    pushed = move_to_remote(rig, remote)
    assert rig.json("restore", pushed[:8], "--from", remote, "--store", "new")["id"] == pushed
    assert rig.listed("--store", "new") == [pushed]
    shutil.rmtree(remote / "packs")
    rig.json("restore", "latest", "--from", remote, "--store", "new")


def test_the_processes_are_rebuilt_before_the_last_of_the_gpus_memory_has_come(rig, remote):
    program = start_holder(
        rig,
        f"import threading, time; size = {4 * MIB}; start(size)",
        "call('cuMemcpyHtoD_v2', address, bytes(4) + os.urandom(size - 4), ctypes.c_size_t(size))",
        "def beat():\n while True: open('beat', 'w').close(), time.sleep(0.01)",
        "threading.Thread(target=beat, daemon=True).start()",
    )
    rig.dump(program)
    pushed = move_to_remote(rig, remote)
    (rig.folder / "beat").unlink()
    held = holding_back(rig, last_pack(remote))
    copy = rig.spawn_snapctl("restore", "latest", "--from", remote, "--foreground", **held)
    wait_until((rig.folder / "beat").exists, "the copy's other thread runs")
    copy.send("count()")
    assert not copy.has_replied()
    (rig.folder / "go").touch()
    assert copy.read_reply() == {"value": 1}
    await_stored(rig, pushed)


def start_held(rig, remote, pack, *words):
    held = rig.spawn_snapctl(
        "restore", "latest", "--from", remote, *words, **holding_back(rig, pack)
    )
    wait_until((rig.folder / "waiting").exists, "all but one pack have arrived")
    return held


def test_another_pull_waits_for_as_long_as_the_download_of_a_tree_moves(rig, remote):
    fill = "call('cuMemcpyHtoD_v2', address, bytes(4) + os.urandom(n - 4), ctypes.c_size_t(n))"
    lines = f"n = {2 * MIB}; start(n)", fill
    rig.dump(start_holder(rig, *lines, f"child = start_child(*{lines})"))
    pushed = move_to_remote(rig, remote)
    copy = start_held(rig, remote, last_pack(remote), "--foreground")
    other = rig.spawn_snapctl(
        "pull", remote, "--timeout=2", "--json", GPUSNAP_RCLONE=rig.folder / "wrapper"
    )
    time.sleep(3)
    (rig.folder / "go").touch()
    assert value(copy, "count(), ask(child, 'count()')") == [1, 1]
    assert sharing.report_of(other)["id"] == pushed
    await_stored(rig, pushed)


def test_other_restores_are_told_that_its_turn_waits_for_a_download(rig, remote):
    program = start_holder(rig, "start()", f"ballast = os.urandom({20 * MIB})")
    rig.dump(program)
    move_to_remote(rig, remote)
    start_held(rig, remote, last_pack(remote))
    stamps = set()
    wait_until(lambda: stamps.add(TURN.read_bytes()) or len(stamps) > 4, "its turn is renewed")


def test_a_signal_ends_one_that_waits_for_its_turn(rig, remote):
    rig.dump(start_with(rig, "noise"))
    pushed = move_to_remote(rig, remote)
    with TURN.open("ab") as turn:
        fcntl.lockf(turn, fcntl.LOCK_EX, 1)
        waiting = rig.spawn_snapctl(
            "restore", "latest", "--from", remote, "--timeout=1000", **sharing.imitating(rig)
        )
        wait_until(lambda: list(rig.store.glob("snapshots/*")), "the download has ended")
        waiting.signal(signal.SIGTERM)
        assert waiting.wait() == -signal.SIGTERM
    rig.json("pull", remote)
    await_stored(rig, pushed)


def test_only_what_the_store_lacks_is_fetched(rig, remote):
    program = start_with(rig, "bf16", "noise")
    base = rig.snapshot(program)["id"]
    rig.json("push", base, remote)
    shared = list((remote / "packs").iterdir())
    dump = rig.dump(program)["id"]
    rig.json("push", dump, remote)
    rig.output("forget", dump)
    rig.output("prune")
    for pack in shared:
        pack.unlink()
    assert_intact(rig, rig.copy_of(program, "--from", remote))
    await_stored(rig, base, dump)


@pytest.mark.parametrize("pick", [min, max])
def test_a_rotten_pack_starts_no_copy_and_is_not_kept(rig, remote, pick):
    program = start_with(rig, "noise")
    rig.dump(program)
    pushed = move_to_remote(rig, remote)
    pack = pick((remote / "packs").iterdir())
    sharing.flip_bit(pack, 0)
    assert "damaged" in rig.error(DAMAGED, "restore", "latest", "--from", remote)
    assert rig.listed() == []
    sharing.flip_bit(pack, 0)
    assert_intact(rig, rig.copy_of(program, "--from", remote))
    await_stored(rig, pushed)


def test_a_refusal_does_not_wait_for_the_download(rig, remote):
    program = start_holder(rig, "start()", "it = listen()")
    rig.dump(program, "--leave-running")
    move_to_remote(rig, remote)
    held = holding_back(rig, last_pack(remote))
    assert "in use" in rig.error(REFUSED, "restore", "latest", "--from", remote, **held)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_one_that_is_stopped_goes_on_from_what_has_arrived(rig, remote, number):
    program = start_with(rig, "noise")
    rig.dump(program)
    pushed = move_to_remote(rig, remote)
    last = last_pack(remote)
    stopped = start_held(rig, remote, last)
    stopped.signal(number)
    assert stopped.wait() == -number
    for pack in (remote / "packs").iterdir():
        if pack != last:
            sharing.flip_bit(pack)
    assert_intact(rig, rig.copy_of(program, "--from", remote))
    await_stored(rig, pushed)


def test_a_download_that_fails_ends_the_restore(rig, remote):
    rig.dump(start_with(rig, "noise"))
    move_to_remote(rig, remote)
    failing = holding_back(rig, last_pack(remote))
    script = rig.folder / "wrapper"
    script.write_text(script.read_text().replace("    until", "    echo lost >&2; exit 1; until"))
    assert "lost" in rig.error(FAILED, "restore", "latest", "--from", remote, **failing)


def test_what_it_cannot_do_is_named(rig, remote):
    assert "nothing has been pushed" in rig.error(MISSING, "restore", "warm", "--from", remote)
    rig.snapshot(start_with(rig, "noise"))
    rig.json("push", "latest", remote)
    assert "no process to start" in rig.error(USAGE, "restore", "latest", "--from", remote)
    rig.error(MISSING, "restore", "warm", "--from", remote)
    assert "cuFile" in rig.error(USAGE, "restore", "latest", "--from", remote, "--io=cufile")
    assert "--from" in rig.error(USAGE, "restore", "latest", "--from", remote, "--", "true")
    assert "--restore" in rig.error(USAGE, "run", "--from", remote, "true")


def run_job(rig, remote, **variables):
    options = "--restore=job", "--on-signal=dump-exit", "--from", remote
    return rig.spawn_snapctl("run", *options, *HOLDER, **PYTHON, **variables)


def test_a_job_goes_on_from_its_newest_dump_in_either_place(rig, remote):
    job = run_job(rig, remote)
    job.read_reply()
    for step in 1, 2, 3:
        assert value(job, "count()") == step
        job.signal()
        job.wait()
        if step == 1:
            wait_until(rig.listed, "it is dumped")
            move_to_remote(rig, remote)
        job = run_job(rig, remote)
        job.await_message("Restored")
        wait_until(lambda: not list(rig.store.glob("gpusnap-[pt]*")), "it has let go of the remote")
    cut_off = run_job(rig, remote, **sharing.imitating(rig, "echo lost >&2; exit 1"))
    assert cut_off.wait() == FAILED
    assert "not started cold" in cut_off.errors.whole()


def test_a_job_whose_dump_on_the_remote_is_unreadable_is_not_started_cold(rig, remote):
    job = run_job(rig, remote, **sharing.imitating(rig))
    job.read_reply()
    rig.dump(job)
    move_to_remote(rig, remote)
    sharing.flip_bit(next(remote.glob("snapshots/*")))
    again = run_job(rig, remote, **sharing.imitating(rig))
    assert again.read_line() is None
    assert again.wait() == DAMAGED


def dump_server(rig):
    """Gives its port."""
    program = start_holder(rig, "start()", "it = listen()")
    port = value(program, "it.getsockname()[1]")
    program.send("print(flush=True), serve(it)")
    program.read_line()
    rig.dump(program, "--tag=warm")
    return port


def start_serving(rig, remote, port, *words, **variables):
    words = "warm", "--from", remote, "--listen=0", "--to", port, *words
    serving = rig.spawn_snapctl("serve", *words, **variables)
    return serving, int(serving.read_line().split(", from")[0].rsplit(":", 1)[1])


def test_serve_wakes_from_the_remote_and_then_from_the_store(rig, remote):
    port = dump_server(rig)
    pushed = move_to_remote(rig, remote)
    serving, front = start_serving(rig, remote, port)
    assert rig.listed() == []
    assert ask_port(front) == 1
    await_stored(rig, pushed)
    serving.signal(signal.SIGINT)
    serving.signal(signal.SIGTERM)
    serving.wait()
    serving, front = start_serving(
        rig, remote, port, **sharing.imitating(rig, "echo lost >&2; exit 1")
    )
    serving.await_message("going on without the remote")
    assert ask_port(front) == 1


def test_serve_fills_the_store_even_if_it_goes_idle_first(rig, remote):
    port = dump_server(rig)
    pushed = move_to_remote(rig, remote)
    lingering = sharing.imitating(
        rig,
        f"""case "$*" in *gpusnap-pull-*)
    trap 'until [ -e {rig.folder}/go ]; do echo; sleep 0.05; done' EXIT
esac""",
    )
    serving, front = start_serving(rig, remote, port, "--idle=0.1", **lingering)
    assert ask_port(front) == 1
    time.sleep(1)
    (rig.folder / "go").touch()
    while "Ending process" not in serving.read_line():
        pass
    await_stored(rig, pushed)


def test_serve_takes_the_stores_dump_if_the_remote_is_lost_before_the_first_wake(rig, remote):
    port = dump_server(rig)
    older = rig.store.rename(rig.folder / "older")
    dump_server(rig)
    move_to_remote(rig, remote)
    older.rename(rig.store)
    failing = sharing.imitating(rig, f"[ -e {rig.folder}/lost ] && echo lost >&2 && exit 1")
    serving, front = start_serving(rig, remote, port, **failing)
    (rig.folder / "lost").touch()
    assert ask_port(front) == 1
    serving.await_message("going on without the remote")
