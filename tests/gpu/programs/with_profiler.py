"""PyTorch's profiler, which is CUPTI. A suspend may fall between two sessions or inside one."""

import itertools

import torch
from stepper import drive
from torch.profiler import DeviceType, ProfilerActivity, profile

SESSION_ROUNDS = (1, 1, 2, 4)


def states():
    x = torch.randn(256, 256, device="cuda")
    mix = torch.randn(256, 256, device="cuda") / 8
    for rounds in itertools.cycle(SESSION_ROUNDS):
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as session:
            for _ in range(rounds - 1):
                x = torch.sin(x @ mix + x)
                yield x
            x = torch.cos(x @ mix + x)  # only this kernel is sure to follow a suspend
            torch.cuda.synchronize()
        kernels = [e.name for e in session.events() if e.device_type == DeviceType.CUDA]
        seen = sum("cos_kernel" in name for name in kernels)
        assert seen, f"the last of {rounds} rounds is not among {len(kernels)} profiled kernels"
        yield x


torch.manual_seed(0)
drive(torch, states())
