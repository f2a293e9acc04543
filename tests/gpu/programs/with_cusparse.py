"""A sparse matrix times a matrix, a vector and another sparse matrix, in cuSPARSE."""

import torch
from stepper import drive


def whole(x):
    """cuSPARSE may add in any order, which only small whole numbers do not show."""
    return (8 * x).round()


def states():
    x = torch.randn(256, 256, device="cuda")
    mix = (whole(x) * (torch.rand_like(x) < 0.05)).to_sparse_csr()
    while True:
        dense = whole(x)
        peaks = (dense * (x > 0.99)).to_sparse_csr()
        x = torch.sin(mix @ dense + mix @ dense[0] + (mix @ peaks).to_dense())
        yield x


torch.manual_seed(0)
drive(torch, states())
