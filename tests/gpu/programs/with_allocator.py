"""A window of activations of changing sizes, under the PyTorch allocator that the environment
chooses. The argument names the one that is expected."""

import collections
import itertools
import random
import sys

import torch
from stepper import drive
from torch_parts import WIDTH, block


def allocator_in_use():
    if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        return "async"
    segments = torch.cuda.memory_snapshot()
    if not segments:
        return "uncached"
    return "expandable" if segments[0]["is_expandable"] else "native"


def states():
    model = block()
    x = torch.randn(64, WIDTH, device="cuda")
    assert allocator_in_use() == sys.argv[1], allocator_in_use()
    window, sizes = collections.deque(maxlen=5), random.Random(0)
    for number in itertools.count():
        window.append(model(x.repeat(sizes.choice([1, 7, 50, 300, 700]), 1)))  # up to 23 MB
        x = torch.sin(3 * (x + window[0].view(-1, *x.shape).mean(0)))
        if number % 7 == 6:
            torch.cuda.empty_cache()
        yield x


torch.manual_seed(0)
torch.set_grad_enabled(False)
drive(torch, states())
