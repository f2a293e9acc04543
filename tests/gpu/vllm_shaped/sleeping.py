"""PyTorch memory pools on allocator.c, which can give their memory back and take it again."""

import ctypes
from ctypes import c_size_t, c_void_p

import torch


class SleepingPool:
    """With `offload`, its bytes wait in pinned memory while it sleeps. Otherwise they are lost."""

    def __init__(self, library, offload):
        self._library, self._offload = ctypes.CDLL(library), offload
        # The pool does not keep its allocator alive.
        self._allocator = torch.cuda.CUDAPluggableAllocator(library, "segment_new", "segment_free")
        self._pool = torch.cuda.MemPool(self._allocator.allocator())
        self._asleep = []

    def in_use(self):
        return torch.cuda.use_mem_pool(self._pool)

    def sleep(self):
        torch.cuda.synchronize()
        for segment in self._pool.snapshot():
            address, size, backup = segment["address"], segment["total_size"], None
            if self._offload:
                backup = torch.empty(size, dtype=torch.uint8, pin_memory=True)
                self._copy(backup.data_ptr(), address, size)
            self._library.segment_unmap(c_void_p(address))
            self._asleep.append((address, backup))

    def wake(self):
        for address, backup in self._asleep:
            self._library.segment_map(c_void_p(address))
            if backup is not None:
                self._copy(address, backup.data_ptr(), len(backup))
        self._asleep.clear()

    def _copy(self, target, source, size):
        self._library.segment_copy(c_void_p(target), c_void_p(source), c_size_t(size))
