"""Inference under torch.compile's reduce-overhead mode, which records CUDA graphs by itself."""

import torch
from stepper import drive
from torch_parts import WIDTH, block


def states():
    model = block()

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def step(x):
        return torch.sin(3 * (x + model(x)))

    x = torch.randn(64, WIDTH, device="cuda")
    while True:
        torch.compiler.cudagraph_mark_step_begin()
        x = step(x).clone()  # the next replay overwrites its output
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
        yield x


torch.manual_seed(0)
torch.set_grad_enabled(False)
drive(torch, states())
