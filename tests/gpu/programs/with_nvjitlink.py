"""Kernels that nvJitLink links from NVRTC's LTO-IR: one is kept, the other is replaced often."""

import itertools
import sys

import cupy
from cuda.bindings import nvjitlink, nvrtc
from stepper import drive

KERNEL = """
__device__ float bend(float);

extern "C" __global__ void stir(float *x) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    x[i] = bend(x[i] + i);
}
"""
BEND = "__device__ float bend(float x) { return __sinf(x * %d); }"


def checked(status, *results):
    assert status == 0, status
    return results


def lto_ir(source, architecture):
    (program,) = checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"part.cu", 0, [], []))
    checked(*nvrtc.nvrtcCompileProgram(program, 3, [architecture.encode(), b"-dlto", b"-rdc=true"]))
    code = b" " * checked(*nvrtc.nvrtcGetLTOIRSize(program))[0]
    checked(*nvrtc.nvrtcGetLTOIR(program, code))
    checked(*nvrtc.nvrtcDestroyProgram(program))
    return code


def link(parts, architecture):
    linker = nvjitlink.create(2, [architecture, "-lto"])
    for part in parts:
        nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, part, len(part), "part")
    nvjitlink.complete(linker)
    cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
    nvjitlink.get_linked_cubin(linker, cubin)
    nvjitlink.destroy(linker)
    return bytes(cubin)


def states():
    x = cupy.zeros(128 * 128, cupy.float32)
    architecture = f"-arch=sm_{x.device.compute_capability}"
    kernel = lto_ir(KERNEL, architecture)

    def build(factor):
        module = cupy.cuda.Module()
        module.load(link([kernel, lto_ir(BEND % factor, architecture)], architecture))
        return module.get_function("stir")

    kept = build(2)
    for factor in itertools.cycle(range(3, 10)):
        x.device.synchronize()  # the last one is about to be unloaded
        fresh = build(factor)
        for _ in range(4):
            kept((128,), (128,), (x,))
            fresh((128,), (128,), (x,))
            yield x


try:
    nvjitlink.version()
except Exception as error:  # its type depends on the release of the bindings
    print(f"no nvJitLink: {error!r}", file=sys.stderr)
    sys.exit(77)
drive(cupy, states())
