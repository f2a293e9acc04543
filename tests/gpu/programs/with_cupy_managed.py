"""CuPy on managed memory, with one array that the host and the GPU write in turn."""

import ctypes

import cupy
import numpy
from stepper import drive

COUNT = 1 << 16


def states():
    x = cupy.empty(COUNT, cupy.float32)
    on_host = numpy.ctypeslib.as_array((ctypes.c_float * COUNT).from_address(x.data.ptr))
    on_host[:] = numpy.random.default_rng(0).standard_normal(COUNT)
    while True:
        cupy.sin(5 * x + x[::-1], out=x)  # with 3, 7 or 9, it comes to rest
        cupy.cuda.Device().synchronize()
        on_host[:1024] += on_host[-1024:]  # so some pages are on each side
        yield x


pool = cupy.cuda.MemoryPool(cupy.cuda.malloc_managed)
pool.set_limit(size=8 << 20)
cupy.cuda.set_allocator(pool.malloc)
drive(cupy, states())
