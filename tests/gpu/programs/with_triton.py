"""A Triton kernel. Its tiles need more than 48 KiB of shared memory, which a function may use only
while it has the attribute that Triton sets once, on loading it."""

import torch
import triton
import triton.language as tl
from stepper import drive


@triton.jit
def mix_rows(source, mix, target, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tile = rows[:, None] * WIDTH + columns[None, :]
    weights = tl.load(mix + columns[:, None] * WIDTH + columns[None, :])
    tl.store(target + tile, tl.sin(tl.dot(tl.load(source + tile), weights)))


def states():
    x = torch.randn(512, 128, device="cuda")
    mix = torch.randn(128, 128, device="cuda") / 4
    while True:
        previous, x = x, torch.empty_like(x)
        mix_rows[(8,)](previous, mix, x, ROWS=64, WIDTH=128)
        yield x


if __name__ == "__main__":
    torch.manual_seed(0)
    drive(torch, states())
