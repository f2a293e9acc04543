#!/usr/bin/env python3
"""An ordinary training job: GPT-2 with dropout and Adam, on made-up text that each epoch shuffles.

It saves no checkpoint of its own. It prints each step's loss exactly, until it is stopped.
Under torchrun it shards the model by FSDP, and the ranks take the GPUs in turn.
"""

import argparse
import itertools
import os

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

SHAPES = {
    "gpt2": {},  # 124M parameters
    "small": {"vocab_size": 512, "n_embd": 64, "n_layer": 2, "n_head": 2},
}
TEXTS, LENGTH, BATCH = 128, 128, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="gpt2")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()

    # Without these, two runs differ in their last bits.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if options.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())

    config = GPT2Config(**SHAPES[options.shape], bos_token_id=0, eos_token_id=0, use_cache=False)
    with torch.device(options.device):
        model = GPT2LMHeadModel(config).train()
    if ranks > 1:
        torch.distributed.init_process_group("nccl" if options.device == "cuda" else "gloo")
        mesh = init_device_mesh(options.device, (ranks,))
        for module in *model.transformer.h, model:
            fully_shard(module, mesh=mesh)
        torch.manual_seed(rank)  # for text and dropout of its own
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    texts = torch.randint(config.vocab_size, (TEXTS, LENGTH + 1))
    loader = torch.utils.data.DataLoader(texts, batch_size=BATCH, shuffle=True)

    for step, batch in enumerate(itertools.chain.from_iterable(itertools.repeat(loader)), 1):
        ids = batch.to(options.device)
        logits = model(ids[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0:
            print(f"step {step} loss {loss.item().hex()}", flush=True)


if __name__ == "__main__":
    main()
