"""Each test meets a refusal, does what it says, and then succeeds.

The other remedies are followed beside the tests of their refusals.
"""

import os
import re
import shutil
import signal
import socket
import subprocess

import pytest

from e2e import tree
from e2e.dump.test_dump import WITH_LOOPBACK
from e2e.holding import start_holder, value
from e2e.rig import DAMAGED, DONE, FAILED, MISSING, REFUSED, RETRY, USAGE
from e2e.tree import MIB, arena_address

pytestmark = pytest.mark.driver_agnostic
criu, simulated = pytest.mark.criu, pytest.mark.simulated

SINGLE_HOST = "; for NCCL, start it with `snapctl run --single-host`"


def read_remedies():
    """What each blocker is, and the way round it, for those that have one."""
    table = (tree.SOURCE / "shim/core/blocker_list.h").read_text()
    joined = re.sub(r'"\s+"', "", table)
    rows = re.findall(r'^BLOCKER\(\s*(\w+),[^"]*"([^"]*)",\s*"([^"]*)"\)', joined, re.MULTILINE)
    assert len(rows) == table.count("\nBLOCKER(")
    return {name: (text, remedy) for name, text, remedy in rows if remedy}


# A case calls `meet` with a pid that has the blocker, and gives a program that has gone round it.


def releasing(thing, name="unsupported", times=1):
    def case(rig, meet):
        program = rig.start(name)
        program.ask(thing)
        meet(program.pid)
        for _ in range(times):
            program.ask("release")
        return program

    return case


def avoiding(thing, instead, name="unsupported"):
    def case(rig, meet):
        before, after = rig.start(name), rig.start("unsupported")
        before.ask(thing)
        meet(before.pid)
        after.ask(instead)
        return after

    return case


def closing_a_strangers_block(rig, meet):
    rig.environment["SIMCUDA_DEVICE_FILE"] = str(rig.folder / "device")
    stranger, program = rig.start_plain("ipc"), rig.start("ipc")
    stranger.ask("allocate", 0, MIB)
    stranger.ask("export", 0, 0, "block")
    program.ask("open", 0, "block")
    meet(program.pid)
    program.ask("close", 0)
    return program


def moving_the_arena(rig, meet):
    def start(address):
        occupy = (
            "ctypes.CDLL(None).mmap("
            f"ctypes.c_void_p({arena_address()}), 4096, 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)"
        )
        return start_holder(rig, occupy, "start()", GPUSNAP_ARENA=f"{address:#x},1G")

    crowded = start(arena_address())
    crowded.await_message("Set GPUSNAP_ARENA to a free address")
    meet(crowded.pid)
    return start(arena_address() + (1 << 32))


def enlarging_the_arena(rig, meet):
    small, large = (
        rig.start("unsupported", GPUSNAP_ARENA=f"{arena_address():#x},{size}")
        for size in ("16M", "32M")
    )
    for program in small, large:
        program.ask("pinned", 17 * MIB)
    meet(small.pid)
    return large


def preloading_both(rig, meet):
    rig.environment["SIMCUDA_DEVICE_FILE"] = str(rig.folder / "device")
    stranger, program = rig.start_plain("ipc"), rig.start("ipc")
    stranger.ask("export_event", "event")
    program.ask("open_event", "event")
    meet(program.pid)
    team = rig.start("team", "ipc", "ipc")
    team.ask("tell", 0, "export_event", "event")
    team.ask("tell", 1, "open_event", "event")
    return team


def left_to_driver(case):
    def with_setting(rig, meet):
        rig.environment["GPUSNAP_DRIVER_EXPORTS"] = "1"
        return case(rig, meet)

    return with_setting


def unbinding(rig, meet):
    program = rig.start("multicast")
    program.ask("join", "cuMulticastBindMem")
    meet(program.pid)
    program.ask("join", "cuMulticastUnbind")
    return program


CASES = {
    "MANAGED": [releasing("managed"), avoiding("managed", "step")],
    "POOL_BLOCK": [left_to_driver(releasing("exportable_block", times=2))],  # and then its pool
    "VMM_HANDLE": [left_to_driver(releasing("grow", "host_vmm"))],
    "VMM_MAPPING": [left_to_driver(releasing("grow", "host_vmm"))],
    "EXPORTED": [left_to_driver(releasing("export", "own_vmm"))],
    "ARRAY": [releasing("array")],
    "MIPMAP": [releasing("mipmap")],
    "IMPORTED": [releasing("external_memory"), closing_a_strangers_block],
    "OUTSIDE_ARENA": [moving_the_arena, enlarging_the_arena],
    "GRAPH_MEMORY": [avoiding("allocating_graph", "graph")],
    "SHARED_BY_DRIVER": [preloading_both],
    "SHARED": [avoiding("external_semaphore", "step"), unbinding],
    "POOL": [left_to_driver(releasing("exportable_pool"))],
    "TEXTURE": [releasing("texture")],
    "SURFACE": [releasing("surface")],
    "LINKER": [releasing("linker")],
}


def test_each_obstacle_with_a_remedy_has_a_case():
    assert read_remedies().keys() - {"NEWER_CALL"} == {name for name in CASES if CASES[name]}


@simulated
@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name, cases in CASES.items() for case in cases]
)
def test_the_way_round_an_obstacle(rig, name, case):
    complaints = []

    def meet(pid):
        complaints.append(rig.error(REFUSED, "suspend", pid, "--engine=replay"))

    program = case(rig, meet)
    text, remedy = map(re.escape, read_remedies()[name])
    assert re.search(rf"{text} \([^)]*\): {remedy}", "".join(complaints))
    rig.suspend(program, "--engine=replay")
    rig.resume(program)


@simulated
@criu  # for the right to mount
@pytest.mark.parametrize(
    ("device", "for_nccl"),
    [
        ("infiniband/uverbs0", SINGLE_HOST),
        ("gdrdrv", SINGLE_HOST),
        ("nvidia-fs0", ""),
    ],
)
def test_closing_a_device_that_reaches_gpu_memory(rig, device, for_nccl):
    script = 'mount -t tmpfs none /dev && mkdir /dev/shm /dev/infiniband && exec "$@"'
    through = ["unshare", "--mount", "sh", "-c", script, "sh"]
    program = start_holder(rig, "start()", f"it = open('/dev/{device}', 'w')", through=through)
    assert rig.error(REFUSED, "suspend", program.pid).endswith(f"close it{for_nccl}\n")
    value(program, "it.close()")
    rig.cycle(program)


# What the program holds, what the refusal says of it, and how the program follows that.
HOLDINGS = {
    "userfaultfd": ("it = libc.syscall(323, 1); assert it > 0", "close it", "os.close(it)"),
    "mptcp": (
        "it = socket.socket(proto=262)",
        "use plain TCP",
        "it.close(); it = socket.socket()",
    ),
    "vsock": ("it = socket.socket(socket.AF_VSOCK)", "close it before", "it.close()"),
    "system v": (
        "key = libc.shmget(0, 4096, 0o600); libc.shmat.restype = ctypes.c_void_p; "
        "it = ctypes.c_void_p(libc.shmat(key, None, 0)); libc.shmctl(key, 0, None)",
        "use POSIX shared memory",
        "libc.shmdt(it); name = b'/gpusnap-test-%d' % os.getpid(); "
        "fd = libc.shm_open(name, os.O_RDWR | os.O_CREAT, 0o600); libc.shm_unlink(name); "
        "os.ftruncate(fd, 4096); it = mmap.mmap(fd, 0)",
    ),
    "working folder": (
        "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
        "leave or close it",
        "os.chdir('/')",
    ),
    "open folder": (
        "os.mkdir('gone'); it = os.open('gone', 0); os.rmdir('gone')",
        "leave or close it",
        "os.close(it)",
    ),
    "mapped device": (
        "os.mknod('zeros', 0o20600, os.makedev(1, 5)); fd = os.open('zeros', 0); "
        "it = mmap.mmap(fd, 4096, mmap.MAP_PRIVATE); os.close(fd)",
        "close and unmap that device",
        "it.close()",
    ),
}


@criu
@pytest.mark.parametrize("name", HOLDINGS)
def test_letting_go_of_what_criu_cannot_carry(rig, name):
    hold, remedy, follow = HOLDINGS[name]
    program = start_holder(rig, "start()", "libc = ctypes.CDLL(None)")
    attempt = f"try: {hold}\nexcept (OSError, AssertionError): it = None"
    value(program, f"it = True; exec({attempt!r})")
    if value(program, "it is None"):
        pytest.skip(f"this host allows no {name}")
    assert remedy in rig.error(REFUSED, "dump", program.pid)
    value(program, follow)
    rig.dump(program)
    assert value(rig.copy_of(program), "count()") == 1


@criu
def test_detaching_a_tracer(rig):
    program, tracer = rig.start("buffers"), start_holder(rig, "None", preload=())
    assert value(tracer, f"ctypes.CDLL(None).ptrace(0x4206, {program.pid}, 0, 0)") == 0  # SEIZE
    assert f"{tracer.pid}; detach that first" in rig.error(REFUSED, "dump", program.pid)
    tracer.finish()
    rig.dump(program)


@criu
def test_naming_the_program_and_not_the_shell_above_snapctl(rig):
    shell = start_holder(rig, "child = start_child()", "del os.environ['LD_PRELOAD']")
    command = f"[{str(tree.SNAPCTL)!r}, 'dump', str({{}})]"
    dump = f"result = subprocess.run({command}, capture_output=True, text=True)".format
    value(shell, dump("os.getpid()"))
    assert "name the program's pid" in value(shell, "result.stderr")
    value(shell, dump("child.pid"))
    assert value(shell, "result.returncode") == DONE


@criu
def test_bringing_loopback_up(rig):
    script = 'mount -t tmpfs none /run && exec "$@"'  # where CRIU may have cached its probes
    program = rig.start(
        "buffers", through=["unshare", "--net", "--mount", "sh", "-c", script, "sh"]
    )
    assert "loopback interface to be up" in rig.error(FAILED, "dump", program.pid)
    subprocess.check_call(
        ["nsenter", f"--target={program.pid}", "--net", *WITH_LOOPBACK, "/bin/true"]
    )
    rig.dump(program)


@criu
@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("it = listen()", "in another network namespace"),
        (
            f"it = socket.socket(type={socket.SOCK_DGRAM}); it.bind(('127.0.0.1', 0))",
            "in another network namespace",
        ),
        ("it = socket.create_server('run/it', family=socket.AF_UNIX)", "in another container"),
    ],
    ids=["tcp", "udp", "unix"],
)
def test_restoring_elsewhere_or_ending_what_has_the_address(rig, line, remedy):
    (rig.folder / "run").mkdir()
    program = start_holder(rig, "start()", line)
    rig.dump(program, "--leave-running")
    assert f"end that, or restore {remedy}" in rig.error(REFUSED, "restore", "latest")
    container = ["--mount", "sh", "-c", 'mount -t tmpfs none run && exec "$@"', "sh"]
    through = ["unshare", "--net", *(container if "container" in remedy else [])]
    assert value(rig.copy_of(program, through=through), "count()") == 1
    program.finish()
    assert value(rig.copy_of(program), "count()") == 1


def test_giving_a_store_to_a_process_that_has_none(rig):
    program = rig.start("buffers", GPUSNAP_STORE="~nobody-at-all/store")
    assert "give one with --store" in rig.error(FAILED, "snapshot", program.pid, GPUSNAP_STORE="")
    rig.snapshot(program, "--store", rig.store)


def test_deleting_a_stores_damaged_marker(rig):
    program = rig.start("buffers")
    first = rig.snapshot(program)["id"]
    marker = rig.store / "gpusnap-store"
    marker.write_text("rot")
    complaint = rig.error(DAMAGED, "snapshot", program.pid)
    assert f"{marker} is damaged; delete it, and it will be made again" in complaint
    marker.unlink()
    assert rig.listed() == [first]
    rig.snapshot(program)
    assert marker.exists()


def test_resuming_it_first(rig):
    program = rig.start("buffers")
    rig.suspend(program)
    assert "resume it first" in rig.error(REFUSED, "snapshot", program.pid)
    rig.resume(program)
    rig.snapshot(program)


def test_continuing_a_stopped_process(rig):
    program = rig.start("buffers")
    program.signal(signal.SIGSTOP)
    os.waitid(os.P_PID, program.pid, os.WSTOPPED)
    assert "send it SIGCONT" in rig.error(RETRY, "snapshot", program.pid, "--timeout=10ms")
    program.signal(signal.SIGCONT)
    rig.snapshot(program)


def test_starting_it_with_snapctl_run(rig):
    assert "`snapctl run" in rig.error(MISSING, "snapshot", rig.start_plain("buffers").pid)
    rig.snapshot(rig.start_plain("buffers", through=[tree.RUNNER, "run"]))


def test_naming_one_process_of_a_job_to_roll_back(rig):
    master, (worker, _) = rig.start_job("buffers", "buffers")
    words = "restore", rig.snapshot(worker)["id"], "--force", "--into"
    assert "one of those that `snapctl ps` lists" in rig.error(REFUSED, *words, master.pid)
    assert worker.pid in [process["pid"] for process in rig.json("ps")]
    rig.output(*words, worker.pid)


@simulated
def test_running_snapctl_where_the_gpu_is_attached(rig):
    program = rig.start("buffers")
    rig.suspend(program, "--engine=driver")
    complaint = rig.error(REFUSED, "resume", program.pid, SIMCUDA_GPUS=7)
    assert "run it where that GPU is attached" in complaint
    rig.resume(program)


@simulated
@criu
def test_dumping_with_only_the_gpus_that_it_uses(rig):
    host = rig.folder / "host"
    rig.environment["SIMCUDA_HOST_FILE"] = str(host)
    for tag, gpus in ("both", "0,1"), ("one", "0"):
        host.write_text(f"SIMCUDA_GPUS={gpus}\n")
        program = rig.start("buffers")
        rig.dump(program, "--tag", tag)
    host.write_text("SIMCUDA_GPUS=7\n")
    assert "only the GPUs that it uses" in rig.error(REFUSED, "restore", "both")
    rig.assert_unharmed(rig.copy_of(program, dump="one"))


def test_putting_a_dot_before_a_program_that_is_not_on_the_path(rig):
    shutil.copy("/bin/true", rig.folder / "nearby")
    assert b"put ./" in rig.run_snapctl("run", "nearby").stderr
    rig.output("run", "./nearby")


def test_moving_gpusnap_to_a_folder_that_the_loader_can_name(rig):
    for path, part in (tree.RUNNER, "bin"), (tree.SHIM, "lib"):
        (rig.folder / "a:b" / part).mkdir(parents=True)
        shutil.copy(path, rig.folder / "a:b" / part)
    refused = rig.spawn(rig.folder / "a:b/bin/snapctl", "run", "true", preload=())
    refused.await_message("move gpusnap to a folder with no ':'")
    (rig.folder / "a:b").rename(rig.folder / "a b")
    rig.snapshot(rig.start_plain("buffers", through=[rig.folder / "a b/bin/snapctl", "run"]))


@simulated
def test_doing_what_doctor_says(rig):
    def failed(*words, **variables):
        result = rig.run_snapctl("doctor", *words, **variables)
        assert result.returncode == (REFUSED if words else FAILED)
        return result.stdout.decode()

    rig.snapshot(rig.start("buffers"))
    rig.store.chmod(0o777)
    assert "choose another folder with GPUSNAP_STORE or --store" in failed()
    rig.output("doctor", "--store=other")
    rig.output("doctor", GPUSNAP_STORE="other")
    rig.store.chmod(0o700)

    gpus = {"SIMCUDA_GPUS": "0:Old GPU:70,1"}
    assert "use one of compute capability 7.5" in failed(**gpus, CUDA_VISIBLE_DEVICES=0)
    rig.output("doctor", **gpus, CUDA_VISIBLE_DEVICES=1)

    gpus = {"SIMCUDA_GPUS": "0,1"}
    rig.snapshot(rig.start("two_gpus", "apart", **gpus))
    assert "with CUDA_VISIBLE_DEVICES" in failed("latest", **gpus, CUDA_VISIBLE_DEVICES=0)
    rig.output("doctor", "latest", **gpus, CUDA_VISIBLE_DEVICES="0,1")

    assert "move or shrink it" in failed(GPUSNAP_ARENA="0x100000000000,48T")
    rig.output("doctor", GPUSNAP_ARENA=f"{arena_address():#x},1G")


@pytest.mark.parametrize(
    "option",
    ["signal", "signal=KILL", "on-signal", "log", "compress", "io", "idle", "keep", "ram", "arena"],
)
def test_trying_each_value_that_is_suggested(rig, option):
    name, _, wrong = option.partition("=")
    complaint = rig.error(USAGE, "run", f"--{name}={wrong or 'wrong'}", "true")
    for suggested in re.split(", | or ", re.search("; try (.*)", complaint)[1]):
        rig.output("run", f"--{name}={suggested}", "true")
