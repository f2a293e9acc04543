"""with_ranks.py KIND: two ranks share GPU memory in one of several ways. The first is the parent.

A kind sets itself up, and gives a function that combines the values of both ranks.
"""

import ctypes
import multiprocessing
import os
import sys
from ctypes import byref, c_size_t, c_void_p
from types import SimpleNamespace

import torch
from stepper import drive
from torch import distributed
from torch.distributed import _symmetric_memory as symmetric_memory

RANKS, COUNT = 2, 1 << 18
NOT_INSTALLED = 77
NCCL_SUSPEND_MEM = NCCL_WIN_COLL_SYMMETRIC = 1


def nccl(name, *arguments):
    status = getattr(ctypes.CDLL("libnccl.so.2"), name)(*arguments)
    assert status == 0, f"{name} returned {status}"


def communicator():
    return c_void_p(distributed.group.WORLD._get_backend(torch.device("cuda"))._comm_ptr())


def summed(x):
    distributed.all_reduce(x)
    return x


def all_reduce():
    return summed


def symmetric():
    own = symmetric_memory.empty(COUNT, device="cuda").zero_()
    shared = symmetric_memory.rendezvous(own, distributed.group.WORLD)
    other = shared.get_buffer(1 - shared.rank, own.shape, own.dtype)
    shared.barrier()

    def combine(x):
        earlier = other.clone()  # so what was shared before a dump matters after it
        shared.barrier()
        own.copy_(x)
        group = distributed.group.WORLD.group_name
        return torch.ops.symm_mem.one_shot_all_reduce(own, "sum", group) + earlier

    return combine


def window():
    address, handle, size = c_void_p(), c_void_p(), c_size_t(4 * COUNT)
    nccl("ncclMemAlloc", byref(address), size)
    flags = NCCL_WIN_COLL_SYMMETRIC
    nccl("ncclCommWindowRegister", communicator(), address, size, byref(handle), flags)
    if not handle:
        sys.exit(NOT_INSTALLED)
    layout = {"shape": (COUNT,), "typestr": "<f4", "data": (address.value, False), "version": 2}
    buffer = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout))
    return lambda x: summed(buffer.copy_(x))


def suspending():
    """Between rounds, NCCL has given its memory back."""
    nccl("ncclCommSuspend", communicator(), NCCL_SUSPEND_MEM)

    def combine(x):
        nccl("ncclCommResume", communicator())
        summed(x)
        nccl("ncclCommSuspend", communicator(), NCCL_SUSPEND_MEM)
        return x

    return combine


def alone():
    """The second rank ends, and the first goes on."""
    distributed.destroy_process_group()
    if multiprocessing.parent_process():
        sys.exit()
    for child in multiprocessing.active_children():
        child.join()
    return lambda x: x


def rank_states(rank, rendezvous):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    store = distributed.FileStore(rendezvous, RANKS)
    distributed.init_process_group("nccl", store=store, rank=rank, world_size=RANKS)
    torch.manual_seed(rank)
    x = summed(torch.randn(COUNT, device="cuda"))
    torch.cuda.synchronize()
    combine = KINDS[kind]()
    yield
    while True:
        x = torch.sin(3 * combine(x.roll(1 + rank)))
        yield x


def follow(rendezvous, leader):
    for _ in rank_states(1, rendezvous):
        torch.cuda.synchronize()
        leader.recv()


def states():
    fork = multiprocessing.get_context("fork")
    rendezvous = f"/proc/self/fd/{os.memfd_create('rendezvous')}"  # a file that is never left over
    its_end, pipe = fork.Pipe(duplex=False)
    fork.Process(target=follow, args=(rendezvous, its_end), daemon=True).start()
    own = rank_states(0, rendezvous)
    next(own)
    while True:
        if kind != "alone":
            pipe.send(None)
        yield next(own)


KINDS = {each.__name__: each for each in (all_reduce, symmetric, window, suspending, alone)}
KINDS["shared_host_memory"] = all_reduce
kind = sys.argv[1]
if kind == "suspending" and not hasattr(ctypes.CDLL("libnccl.so.2"), "ncclCommSuspend"):
    sys.exit(NOT_INSTALLED)
drive(torch, states())
