"""A job with a rank on each of several GPUs."""

import os

import pytest

from e2e.holding import start_holder, value
from e2e.tree import MIB

pytestmark = [pytest.mark.criu, pytest.mark.simulated]

RANK = """
long, context = ctypes.c_uint64, ctypes.c_void_p()
def join(device, mark):
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(address), long(BLOCK))
    call("cuMemsetD8_v2", address, mark, long(BLOCK))
def describe():
    device, bus, last = ctypes.c_int(), ctypes.c_int(), ctypes.c_uint8()
    call("cuCtxGetDevice", ctypes.byref(device))
    call("cuDeviceGetAttribute", ctypes.byref(bus), 33, device)
    call("cuMemcpyDtoH_v2", ctypes.byref(last), long(address.value + BLOCK - 1), long(1))
    return device.value, bus.value - 1, last.value
"""


def start_ranks(rig, gpus, sees_all, block=MIB, **options):
    rig.environment |= {"SIMCUDA_DEVICES": "8", "SIMCUDA_DEVICE_FILE": str(rig.folder / "device")}
    ranks = [
        f"start_child(RANK, 'join({gpu}, {mark})')"
        if sees_all
        else f"start_child(RANK, 'join(0, {mark})', CUDA_VISIBLE_DEVICES='{gpu}')"
        for mark, gpu in enumerate(gpus, 1)
    ]
    source = f"BLOCK = {block}{RANK}"
    return start_holder(rig, f"RANK = {source!r}", f"ranks = [{', '.join(ranks)}]", **options)


def describe(job):
    """Each rank's own number for its GPU, the host's, and what it has there."""
    return value(job, "[ask(rank, 'describe()') for rank in ranks]")


@pytest.mark.parametrize("sees_all", [True, False])
def test_a_job_moves_by_one_mapping_each_time(rig, sees_all):
    gpus = [0, 1, 1, 2]
    job = start_ranks(rig, gpus, sees_all)
    for devices, expected in ("6,2,5", [6, 5, 5, 2]), ("0,1,3", [3, 1, 1, 0]):
        rig.dump(job)
        job = rig.copy_of(job, "--device", devices)
        rig.cycle(job)
        assert describe(job) == [
            [gpus[rank] if sees_all else 0, expected[rank], rank + 1] for rank in range(4)
        ]


def test_eight_ranks_divide_the_cpus(rig):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    on_two = ["taskset", "--cpu-list", ",".join(map(str, cpus))]
    # Each thread of a transfer makes one such stream. A rank takes one to save, and one to load.
    making = "cuStreamCreateWithPriority"
    rig.environment["GPUSNAP_IO"] = "cached"
    block = 17 * MIB  # enough for two threads
    job = start_ranks(rig, range(8), False, block, through=on_two, SIMCUDA_FAIL=f"{making}:3")
    before = describe(job)
    rig.cycle(job)
    rig.dump(job)
    assert describe(rig.copy_of(job, through=on_two, SIMCUDA_FAIL=f"{making}:9")) == before
