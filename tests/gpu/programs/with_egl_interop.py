"""An OpenGL buffer, in an EGL context with no display, that OpenGL and CUDA change in turn."""

import sys
from ctypes import CDLL, CFUNCTYPE, byref, c_int, c_size_t, c_void_p
from types import SimpleNamespace

import torch
from stepper import drive

COUNT = 1 << 14
BYTES = 4 * COUNT
PLATFORM_DEVICE, CUDA_DEVICE, OPENGL_API = 0x313F, 0x323A, 0x30A2
OFFSCREEN_OPENGL = (c_int * 5)(0x3033, 1, 0x3040, 8, 0x3038)  # surface type, renderable type, end
ARRAY_BUFFER, DYNAMIC_COPY = 0x8892, 0x88EA


def skip(reason):
    print(reason, file=sys.stderr)
    sys.exit(77)


def gl(name, *arguments, result=c_int):
    """Calls a function of EGL or OpenGL."""
    return CFUNCTYPE(result)(egl.eglGetProcAddress(name.encode()))(*arguments)


def require(name, *arguments, result=c_int):
    value = gl(name, *arguments, result=result)
    assert value, f"{name} failed with {egl.eglGetError():#x}"
    return value


def cu(name, *arguments):
    status = getattr(cuda, name)(*arguments)
    assert status == 0, f"{name} returned {status}"


def find_gpu():
    devices, count, ordinal = (c_void_p * 32)(), c_int(), c_size_t()
    if egl.eglGetProcAddress(b"eglQueryDevicesEXT"):
        gl("eglQueryDevicesEXT", len(devices), devices, byref(count))
    for device in map(c_void_p, devices[: count.value]):
        if gl("eglQueryDeviceAttribEXT", device, CUDA_DEVICE, byref(ordinal)) and not ordinal.value:
            return device
    return skip("EGL has no driver for the GPU")


def enter_context(device):
    display = c_void_p(
        require("eglGetPlatformDisplayEXT", PLATFORM_DEVICE, device, None, result=c_void_p)
    )
    config = c_void_p()
    require("eglInitialize", display, None, None)
    require("eglBindAPI", OPENGL_API)
    require("eglChooseConfig", display, OFFSCREEN_OPENGL, byref(config), 1, byref(c_int()))
    context = c_void_p(require("eglCreateContext", display, config, None, None, result=c_void_p))
    require("eglMakeCurrent", display, None, None, context)


def states():
    x = torch.randn(COUNT, device="cuda")
    enter_context(find_gpu())
    name, resource, pointer = c_int(), c_void_p(), c_void_p()
    gl("glGenBuffers", 1, byref(name))
    gl("glBindBuffer", ARRAY_BUFFER, name)
    gl("glBufferData", ARRAY_BUFFER, c_size_t(2 * BYTES), bytes(2 * BYTES), DYNAMIC_COPY)
    cu("cuGraphicsGLRegisterBuffer", byref(resource), name, 0)
    while True:
        # CUDA writes the first half and reads the second, so only OpenGL carries the state over.
        gl("glCopyBufferSubData", ARRAY_BUFFER, ARRAY_BUFFER, *map(c_size_t, (0, BYTES, BYTES)))
        assert not (error := gl("glGetError")), f"OpenGL failed with {error:#x}"
        cu("cuGraphicsMapResources", 1, byref(resource), None)
        cu("cuGraphicsResourceGetMappedPointer_v2", byref(pointer), byref(c_size_t()), resource)
        view = {"data": (pointer.value, False), "shape": (2, COUNT), "typestr": "<f4", "version": 2}
        halves = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=view), device="cuda")
        x = torch.sin(x + 3 * halves[1].roll(1) + 1)
        halves[0] = x
        cu("cuGraphicsUnmapResources", 1, byref(resource), None)
        yield x


try:
    egl, cuda = CDLL("libEGL.so.1"), CDLL("libcuda.so.1")
except OSError as error:
    skip(error)
egl.eglGetProcAddress.restype = c_void_p
torch.manual_seed(0)
drive(torch, states())
