"""A Triton product whose tiles move by TMA, through tensor maps that the host encodes."""

import torch
import triton
import triton.language as tl
from stepper import drive
from triton.tools.tensor_descriptor import TensorDescriptor

SIZE, TILE = 256, 64


@triton.jit
def mix_tiles(source, mix, target, SIZE: tl.constexpr, TILE: tl.constexpr):
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for inner in range(0, SIZE, TILE):
        total = tl.dot(source.load([row, inner]), mix.load([inner, column]), total)
    target.store([row, column], tl.sin(total).to(tl.float16))


def states():
    tensors = [torch.randn(SIZE, SIZE, device="cuda", dtype=torch.half) / 4 for _ in range(3)]
    source, mix, target = (TensorDescriptor.from_tensor(each, [TILE, TILE]) for each in tensors)
    while True:
        mix_tiles[(SIZE // TILE, SIZE // TILE)](source, mix, target, SIZE=SIZE, TILE=TILE)
        source, target = target, source
        yield source.base.float()


if __name__ == "__main__":
    torch.manual_seed(0)
    drive(torch, states())
