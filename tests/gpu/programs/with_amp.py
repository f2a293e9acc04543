"""Training in mixed precision: autocast, a gradient scaler, clipping, dropout and fused Adam."""

import torch
from stepper import drive
from torch_parts import WIDTH, block


def states():
    model = block(dropout=0.1)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(init_scale=256, growth_interval=50)
    while True:
        inputs = torch.randn(64, WIDTH, device="cuda")
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.half):
            loss = torch.nn.functional.cross_entropy(model(inputs), inputs.argmax(1))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        # An overflow skips the step, and changes only the scale.
        yield torch.cat([model[0].weight.detach().flatten(), inputs[0] * scaler.get_scale()])


torch.manual_seed(0)
drive(torch, states())
