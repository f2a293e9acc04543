"""A whole training step in one graph: dropout, the backward pass and Adam."""

import torch
from stepper import drive
from torch_parts import WIDTH, block, capture


def states():
    model = block(dropout=0.1)
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    inputs = torch.randn(64, WIDTH, device="cuda")

    def step():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()

    graph = capture(step)
    while True:
        inputs.normal_()
        graph.replay()
        yield model[0].weight.detach()


torch.manual_seed(0)
drive(torch, states())
