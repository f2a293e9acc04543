"""Cholesky, LU, QR and eigenvalues in cuSOLVER."""

import torch
from stepper import drive


def states():
    x = torch.randn(96, 96, device="cuda")
    identity = torch.eye(96, device="cuda")
    while True:
        positive = x @ x.T / 96 + identity
        rotation = torch.linalg.qr(torch.linalg.cholesky(positive) + x).Q
        solution = torch.linalg.solve(positive, rotation)
        x = torch.sin(30 * solution + torch.linalg.eigvalsh(positive)).contiguous()
        yield x


torch.manual_seed(0)
torch.backends.cuda.preferred_linalg_library("cusolver")
drive(torch, states())
