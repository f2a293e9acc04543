"""A Gaussian blur in NPP."""

import sys
from ctypes import CDLL, Structure, c_int, c_size_t, c_void_p
from ctypes.util import find_library

import torch
from stepper import drive

SIDE = 256
MASK_5_BY_5 = 201
REPLICATE_BORDER = 2


class Pair(Structure):
    _fields_ = (("x", c_int), ("y", c_int))


class StreamContext(Structure):
    _fields_ = (
        ("stream", c_void_p),
        ("device", c_int),
        ("multiprocessors", c_int),
        ("threads_per_multiprocessor", c_int),
        ("threads_per_block", c_int),
        ("shared_bytes_per_block", c_size_t),
        ("major", c_int),
        ("minor", c_int),
        ("stream_flags", c_int),
        ("reserved", c_int),
    )


def states():
    x = torch.randn(SIDE, SIDE, device="cuda")
    blurred = torch.zeros_like(x)
    gpu = torch.cuda.get_device_properties(0)
    limits = gpu.multi_processor_count, gpu.max_threads_per_multi_processor, 1024, 48 << 10
    context = StreamContext(None, 0, *limits, gpu.major, gpu.minor)
    size = Pair(SIDE, SIDE)
    while True:
        source = c_void_p(x.data_ptr()), 4 * SIDE, size, Pair(0, 0)
        target = c_void_p(blurred.data_ptr()), 4 * SIDE, size
        status = npp.nppiFilterGaussBorder_32f_C1R_Ctx(
            *source, *target, MASK_5_BY_5, REPLICATE_BORDER, context
        )
        assert status == 0, f"NPP returned {status}"
        x = torch.sin(x + 20 * blurred)
        yield x


try:
    npp = CDLL(find_library("nppif") or "/usr/local/cuda/lib64/libnppif.so")
except OSError as error:
    print(error, file=sys.stderr)
    sys.exit(77)
torch.manual_seed(0)
drive(torch, states())
