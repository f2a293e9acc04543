"""A dump, and the copies that are restored from it."""

import os
import random
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e import tree
from e2e.holding import start_holder, value
from e2e.program import wait_until
from e2e.rig import DAMAGED, DONE, REFUSED, RETRY, USAGE
from e2e.tree import MIB

pytestmark = pytest.mark.criu
agnostic = pytest.mark.driver_agnostic

WITH_LOOPBACK = [
    sys.executable,
    "-c",
    "import fcntl, os, socket, struct, sys; SIOCSIFFLAGS, UP = 0x8914, 1; "
    "fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack('16sH22x', b'lo', UP)); "
    "os.execv(sys.argv[1], sys.argv[1:])",
]


def assert_goes_on(rig, copy, command="step"):
    copy.ask(command)
    rig.assert_like_plain(copy)


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("buffers", "replay"),
        ("buffers", "driver"),
        ("host_memory", "replay"),
        pytest.param("busy_threads", "replay", marks=agnostic),
        pytest.param("contexts", "replay", marks=agnostic),
        pytest.param("libraries", "replay", marks=agnostic),
        pytest.param("small_blocks", "replay", marks=agnostic),
    ],
)
def test_a_copy_goes_on_where_the_original_ended(rig, name, engine):
    program = rig.start(name)
    program.ask("step")
    report = rig.dump(program, "--tag=warm", "--engine", engine)
    assert program.wait() == -signal.SIGKILL
    assert (report["kind"], report["tag"], report["engine"]) == ("process", "warm", engine)
    assert rig.json("list")[0]["stored_bytes"] == report["stored_bytes"]
    assert len(list((rig.store / "snapshots").iterdir())) == 1
    assert_goes_on(rig, rig.copy_of(program))


def test_what_only_the_driver_carries_comes_along(rig):
    program = rig.start("unsupported")
    program.ask("array")
    program.ask("pool")
    program.ask("graph")
    assert rig.dump(program)["engine"] == "driver"
    assert_goes_on(rig, rig.copy_of(program), "use")


def test_copies_run_beside_their_original_and_each_other(rig):
    program = rig.start("buffers")
    rig.dump(program, "--leave-running")
    copies = [rig.copy_of(program) for _ in range(2)]
    pids = {process["pid"] for process in rig.json("ps")}
    assert len(pids & {program.pid, *(copy.pid for copy in copies)}) == 3
    rig.suspend(copies[0])
    assert [rig.state(each) for each in (*copies, program)] == ["suspended", "running", "running"]
    rig.resume(copies[0])
    for each in program, *copies:
        rig.assert_unharmed(each)


def test_a_copy_can_be_dumped_in_its_turn(rig):
    program = rig.start("buffers")
    rig.dump(program)
    copy = rig.copy_of(program)
    copy.ask("step")
    rig.json("dump", copy.process.pid)  # the pid of `snapctl restore --foreground &`
    assert copy.wait() == 128 + signal.SIGKILL
    assert_goes_on(rig, rig.copy_of(copy))


def test_workers_that_were_forked_after_cuda_started_come_along(rig):
    """As under torch.compile, their parent has started the driver and has no context."""
    pool = "pool = multiprocessing.get_context('fork').Pool(2)"
    words = ["call('cuInit', 0)", pool]
    program = start_holder(rig, "start()", pool, f"child = start_child(*{words})")
    for _ in range(2):
        rig.dump(program, "--leave-running")
    for each in program, rig.copy_of(program):
        assert value(each, "count(), pool.map(abs, [-3])") == [1, [3]]
        assert value(each, "ask(child, 'pool.map(abs, [-1, -2])')") == [1, 2]


def test_workers_that_come_and_go_are_no_obstacle(rig):
    """As a DataLoader's do. One that is ending has its descriptors still, but no mappings."""
    churn = """
import threading
ballast = b"x" * (128 << 20)
def churn():
    while True:
        os.waitpid(os.fork() or os._exit(0), 0)
threading.Thread(target=churn, daemon=True).start()
"""
    program = start_holder(rig, "start()", churn)
    for _ in range(8):
        rig.dump(program, "--leave-running")
    assert value(rig.copy_of(program), "count()") == 1


@agnostic
def test_a_second_dump_stores_what_changed(rig):
    program = start_holder(rig, "start()", "ballast = os.urandom(64 << 20)")
    first = rig.dump(program, "--leave-running")
    value(program, "count()")
    before = rig.store_size()
    second = rig.dump(program, "--leave-running")
    assert first["stored_bytes"] > 64 * MIB
    # On the real driver, some 33 MiB beside the ballast differ after a dump.
    most = 48 * MIB if tree.DRIVER == "real" else first["stored_bytes"] / 5
    assert rig.store_size() - before <= second["stored_bytes"] < most


@agnostic
def test_a_suspended_process_is_dumped_and_stays_suspended(rig):
    program = rig.start("buffers")
    rig.suspend(program)
    dump = rig.dump(program, "--leave-running")["id"]
    assert rig.state(program) == "suspended"
    rig.resume(program)
    for each in rig.copy_of(program, dump=dump), program:
        rig.assert_unharmed(each)


@agnostic
def test_a_job_is_dumped_whole(rig):
    ask = "ask(child, 'count()')"
    program = start_holder(rig, "start()", "child = start_child()")
    assert value(program, ask) == 1
    assert rig.dump(program)["device_bytes"] == 8
    rig.output("verify")
    copy = rig.copy_of(program)
    assert (value(copy, "count()"), value(copy, ask)) == (1, 2)


@agnostic
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGHUP, 7)])
def test_the_foreground_passes_signals_on_and_the_status_back(rig, number, status):
    program = start_holder(rig)
    value(program, "import signal; signal.signal(signal.SIGHUP, lambda *_: os._exit(7))")
    rig.dump(program)
    copy = rig.copy_of(program)
    copy.process.send_signal(number)
    assert copy.wait() == status


@agnostic
def test_a_copy_in_the_foreground_dies_with_snapctl(rig):
    program = rig.start("buffers")
    rig.dump(program)
    copy = rig.copy_of(program)
    copy.process.kill()
    wait_until(lambda: not os.path.exists(f"/proc/{copy.pid}"), "the copy is gone")


@agnostic
def test_run_starts_cold_until_there_is_a_dump(rig):
    def run():
        return rig.spawn_snapctl("run", "--restore", "warm", tree.PROGRAMS / "buffers")

    program = run()
    program.command = (str(tree.PROGRAMS / "buffers"),)
    program.await_message("starting cold: .*warm")
    program.read_reply()
    program.ask("step")
    assert rig.dump(program, "--leave-running")["tag"] == "warm"
    rig.snapshot(program)  # newer, and not a dump
    copy = run()
    copy.await_message("Restored snapshot")
    copy.command, copy.transcript = program.command, program.transcript
    assert_goes_on(rig, copy)


@agnostic
def test_one_container_dumps_and_another_restores(rig):
    """Each has fresh PID, mount and network namespaces, in which snapctl is pid 1."""
    container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net"]
    command = ["run", "--restore", "warm", tree.PROGRAMS / "buffers"]
    program = rig.spawn_snapctl(*command, through=[*container, *WITH_LOOPBACK])
    program.read_reply()
    program.ask("step")
    rig.json("dump", rig.json("status", program.pid)["pid"])
    assert program.wait() == 128 + signal.SIGKILL

    copy = rig.spawn_snapctl(*command, through=container)
    copy.await_message("Restored snapshot")
    copy.command, copy.transcript = (str(tree.PROGRAMS / "buffers"),), program.transcript
    assert_goes_on(rig, copy)


@pytest.mark.simulated
def test_of_fifty_restores_at_once_those_that_fit_succeed(rig):
    rig.environment |= {
        "SIMCUDA_DEVICE_FILE": str(rig.folder / "device"),
        "SIMCUDA_MEMORY": str(3 * (32 + 34) * MIB + 16 * MIB),
    }
    program = start_holder(
        rig, "start(34 << 20)", "print('{}', flush=True); __import__('signal').pause()"
    )
    rig.dump(program)
    program.wait()

    def restore(_):
        result = rig.run_snapctl("restore", "latest", "--json")
        return rig.adopt_from(result), result

    with ThreadPoolExecutor(50) as pool:
        results = list(pool.map(restore, range(50)))
    statuses = sorted(result.returncode for _, result in results)
    assert statuses == [DONE] * 3 + [RETRY] * 47, {result.stderr for _, result in results}
    assert all(pid or b"68.0 MiB" in result.stderr for pid, result in results)
    rig.end(max(pid for pid, _ in results))
    rig.restore("latest")


@pytest.mark.simulated
def test_a_gpu_in_exclusive_mode_takes_a_restore(rig):
    rig.environment |= {"SIMCUDA_DEVICE_FILE": str(rig.folder / "device"), "SIMCUDA_EXCLUSIVE": "1"}
    program = rig.start("buffers")
    rig.dump(program)
    assert_goes_on(rig, rig.copy_of(program))


@agnostic
@pytest.mark.parametrize("where", ["device", "host", "file"])
def test_damage_stops_a_restore_before_the_copy_runs(rig, where):
    keep = {
        "device": "call('cuMemcpyHtoD_v2', address, mark(), ctypes.c_size_t(1 << 18))",
        "host": "kept = mark()",
        "file": "kept = open('kept', 'w+b'); kept.write(mark()); kept.flush(); os.unlink('kept')",
    }
    make = "mark = lambda: __import__('random').Random(1).randbytes(1 << 18)"
    program = start_holder(
        rig, "start(1 << 18)", make, keep[where], "ctypes.CDLL(None).malloc_trim(0)"
    )
    rig.dump(program)
    needle = random.Random(1).randbytes(1 << 18)[100000:100032]
    found = 0
    for pack in (rig.store / "packs").iterdir():
        contents, status = pack.read_bytes(), pack.stat()
        found += contents.count(needle)
        pack.write_bytes(contents.replace(needle, bytes(len(needle))))
        os.utime(pack, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert found
    rig.error(DAMAGED, "restore", "latest")
    rig.error(DAMAGED, "verify")
    assert not [each for each in rig.json("ps") if each["store"] == str(rig.store)]


@agnostic
def test_a_restore_needs_no_writable_store_and_a_copy_needs_none_at_all(rig):
    program = rig.start("buffers")
    rig.dump(program)
    read_only = 'mount --bind -o ro "$GPUSNAP_STORE" "$GPUSNAP_STORE" && exec "$@"'
    copy = rig.copy_of(program, through=["unshare", "--mount", "sh", "-c", read_only, "sh"])
    shutil.rmtree(rig.store)
    assert_goes_on(rig, copy)


@agnostic
def test_options_that_do_not_go_with_a_dump(rig):
    program = rig.start("buffers")
    assert "memory" in rig.error(REFUSED, "dump", program.pid, "--engine=memory")
    assert "nowhere" in rig.error(USAGE, "dump", program.pid, "--include", "nowhere")
    rig.dump(program)
    assert "KEY=VALUE" in rig.error(USAGE, "restore", "latest", "--set", "port")
    assert "--tag" in rig.error(USAGE, "restore", "latest", "--tag", "other")


def test_a_tag_still_finds_its_dump_after_other_snapshots(rig):
    program = rig.start("buffers", GPUSNAP_TAG="model")
    digest = program.ask("digest")
    dump = rig.dump(program, "--leave-running")["id"]
    rig.snapshot(program)
    assert dump in rig.error(USAGE, "restore", "model")
    assert dump in rig.text("doctor", "model")
    rig.suspend(program)
    assert rig.copy_of(program, dump="model").ask("digest") == digest
    assert dump in rig.error(USAGE, "restore", "latest")
