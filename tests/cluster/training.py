"""Stands in for a training job. Each step depends on all before it, through the GPU's memory and
through Python's random numbers. It goes only as far as the file `limit` says."""

import ctypes
import hashlib
import random
import time
from pathlib import Path

import holder

STEPS, SIZE = 600, 1 << 20

holder.start(SIZE)
random.seed(0)
weights = ctypes.create_string_buffer(SIZE)
for step in range(STEPS):
    while step >= int(Path("limit").read_text() or 0):
        time.sleep(0.05)
    holder.call("cuMemcpyDtoH_v2", weights, holder.address, ctypes.c_size_t(SIZE))
    loss = hashlib.sha256(weights).digest()
    place = ctypes.c_uint64(holder.address.value + random.randrange(SIZE - len(loss)))
    holder.call("cuMemcpyHtoD_v2", place, loss, ctypes.c_size_t(len(loss)))
    print(step, loss.hex(), flush=True)
    time.sleep(0.01)
