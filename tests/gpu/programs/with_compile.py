"""Training under torch.compile: Inductor's Triton kernels, forwards and backwards."""

import torch
from stepper import drive
from torch_parts import WIDTH, block


def states():
    model = block(dropout=0.1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    compiled = torch.compile(model, fullgraph=True)
    while True:
        inputs = torch.randn(64, WIDTH, device="cuda")
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(compiled(inputs), inputs).backward()
        optimizer.step()
        yield model[0].weight.detach()


torch.manual_seed(0)
drive(torch, states())
