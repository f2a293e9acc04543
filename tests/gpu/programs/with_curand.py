"""A random walk in CuPy. cuRAND keeps the generator's state on the GPU, and Thrust sorts."""

import cupy
from stepper import drive


def states():
    random = cupy.random.RandomState(0)
    x = cupy.zeros(1 << 14, cupy.float32)
    while True:
        x = cupy.sort(x) + random.standard_normal(x.shape, dtype=cupy.float32)
        yield x


drive(cupy, states())
