"""CuPy on the driver's stream-ordered pool, with a window of arrays of changing sizes."""

import collections

import cupy
import numpy
from stepper import drive


def states():
    random = numpy.random.default_rng(0)
    cupy.cuda.Stream(non_blocking=True).use()
    x = cupy.asarray(random.standard_normal((128, 128), numpy.float32))
    window = collections.deque(maxlen=5)
    while True:
        scales = random.standard_normal((random.choice([2, 9, 70, 300]), 1, 1), numpy.float32)
        window.append(x * cupy.asarray(scales))
        x = cupy.sin(3 * x + window[0].sum(axis=0))
        yield x


cupy.cuda.set_allocator(cupy.cuda.MemoryAsyncPool().malloc)
drive(cupy, states())
