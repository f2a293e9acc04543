"""Data-parallel training by two NCCL ranks on one GPU, under a parent that does not use it."""

import multiprocessing
import os

import numpy
import torch
from stepper import drive
from torch import distributed
from torch_parts import WIDTH, block

RANKS = 2


def train(rank, rendezvous, parent):
    # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ["NCCL_MNNVL_ENABLE"] = "0"  # between hosts, a fabric that is not set up is fatal
    torch.cuda.set_device(0)
    store = distributed.FileStore(rendezvous, RANKS)
    distributed.init_process_group("nccl", store=store, rank=rank, world_size=RANKS)
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(block(dropout=0.1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    while parent.recv():
        inputs = torch.randn(64, WIDTH, device="cuda")
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), inputs)
        loss.backward()
        optimizer.step()
        total = loss.detach().clone()
        distributed.all_reduce(total)
        parent.send((model.module[0].weight.detach() * total).cpu().numpy())


def states():
    fork = multiprocessing.get_context("fork")
    rendezvous = f"/proc/self/fd/{os.memfd_create('rendezvous')}"  # a file that is never left over
    ranks = []
    for rank in range(RANKS):
        pipe, its_end = fork.Pipe()
        fork.Process(target=train, args=(rank, rendezvous, its_end), daemon=True).start()
        its_end.close()
        ranks.append(pipe)
    while True:
        for pipe in ranks:
            pipe.send(True)
        first, second = (pipe.recv() for pipe in ranks)
        assert numpy.array_equal(first, second), "the ranks have drifted apart"
        yield first


drive(numpy, states(), lambda: [child.pid for child in multiprocessing.active_children()])
