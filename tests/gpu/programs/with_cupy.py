"""CuPy: its own kernels, a product, and a compiled kernel that keeps its state in a global."""

import cupy
import numpy
from stepper import drive

SOURCE = """
__device__ unsigned noise[128 * 128];

extern "C" __global__ void stir(float *x) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    noise[i] = noise[i] * 1664525u + 1013904223u + i;
    x[i] += (noise[i] >> 8) / 16777216.0f;
}
"""


def states():
    random = numpy.random.default_rng(0)
    x, mix = cupy.asarray(random.standard_normal((2, 128, 128), dtype=numpy.float32))
    stir = cupy.RawKernel(SOURCE, "stir")
    while True:
        stir((128,), (128,), (x,))
        x = cupy.sin(x @ mix + x.sum(axis=0))
        yield x


drive(cupy, states())
