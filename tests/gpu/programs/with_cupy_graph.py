"""A CuPy graph that is captured across two streams, from a raw and an elementwise kernel."""

import cupy
import numpy
from stepper import drive

SOURCE = """
extern "C" __global__ void shift(const float *x, float *y, unsigned by) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = x[(i + by) % (gridDim.x * blockDim.x)];
}
"""


def states():
    shift = cupy.RawKernel(SOURCE, "shift")
    blend = cupy.ElementwiseKernel("T a, T b", "T x", "x = sin(3 * a + b)", "blend")
    main, side = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    forked, joined = (cupy.cuda.Event(disable_timing=True) for _ in range(2))
    main.use()
    x = cupy.asarray(numpy.random.default_rng(0).standard_normal(128 * 128, numpy.float32))
    near, far = cupy.empty_like(x), cupy.empty_like(x)

    def step():
        forked.record(main)
        side.wait_event(forked)
        shift((128,), (128,), (x, near, numpy.uint32(1)))
        side.use()
        shift((128,), (128,), (x, far, numpy.uint32(128)))
        main.use()
        joined.record(side)
        main.wait_event(joined)
        blend(near, far, x)

    step()  # compiles, which cannot be done during a capture
    main.begin_capture()
    step()
    graph = main.end_capture()
    while True:
        graph.launch(main)
        yield x


drive(cupy, states())
