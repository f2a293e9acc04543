"""Products with a matrix in which two of every four weights are zero, in cuSPARSELt."""

import sys

import torch
from stepper import drive


def states():
    x = torch.randn(256, 256, device="cuda")
    kept = torch.arange(256, device="cuda") % 4 < 2
    weights = (torch.randn_like(x) * kept / 4).half()
    mix = torch.sparse.SparseSemiStructuredTensorCUSPARSELT.from_dense(weights)
    while True:
        x = torch.sin(x + torch.mm(mix, x.half()))
        yield x


if not torch.backends.cusparselt.is_available():
    print("this PyTorch has no cuSPARSELt", file=sys.stderr)
    sys.exit(77)
torch.manual_seed(0)
drive(torch, states())
