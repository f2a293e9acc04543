"""State that is made through the driver's private tables, or by graphics interop."""

import shutil

import pytest

from e2e.holding import start_holder, value
from e2e.rig import REFUSED
from e2e.tree import PROGRAMS

pytestmark = pytest.mark.simulated

NOT_SUPPORTED = 801
USE = "user.use_stream(stream)"
REGISTER = "driver.cuGraphicsGLRegisterBuffer(ctypes.byref(ctypes.c_void_p()), 1, 0)"


def load(rig, name):
    return f"ctypes.CDLL({str(shutil.copy(PROGRAMS / 'libtable_user.so', rig.folder / name))!r})"


def start_user(rig, name):
    stream = "call('cuStreamCreate', ctypes.byref(stream := ctypes.c_void_p()), 0)"
    return start_holder(rig, "start()", stream, f"user = {load(rig, name)}")


def test_an_unknown_call_leaves_the_engine_that_keeps_the_context(rig):
    program = start_user(rig, "libnew.so")
    assert value(program, f"[{USE}, count()]") == [0, 1]
    for engine in "replay", "driver":
        complaint = rig.error(REFUSED, "suspend", program.pid, "--engine", engine)
        assert "private call 73696d75:1, from libnew.so" in complaint
    assert rig.suspend(program)["engine"] == "memory"
    rig.resume(program)
    assert value(program, f"[{USE}, count()]") == [0, 2]


def test_it_goes_on_working_beside_an_event_of_another_process(rig):
    program = start_user(rig, "libnew.so")
    handle = "class Handle(ctypes.Structure): _fields_ = [('b', ctypes.c_char * 64)]"
    event, out = "ctypes.byref(e := ctypes.c_void_p())", "ctypes.byref(h := Handle())"
    lend = f"call('cuEventCreate', {event}, 6); call('cuIpcGetEventHandle', {out}, e)"
    value(program, handle)
    value(program, f"child = start_child('start()', {handle!r}, {lend!r})")
    value(program, "h = Handle.from_buffer_copy(bytes(ask(child, 'list(bytes(h))')))")
    value(program, f"call('cuIpcOpenEventHandle', {event}, h)")
    assert value(program, USE) == 0
    rig.suspend(program)
    rig.resume(program)
    assert value(program, USE) == 0


def test_it_never_runs_on_stale_handles(rig):
    program = start_user(rig, "libnew.so")
    rig.cycle(program)
    assert value(program, USE) == NOT_SUPPORTED
    program.await_message("private call 73696d75:1 fails: ")
    rig.cycle(program)


def test_a_profiler_can_start_after_a_replay_and_wakes_the_process(rig):
    program = start_user(rig, "libcupti.so.13")
    assert rig.suspend(program, "--wake-on-use")["engine"] == "replay"
    assert value(program, USE) == 0
    assert rig.suspend(program)["engine"] == "memory"


def test_a_profiler_never_waits_for_a_resume(rig):
    """It would hold its locks meanwhile, and the driver calls it back during the resume."""
    program = start_user(rig, "libcupti.so.13")
    assert value(program, USE) == 0
    rig.suspend(program)
    assert value(program, USE) == 0
    assert rig.state(program) == "suspended"
    rig.resume(program)
    assert value(program, "count()") == 1


def test_the_encoder_is_refused_once_it_is_used(rig):
    program = start_user(rig, "libnvidia-encode.so.1")
    assert rig.suspend(program, "--engine=driver")["engine"] == "driver"
    rig.resume(program)
    assert value(program, USE) == 0
    assert "video encoder" in rig.error(REFUSED, "suspend", program.pid)
    assert value(program, "count()") == 1


def test_graphics_interop_can_start_after_a_replay_and_is_then_refused(rig):
    program = start_holder(rig)
    rig.cycle(program)
    assert value(program, REGISTER) == 0
    assert "cuGraphicsGLRegisterBuffer" in rig.error(REFUSED, "suspend", program.pid)
    assert value(program, "count()") == 1
