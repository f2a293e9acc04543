"""A Numba stencil, with shared and constant memory, a stream and a pinned array."""

import math

import numpy
from numba import cuda, float32
from stepper import drive

numpy.row_stack = numpy.vstack  # numba-cuda 0.30 looks it up, and NumPy 2.5 has dropped it

BLOCKS, THREADS = 64, 128
TAPS = numpy.array([0.5, 2.0, 1.25], numpy.float32)


@cuda.jit
def smooth(source, target):
    taps = cuda.const.array_like(TAPS)
    tile = cuda.shared.array(THREADS, float32)
    here, lane = cuda.grid(1), cuda.threadIdx.x
    tile[lane] = source[(here + 7) % source.size]
    cuda.syncthreads()
    total = float32(0)
    for tap in range(3):
        total += taps[tap] * tile[(lane + tap) % THREADS]
    target[here] = math.sin(total)


def states():
    stream = cuda.stream()
    result = cuda.pinned_array(BLOCKS * THREADS, numpy.float32)
    result[:] = numpy.random.default_rng(0).standard_normal(result.size)
    x = cuda.to_device(result, stream)
    while True:
        previous, x = x, cuda.device_array_like(x, stream)
        smooth[BLOCKS, THREADS, stream](previous, x)
        x.copy_to_host(result, stream)
        stream.synchronize()
        yield numpy.array(result)


drive(numpy, states())
