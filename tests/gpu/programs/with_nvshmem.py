"""NVSHMEM with a single PE, which puts the state into its symmetric heap and gets it back later."""

import itertools
import os
import sys
from ctypes import CDLL, c_size_t, c_void_p

import torch
from stepper import drive

BYTES = 1 << 16


def states():
    x = torch.randn(BYTES // 4, device="cuda")
    earlier = torch.zeros_like(x)
    status = nvshmem.nvshmemx_hostlib_init_attr(0, None)  # with no launcher, PMI makes one PE
    assert status == 0, f"NVSHMEM returned {status}"
    size = c_size_t(BYTES)
    nvshmem.nvshmem_malloc.restype = c_void_p
    slots = [c_void_p(nvshmem.nvshmem_malloc(size)) for _ in range(2)]
    assert all(slots), "the symmetric heap is full"
    nvshmem.nvshmemx_putmem_on_stream(slots[1], c_void_p(x.data_ptr()), size, 0, None)
    for new, old in itertools.cycle([slots, slots[::-1]]):
        nvshmem.nvshmemx_putmem_on_stream(new, c_void_p(x.data_ptr()), size, 0, None)
        nvshmem.nvshmemx_barrier_all_on_stream(None)
        nvshmem.nvshmemx_getmem_on_stream(c_void_p(earlier.data_ptr()), old, size, 0, None)
        x = torch.sin(x + 3 * earlier.roll(1))
        yield x


try:
    nvshmem = CDLL("libnvshmem_host.so.3")  # PyTorch has loaded the one from the wheel
except OSError as error:
    print(error, file=sys.stderr)
    sys.exit(77)
os.environ.update(NVSHMEM_REMOTE_TRANSPORT="none", NVSHMEM_DISABLE_NCCL="1")
torch.manual_seed(0)
drive(torch, states())
