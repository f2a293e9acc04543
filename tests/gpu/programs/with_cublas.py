"""Matrix products in cuBLAS: plain, batched, and with a bias, which goes through cuBLASLt."""

import torch
from stepper import drive


def states():
    x = torch.randn(256, 256, device="cuda")
    mix = torch.randn(256, 256, device="cuda") / 8
    layer = torch.nn.Linear(256, 256, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    while True:
        blocks = x.view(16, 64, 64).half()
        x = torch.sin(x @ mix + layer(x.bfloat16()) + (blocks @ blocks).view(256, 256) / 8)
        yield x


torch.manual_seed(0)
drive(torch, states())
