"""One captured graph with attention, bf16 products and noise, replayed on its own output."""

import torch
from stepper import drive
from torch_parts import WIDTH, block, capture


def states():
    model = block().bfloat16()
    x = torch.randn(2, 4, 64, WIDTH, device="cuda")

    def step():
        y = model(x.bfloat16())
        y = torch.nn.functional.scaled_dot_product_attention(y, y, y, is_causal=True)
        x.copy_(torch.sin(3 * (x + y) + torch.rand_like(x)))

    graph = capture(step)
    while True:
        graph.replay()
        yield x


torch.manual_seed(0)
torch.set_grad_enabled(False)
drive(torch, states())
