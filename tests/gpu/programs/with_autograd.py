"""Training: autograd's own thread, dropout, Adam, and pinned batches copied on a second stream."""

import itertools

import torch
from stepper import drive
from torch import nn


def states():
    model = nn.Sequential(
        nn.Linear(128, 256), nn.LayerNorm(256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 128)
    ).to("cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    copier = torch.cuda.Stream()
    for batch in itertools.cycle(torch.randn(16, 64, 128).pin_memory()):
        with torch.cuda.stream(copier):
            inputs = batch.to("cuda", non_blocking=True)
            targets = torch.randn(64, 128).pin_memory().to("cuda", non_blocking=True)
        torch.cuda.current_stream().wait_stream(copier)
        for tensor in inputs, targets:
            tensor.record_stream(torch.cuda.current_stream())

        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets + inputs).backward()
        optimizer.step()
        yield model[0].weight.detach()


torch.manual_seed(0)
drive(torch, states())
