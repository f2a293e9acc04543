"""PyTorch beside NVML, which keeps the GPU's device files open for itself."""

import sys

import pynvml
import torch
from stepper import drive


def states():
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    x = torch.randn(256, 256, device="cuda")
    while True:
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu)
        assert pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU) > 0
        x = torch.sin(3 * x + x.roll(1) + (memory.total >> 30))  # the total alone is repeatable
        yield x


try:
    pynvml.nvmlInit()
except pynvml.NVMLError_LibraryNotFound as error:
    print(error, file=sys.stderr)
    sys.exit(77)
torch.manual_seed(0)
drive(torch, states())
