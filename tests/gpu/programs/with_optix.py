"""An OptiX pipeline whose ray generation program stirs the state, and traces no ray."""

import os
import struct
import sys
from ctypes import CDLL, CFUNCTYPE, byref, c_char_p, c_int, c_size_t, c_void_p, cast
from ctypes import create_string_buffer as buffer

import torch
from cuda.bindings import nvrtc
from stepper import drive

SOURCE = b"""
extern "C" {
__constant__ float *state;

__global__ void __raygen__stir() {
    unsigned i;
    asm("call (%0), _optix_get_launch_index_x, ();" : "=r"(i));
    state[i] = __sinf(3 * state[i] + i);
}
}
"""
PARAMETER, ENTRY = b"state", b"__raygen__stir"
RAYGEN, MISS = 0x2421, 0x2422
HEADER_BYTES = 32

# OptiX 8.0, which later drivers serve too.
ABI, TABLE = 87, (c_void_p * 48)()
SLOTS = {
    "DeviceContextCreate": 2,
    "ModuleCreate": 12,
    "ProgramGroupCreate": 18,
    "PipelineCreate": 21,
    "SbtRecordPackHeader": 38,
    "Launch": 39,
}


@CFUNCTYPE(None, c_int, c_char_p, c_char_p, c_void_p)
def complain(_level, tag, message, _data):
    print(tag, message, file=sys.stderr)


def call(name, *arguments):
    status = CFUNCTYPE(c_int)(TABLE[SLOTS[name]])(*arguments)
    assert status == 0, f"optix{name} returned {status}"


def create(kind, *arguments):
    handle = c_void_p()
    call(f"{kind}Create", *arguments, byref(handle))
    return handle


def record(layout="", *fields):
    """A C structure, whose remaining fields are zero."""
    return buffer(struct.pack(layout, *fields), 128)


def address(thing):
    return cast(thing, c_void_p).value


def compile_to_ptx():
    _, program = nvrtc.nvrtcCreateProgram(SOURCE, b"stir.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 2, [b"-arch=compute_75", b"-rdc=true"])
    assert status == 0, status
    ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetPTX(program, ptx)
    return ptx.rstrip(b"\0")


def states():
    x = torch.zeros(1 << 14, device="cuda")
    context = create("DeviceContext", None, record("PPi", address(complain), 0, 3))
    options = record("5iP", 0, 0, 2, 2, 0, address(PARAMETER))
    ptx, no_log = compile_to_ptx(), (None, None)
    module = create("Module", context, record(), options, ptx, c_size_t(len(ptx)), *no_log)
    groups = [
        create("ProgramGroup", context, description, 1, record(), *no_log)
        for description in (
            record("2I2P", RAYGEN, 0, module.value, address(ENTRY)),
            record("I", MISS),
        )
    ]
    pipeline = create("Pipeline", context, options, record(), (c_void_p * 2)(*groups), 2, *no_log)
    headers = torch.zeros(2, HEADER_BYTES, dtype=torch.uint8)
    for group, header in zip(groups, headers, strict=True):
        call("SbtRecordPackHeader", group, c_void_p(header.data_ptr()))
    raygen, miss = headers.cuda()
    bindings = record("3P2I", raygen.data_ptr(), 0, miss.data_ptr(), HEADER_BYTES, 1)
    state = torch.tensor([x.data_ptr()], device="cuda")
    while True:
        call(
            "Launch",
            pipeline,
            None,
            c_void_p(state.data_ptr()),
            c_size_t(8),
            bindings,
            len(x),
            1,
            1,
        )
        yield x


os.environ["OPTIX_CACHE_MAXSIZE"] = "0"  # or it keeps a database in /var/tmp
try:
    optix = CDLL("libnvoptix.so.1")
except OSError as error:
    print(error, file=sys.stderr)
    sys.exit(77)
if status := optix.optixQueryFunctionTable(ABI, 0, None, None, TABLE, c_size_t(8 * len(TABLE))):
    print(f"optixQueryFunctionTable returned {status}", file=sys.stderr)
    sys.exit(77)
drive(torch, states())
