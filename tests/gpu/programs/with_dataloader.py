"""Training on a DataLoader, whose workers are forked anew for each epoch, after CUDA has started,
and whose batches are pinned by a thread."""

import torch
from stepper import drive
from torch.utils.data import DataLoader, TensorDataset
from torch_parts import WIDTH, block


def states():
    model = block()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    loader = DataLoader(
        TensorDataset(torch.randn(1024, WIDTH)),
        batch_size=64,
        shuffle=True,
        num_workers=2,
        pin_memory=True,
        multiprocessing_context="fork",
    )
    while True:
        for (batch,) in loader:
            inputs = batch.to("cuda", non_blocking=True)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), inputs).backward()
            optimizer.step()
            yield model[0].weight.detach()


torch.manual_seed(0)
drive(torch, states())
