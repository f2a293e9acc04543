"""gpusnap.h, its Python module, and the dumps that a signal asks for."""

import signal

import pytest

from e2e import tree
from e2e.holding import start_holder, value
from e2e.program import wait_until
from e2e.rig import DONE, REFUSED, USAGE
from e2e.tree import MIB

criu = pytest.mark.criu
agnostic = pytest.mark.driver_agnostic
MODULE = {"PYTHONPATH": tree.SOURCE / "tools/python"}


def start_chooser(rig, **options):
    program = rig.start("chooser", **options)
    program.ask_aside("open")
    return program


@agnostic
def test_calls_before_cuda_are_refused(rig):
    reply = rig.start("chooser").ask_aside("snapshot -")
    assert reply["status"] == REFUSED
    assert "no GPU state" in reply["error"]


@agnostic
def test_snapshot_suspend_and_resume(rig):
    program = start_chooser(rig)
    digest = program.ask_aside("digest")
    assert program.ask_aside("snapshot mine")["id"] == rig.json("show", "mine")["id"]
    assert program.ask_aside("snapshot latest")["status"] == USAGE
    assert program.ask_aside("suspend") == {"status": DONE}
    assert rig.state(program) == "suspended"
    assert program.ask_aside("resume") == {"status": DONE}
    assert program.ask_aside("digest") == digest


@criu
@pytest.mark.parametrize("engine", ["replay", "driver"])
def test_pid_1_resumes_itself_and_is_left_no_child(rig, engine):
    shape = "(ctypes.c_size_t * 3)(8, 8, 1 << 32 | 1)"
    array = f"call('cuArrayCreate_v2', ctypes.byref(ctypes.c_void_p()), {shape})"
    lines = ["import gpusnap", "start()", array if engine == "driver" else "pass"]
    alone = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    program = start_holder(rig, *lines, through=alone, **MODULE)
    assert value(program, "os.getpid(), gpusnap.suspend()") == [1, None]
    status = rig.json("status", program.pid)
    assert (status["state"], status["engine"]) == ("suspended", engine)
    assert value(program, "gpusnap.resume(), count()") == [None, 1]
    assert value(program, "[name for name in os.listdir('/proc') if name.isdigit()]") == ["1"]


def test_discarded_memory_is_not_stored_and_comes_back_as_zeros(rig):
    fill = "call('cuMemcpyHtoD_v2', address, os.urandom(8 << 20), ctypes.c_size_t(8 << 20))"
    program = start_holder(rig, "import gpusnap", "start(8 << 20)", fill, **MODULE)
    value(program, "gpusnap.discard(address.value, 8 << 20)")
    assert rig.suspend(program)["stored_bytes"] < MIB
    rig.resume(program)
    assert value(program, "count()") == 1


@agnostic
def test_discard_waits_for_work_and_keeps_to_its_allocation(rig):
    program = start_chooser(rig)
    address = program.ask_aside("pool_block", MIB)["address"]
    assert program.ask_aside("discard", address, 4 * MIB)["status"] == USAGE
    assert (
        program.ask_aside("discard", program.ask_aside("pinned_block")["address"], 4)["status"]
        == USAGE
    )
    assert program.ask_aside("discard_in_capture", address, 4)["status"] == REFUSED
    assert program.ask_aside("word", address)["word"] == 0x01010101
    assert program.ask_aside("discard_behind_work", address) == {"status": DONE, "word": 0}
    assert program.ask_aside("discard_aside", address + 8, 4) == {"status": DONE}
    assert [program.ask_aside("word", address + at)["word"] for at in (4, 8)] == [0x01010101, 0]


@criu
@agnostic
@pytest.mark.parametrize("subreaper", [False, True])
def test_dump_returns_in_the_original_and_again_in_a_copy(rig, subreaper):
    program = start_chooser(rig)
    if subreaper:
        program.ask_aside("subreap")
    reply = program.ask_aside("dump mine 0")
    assert reply == {"status": DONE, "restored": 0, "id": rig.json("show", "mine")["id"]}
    assert program.ask_aside("children") == {"subreaper": subreaper, "signals": 0, "children": 0}
    copy = rig.copy_of(program, "--set", "port=1", "--set", "port=$(x) =2")
    assert copy.read_reply() == {"status": DONE, "restored": 1, "id": ""}
    assert copy.ask_aside("value port") == {"value": "$(x) =2"}
    assert copy.ask_aside("step") == program.ask_aside("step")


@criu
def test_clones_of_a_python_program_bind_their_own_ports(rig):
    program = start_holder(rig, "import gpusnap", "start()", **MODULE)
    program.send("dumped.values if (dumped := gpusnap.dump(exit=True)).restored else 'original'")
    assert program.wait() == -signal.SIGKILL
    ports = set()
    for seed in "12":
        copy = rig.copy_of(program, "--set", f"seed={seed}")
        assert copy.read_reply()["value"] == {"seed": seed}
        ports.add(value(copy, "(it := listen()).getsockname()[1]"))
        assert value(copy, "count()") == 1
    assert len(ports) == 2


@agnostic
def test_the_module_explains_a_failure(rig):
    attempt = "exec('try: gpusnap.dump()\\nexcept gpusnap.Error as error: said = str(error)')"
    for preload, cause in ((), "snapctl run"), ((tree.SHIM,), "no-such-criu"):
        program = start_holder(
            rig,
            "import gpusnap",
            "start()",
            attempt,
            preload=preload,
            GPUSNAP_CRIU="no-such-criu",
            **MODULE,
        )
        assert cause in value(program, "said")


@criu
@agnostic
def test_signalled_dumps_survive_a_kill(rig):
    program = rig.start("buffers", GPUSNAP_ON_SIGNAL="dump", GPUSNAP_TAG="job")
    for _ in range(2):
        program.ask("step")
        program.signal()
        program.await_message("gpusnap: dump ")
    program.ask_aside("step")
    program.kill()
    assert [dump["tag"] for dump in rig.json("list")] == ["job", "job"]
    copy = rig.copy_of(program)
    copy.ask("step")
    copy.process.send_signal(signal.SIGUSR2)
    copy.await_message("gpusnap: dump ")
    rig.assert_unharmed(copy)


PREEMPTION = {"GPUSNAP_ON_SIGNAL": "dump-exit", "GPUSNAP_SIGNAL": "TERM"}


@criu
@agnostic
@pytest.mark.parametrize("way", ["sigaction", "signal", "sysv_signal", "sigset", "ignore"])
def test_a_preempted_program_is_dumped_before_its_handler_runs(rig, way):
    program = rig.start("preempted", **PREEMPTION)
    program.ask("open")
    program.ask("install", way)
    program.ask("view")
    program.signal(signal.SIGTERM)
    assert program.wait() == -signal.SIGKILL
    assert "handled" not in program.errors.whole()
    copy = rig.copy_of(program)
    copy.ask("step")
    rig.assert_like_plain(copy)
    assert "handled" not in copy.errors.whole()


@criu
@agnostic
def test_a_preempted_job_is_dumped_once(rig):
    rig.environment |= PREEMPTION
    master, workers = rig.start_job("-", "buffers")
    for process in master, *workers:
        process.signal(signal.SIGTERM)
    assert master.wait() == -signal.SIGKILL
    assert master.errors.whole().count("gpusnap:") == 1
    assert len(rig.listed()) == 1


@agnostic
def test_the_handler_runs_if_the_dump_fails(rig):
    program = rig.start("preempted", GPUSNAP_CRIU="no-such-criu", **PREEMPTION)
    program.ask("open")
    program.ask("install", "signal")
    program.signal(signal.SIGTERM)
    program.await_message("the signalled dump failed")
    wait_until(lambda: "handled" in program.errors.so_far(), "its handler has run")


@agnostic
def test_an_array_is_discarded_only_if_it_has_no_gaps(rig):
    array = "A = lambda **more: type('A', (), {'__cuda_array_interface__': SHAPE | more})()"
    shape = "SHAPE = dict(data=(4096, False), shape=(2, 3), typestr='<f4')"
    program = start_holder(rig, "from gpusnap._arrays import extent_of", shape, array, **MODULE)
    assert value(program, "extent_of(A()), extent_of(A(strides=(4, -8)))") == [
        [4096, 24],
        [4080, 24],
    ]
    program.send("extent_of(A(strides=(24, 8)))")
    program.await_message("has gaps")


@criu
@agnostic
def test_a_preemption_during_another_dump_waits_for_it(rig):
    program = rig.start("spinner", **PREEMPTION)
    program.ask("spin")
    dump = rig.spawn_snapctl("dump", program.pid, "--leave-running")
    rig.await_state(program, "dumping")
    program.signal(signal.SIGTERM)
    program.send("stop")
    assert dump.wait() == DONE
    assert program.wait() == -signal.SIGKILL
    assert len(rig.listed()) == 2
