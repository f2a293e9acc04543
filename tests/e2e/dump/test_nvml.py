"""NVML works in a copy, whichever of its processes had it open."""

import subprocess

import pytest

from e2e import tree
from e2e.holding import start_holder, value
from e2e.rig import REFUSED

pytestmark = pytest.mark.criu

NVML = """
nvml, device = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
assert nvml.nvmlInit_v2() == nvml.nvmlInit_v2() == 0
assert nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(device)) == 0
def reopen():
    assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(device)) == 0
    return total()
def total():
    nvml.nvmlDeviceGetUtilizationRates(device, (ctypes.c_uint * 2)())
    memory = (ctypes.c_uint64 * 3)()
    return -nvml.nvmlDeviceGetMemoryInfo(device, memory) or memory[0]
"""
USER = tree.PROGRAMS / "libnvml_user.so"
LINKED = f"total = ctypes.CDLL({str(USER)!r}).total_memory; total.restype = ctypes.c_int64"
CHILD = "child = start_child()"
FORK = "pool = multiprocessing.get_context('fork').Pool(1)"
OPEN_IN_WORKER = "pool.apply(reopen)"


def assert_same_in_copies(rig, program, question):
    """The second copy is of one that has not used NVML since its own restore."""
    expected = value(program, question)
    assert min(expected) > 0
    rig.dump(program, "--leave-running")
    assert value(program, question) == expected
    for asks in True, False, True:
        rig.dump(program)
        program.wait()
        program = rig.copy_of(program)
        assert not asks or value(program, question) == expected
    return program


@pytest.mark.parametrize(
    ("lines", "question"),
    [
        ([NVML, CHILD], "[total()]"),
        ([NVML, "start()"], "[total()]"),
        (["start()", NVML], "[total()]"),
        ([NVML, FORK, OPEN_IN_WORKER, CHILD], "[total(), pool.apply(total)]"),
        ([NVML, "start()", FORK, OPEN_IN_WORKER], "[total(), pool.apply(total)]"),
        ([NVML, FORK, OPEN_IN_WORKER, "pool.apply(start)"], "[total(), pool.apply(total)]"),
        ([LINKED, CHILD], "[total()]"),
    ],
    ids=["alone", "before", "after", "forked", "forked from cuda", "forked to cuda", "linked"],
)
def test_a_handle_from_before_the_dump_works_in_the_copy(rig, lines, question):
    assert_same_in_copies(rig, start_holder(rig, *lines), question)


def test_a_forked_worker_can_first_open_it_in_the_copy(rig):
    program = start_holder(rig, NVML, FORK, CHILD)
    expected = value(program, "total()")
    rig.dump(program)
    program.wait()
    assert value(rig.copy_of(program), OPEN_IN_WORKER) == expected


def test_so_does_one_in_a_program_that_starts_with_nvml_loaded(rig):
    program = start_holder(rig, LINKED, CHILD, preload=[tree.SHIM, USER])
    assert_same_in_copies(rig, program, "[total()]")


def test_the_copy_has_as_many_users_to_shut_down(rig):
    shut_down = "[nvml.nvmlShutdown() for _ in range(4)]"
    program, undumped = (start_holder(rig, NVML, CHILD) for _ in range(2))
    rig.dump(program)
    program.wait()
    assert value(rig.copy_of(program), shut_down) == value(undumped, shut_down)


def test_a_monitor_that_never_rests_sees_no_failure(rig):
    monitor = """
import threading
seen = set()
def watch():
    while True:
        seen.add(total())
threading.Thread(target=watch, daemon=True).start()
"""
    program = start_holder(rig, NVML, CHILD, monitor)
    copy = assert_same_in_copies(rig, program, "[total()]")
    assert len(value(copy, "[*seen | {total()}]")) == 1


def test_an_event_set_is_refused_until_nvml_is_shut_down(rig):
    events = "assert nvml.nvmlEventSetCreate(ctypes.byref(ctypes.c_void_p())) == 0"
    program = start_holder(rig, NVML, events, CHILD)
    complaint = rig.error(REFUSED, "dump", program.pid)
    assert "nvmlEventSetCreate" in complaint
    assert "shut NVML down" in complaint
    assert value(program, "[nvml.nvmlShutdown() for _ in range(2)]") == [0, 0]
    rig.dump(program)


@pytest.mark.gpu
def test_nvidia_smi_is_unchanged(rig):
    command = ["nvidia-smi", "--query-gpu=name,uuid,memory.total", "--format=csv"]
    ours = subprocess.check_output(command, env=rig.environment_with([tree.SHIM]))
    assert ours == subprocess.check_output(command)
