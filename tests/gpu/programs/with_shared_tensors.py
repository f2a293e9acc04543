"""CUDA tensors that two processes share through torch.multiprocessing: one for good, which both
write, and a new one through a queue every few rounds."""

import itertools
import os

import torch
from stepper import drive
from torch import multiprocessing


def consume(queue, done):
    shared = queue.get()
    while True:
        if (sent := queue.get()) is not None:
            latest = sent
        shared.copy_(torch.sin(3 * shared + latest))
        torch.cuda.synchronize()
        done.send(True)


def states():
    spawn = multiprocessing.get_context("spawn")
    queue, (done, its_end) = spawn.Queue(), spawn.Pipe(duplex=False)
    spawn.Process(target=consume, args=(queue, its_end), daemon=True).start()
    its_end.close()

    shared = torch.randn(256, 256, device="cuda")
    queue.put(shared)
    for number in itertools.count():
        sent = torch.randn_like(shared) + shared.T if number % 3 == 0 else None
        shared += shared.roll(1, 0) / 4
        torch.cuda.synchronize()
        queue.put(sent)
        done.recv()
        yield shared


def gpu_pids():
    return [os.getpid(), *(child.pid for child in multiprocessing.active_children())]


if __name__ == "__main__":
    torch.manual_seed(0)
    drive(torch, states(), gpu_pids)
