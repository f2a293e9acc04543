"""Convolutions and a batch norm in cuDNN, in two precisions and both layouts."""

import torch
from stepper import drive
from torch import nn


def states():
    x = torch.randn(4, 32, 24, 24, device="cuda")
    assert torch.backends.cudnn.is_acceptable(x)
    single = nn.Sequential(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64)).to("cuda")
    half = nn.Conv2d(64, 32, 5, padding=2).to("cuda", torch.half, memory_format=torch.channels_last)
    while True:
        y = single(x).to(torch.half, memory_format=torch.channels_last)
        x = torch.sin(3 * half(y).float() + single[1].running_mean.sum()).contiguous()
        yield x


torch.manual_seed(0)
torch.set_grad_enabled(False)
torch.backends.cudnn.deterministic = True
drive(torch, states())
