"""One process on two GPUs, and memory that other devices reach."""

import pytest

from e2e.holding import start_holder, value
from e2e.rig import REFUSED
from e2e.tree import CHUNK, MIB

simulated = pytest.mark.simulated

# Four blocks, on the two GPUs in turn, each with one byte in its middle.
MOSTLY_ZEROS = """
long, blocks, context = ctypes.c_uint64, [], ctypes.c_void_p()
def put(at, byte):
    call("cuMemcpyHtoD_v2", long(at), bytes([byte]), long(1))
def marks(block):
    content = ctypes.create_string_buffer(40 << 20)
    call("cuMemcpyDtoH_v2", content, long(block), long(40 << 20))
    return [*content.raw.replace(bytes(1), b"")]
call("cuInit", 0)
for number in range(4):
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), number % 2)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(address), long(40 << 20))
    call("cuMemsetD8_v2", address, 0, long(40 << 20))
    put(address.value + (20 << 20), number + 1)
    blocks.append(address.value)
"""


@pytest.fixture
def program(rig):
    rig.environment |= {"SIMCUDA_DEVICES": "2", "SIMCUDA_DEVICE_FILE": str(rig.folder / "device")}
    return rig.start("two_gpus")


@simulated
@pytest.mark.parametrize("engine", ["replay", "driver", "memory"])
def test_a_peer_reaches_old_and_new_blocks_after_a_resume(rig, program, engine):
    for command in "renew_blocks", "regrant":
        program.ask("step")
        assert rig.suspend(program, "--engine", engine)["engine"] == engine
        rig.resume(program)
        program.ask("step")
        program.ask(command)
    rig.assert_unharmed(program)


@simulated
def test_both_gpus_are_in_a_snapshot_and_are_rolled_back(rig, program):
    before = program.ask("step")
    snapshot = rig.snapshot(program)["id"]
    assert all(now != before[name] for name, now in program.ask("step").items())
    rig.output("verify", snapshot, "--replay")
    rig.output("restore", snapshot, "--into", program.pid, "--force")
    assert program.ask("digest") == before


@simulated
@pytest.mark.parametrize("gpu", [0, 1])
def test_a_suspend_frees_each_gpu(rig, program, gpu):
    filler = rig.start_plain("filler", CUDA_VISIBLE_DEVICES=gpu)
    rig.suspend(program)
    suspended = filler.ask_aside("measure")["free"]
    rig.resume(program)
    assert filler.ask_aside("measure")["free"] < suspended
    rig.suspend(program)
    program.finish()
    assert filler.ask_aside("measure")["free"] == suspended


@simulated
@pytest.mark.criu
def test_a_copy_has_both_gpus(rig, program):
    program.ask("step")
    rig.dump(program)
    rig.assert_unharmed(rig.copy_of(program))


def test_blocks_are_as_fit_for_rdma_as_the_drivers_own(rig):
    rig.assert_replays(rig.start("pointer_attributes"), "rdma")


@simulated
@pytest.mark.parametrize(("capability", "offered"), [(90, 0), (100, 1)])
def test_blocks_are_as_fit_for_decompression_as_the_drivers_own(rig, capability, offered):
    rig.environment["SIMCUDA_GPUS"] = f"0::{capability}"
    program, plain = rig.start("pointer_attributes"), rig.start_plain("pointer_attributes")
    expected = plain.ask("decompression")
    assert expected["small"] == expected["large"] == offered
    rig.step_through_replays(program, "decompression")
    assert [reply for _, reply in program.transcript] == [expected] * 3


@simulated
def test_copies_cross_between_gpus_with_no_peer_access(rig):
    rig.environment["SIMCUDA_DEVICES"] = "2"
    rig.assert_replays(rig.start("two_gpus", "apart"), "copy_by_address")


@simulated
@pytest.mark.criu  # for the right to mount
def test_memory_stays_in_place_while_another_device_may_be_using_it(rig):
    script = 'mount -t tmpfs none /dev && mkdir /dev/shm && exec "$@" 9> /dev/gdrdrv'
    program = rig.start("buffers", through=["unshare", "--mount", "sh", "-c", script, "sh"])
    assert "/dev/gdrdrv" in rig.error(REFUSED, "suspend", program.pid)
    rig.snapshot(program)
    rig.assert_unharmed(program)


@simulated
def test_long_runs_of_zeros_on_each_gpu_are_counted_and_come_back(rig):
    rig.environment["SIMCUDA_DEVICES"] = "2"
    program = start_holder(rig, MOSTLY_ZEROS)
    assert rig.snapshot(program)["changed_bytes"] == 4 * 40 * MIB
    assert rig.snapshot(program)["changed_bytes"] == 0
    value(program, "put(blocks[1] + (30 << 20), 9), put(blocks[2] + (20 << 20), 0)")
    assert rig.suspend(program)["changed_bytes"] == 2 * CHUNK
    rig.resume(program)
    assert value(program, "[*map(marks, blocks)]") == [[1], [2, 9], [], [4]]
