"""cuFile, in its compatibility mode, writes the state to a file and reads a shifted part back."""

import os
import sys
import tempfile
from ctypes import CDLL, byref, c_size_t, c_uint64, c_void_p

os.environ["CUFILE_FORCE_COMPAT_MODE"] = "true"
os.environ["CUFILE_EXPERIMENTAL_FS"] = "tmpfs"  # or it refuses any file that udev knows nothing of
os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)  # or it litters the working directory

import torch
from stepper import drive

BYTES = 1 << 18
SHIFT = 4096
PLAIN_DESCRIPTOR = 1


def check(status):
    assert status == 0, f"cuFile returned {status}"


def transfer(function, handle, tensor, offset):
    pointer = c_void_p(tensor.data_ptr())
    moved = function(handle, pointer, c_size_t(BYTES), c_size_t(offset), c_size_t(0))
    assert moved == BYTES, f"{function.__name__} returned {moved}"


def states(file):
    x = torch.randn(BYTES // 4, device="cuda")
    shifted = torch.zeros_like(x)
    file.truncate(BYTES + SHIFT)
    handle = c_void_p()
    check(cufile.cuFileDriverOpen())
    check(
        cufile.cuFileHandleRegister(byref(handle), (c_uint64 * 3)(PLAIN_DESCRIPTOR, file.fileno()))
    )
    check(cufile.cuFileBufRegister(c_void_p(shifted.data_ptr()), c_size_t(BYTES), 0))
    while True:
        torch.cuda.synchronize()  # these transfers wait for no stream
        transfer(cufile.cuFileWrite, handle, x, 0)
        transfer(cufile.cuFileRead, handle, shifted, SHIFT)
        x = torch.sin(x + 3 * shifted + 1)
        yield x


try:
    cufile = CDLL("libcufile.so.0")  # PyTorch has loaded the one from the wheel
    os.stat("/proc/modules")  # without it, cuFileDriverOpen never returns
except OSError as error:
    print(error, file=sys.stderr)
    sys.exit(77)
torch.manual_seed(0)
# cuFile refuses the flags with which tempfile opens its files.
with tempfile.TemporaryDirectory() as folder, open(f"{folder}/state", "w+b") as scratch:
    drive(torch, states(scratch))
