"""Transforms in cuFFT, whose plans are made once and kept: real in 2-D, and of a prime length."""

import torch
from stepper import drive


def states():
    x = torch.randn(128, 256, device="cuda")
    response = torch.randn(128, 129, device="cuda", dtype=torch.complex64)
    while True:
        filtered = torch.fft.irfft2(torch.fft.rfft2(x) * response)
        spectrum = torch.fft.fft(x, n=257, norm="ortho").real[:, 1:]
        x = torch.sin(2 * filtered + spectrum).contiguous()
        yield x


torch.manual_seed(0)
drive(torch, states())
