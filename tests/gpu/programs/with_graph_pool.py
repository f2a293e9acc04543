"""A graph for each batch size, all in one memory pool. They are captured on first use and dropped
now and then, so a suspend can meet a capture, and captures follow a resume."""

import itertools
from functools import partial

import torch
from stepper import drive
from torch_parts import WIDTH, block, capture

BATCH_SIZES = [64, 8, 32, 16]


def states():
    model = block()
    x = torch.randn(max(BATCH_SIZES), WIDTH, device="cuda")

    def step(size):
        x[:size] = torch.sin(3 * (x[-size:] + model(x[:size])))

    for number, size in enumerate(itertools.cycle(BATCH_SIZES)):
        if number % 13 == 0:
            torch.cuda.synchronize()
            pool, graphs = torch.cuda.graph_pool_handle(), {}
        if size not in graphs:
            graphs[size] = capture(partial(step, size), pool)
        graphs[size].replay()
        yield x


torch.manual_seed(0)
torch.set_grad_enabled(False)
drive(torch, states())
