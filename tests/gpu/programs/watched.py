"""PyTorch with NCCL's watchdog, and a monitor of its own. It answers each line with a sum."""

import os
import sys
import threading
import time

import torch
from torch import distributed

os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
torch.cuda.set_device(0)
distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
state = torch.ones(256, 256, device="cuda")
done = torch.cuda.Event()
done.record()
polls = 0


def monitor():
    global polls
    while True:
        done.query()
        torch.cuda.current_stream().query()
        torch.cuda.mem_get_info()
        polls += 1
        time.sleep(0.01)


answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
threading.Thread(target=monitor, daemon=True).start()
for line in sys.stdin:
    if line == "step\n":
        state = state @ state / 256 + 1
        distributed.all_reduce(state)
        print(state[0, 0].item(), file=answers)
    else:
        wanted = polls + 30
        while polls < wanted:
            time.sleep(0.01)
        print("polled", file=answers)
