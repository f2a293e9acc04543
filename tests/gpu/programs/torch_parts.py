"""What several of the PyTorch programs have in common."""

import functools

import torch
from torch import nn

WIDTH = 128


def block(dropout=0.0):
    layers = [nn.Linear(WIDTH, 256), nn.LayerNorm(256), nn.GELU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(256, WIDTH)).to("cuda")


@functools.cache
def capture_stream():
    return torch.cuda.Stream()


def capture(work, pool=None):
    """Runs `work` first, as libraries cannot set themselves up during a capture."""
    stream = capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool, stream=stream):
        work()
    return graph
