#!/usr/bin/env python3
"""A tensor-parallel Llama with seeded random weights, whose NCCL collectives are in a CUDA graph.

Rank 0 starts the others, serves as serve.py does, and sends them each step's tokens through pipes.
A step reads the last 64 tokens, so there is no KV cache. Ranks take the GPUs in turn.
"""

import argparse
import hashlib
import multiprocessing
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
from endpoint import Reply, serve
from torch import Tensor, distributed
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

WINDOW, HEAD = 64, 128


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    kv_heads: int


SHAPES = {
    "8b": Shape(128256, 4096, 14336, 32, 8),  # Llama 3 8B: 16.06 GB in bf16
    "small": Shape(32000, 1024, 3584, 2, 4),  # 0.19 GB
}


def weight(rows: int, columns: int) -> Tensor:
    return torch.empty(rows, columns, dtype=torch.bfloat16, device="cuda").normal_(std=0.02)


def norm(x: Tensor) -> Tensor:
    return rms_norm(x, x.shape[-1:], eps=1e-5)


class Shard:
    """One rank's share of every matrix, split as Megatron does it."""

    def __init__(self, shape: Shape, rank: int, ranks: int):
        torch.manual_seed(rank)
        words, inner = shape.vocabulary // ranks, shape.intermediate // ranks
        hidden, queries, keys = shape.hidden, shape.hidden // ranks, shape.kv_heads * HEAD // ranks
        self.ranks, self.first_word, self.qkv_sizes = ranks, rank * words, [queries, keys, keys]
        self.embedding, self.head = weight(words, hidden), weight(words, hidden)
        sizes = (
            (queries + 2 * keys, hidden),
            (hidden, queries),
            (2 * inner, hidden),
            (hidden, inner),
        )
        self.layers = [[weight(*size) for size in sizes] for _ in range(shape.layers)]
        rates = 500000.0 ** -(torch.arange(0, HEAD, 2) / HEAD)
        angles = torch.outer(torch.arange(WINDOW), rates).repeat(1, 2)
        self.cos, self.sin = angles.cos().to(self.head), angles.sin().to(self.head)

    def summed(self, x: Tensor) -> Tensor:
        if self.ranks > 1:
            distributed.all_reduce(x)
        return x

    def rotated(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat([-second, first], -1) * self.sin

    def attention(self, qkv: Tensor) -> Tensor:
        q, k, v = (
            x.view(1, WINDOW, -1, HEAD).transpose(1, 2) for x in qkv.split(self.qkv_sizes, 1)
        )
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            heads = scaled_dot_product_attention(
                self.rotated(q), self.rotated(k), v, is_causal=True, enable_gqa=True
            )
        return heads.transpose(1, 2).reshape(WINDOW, -1)

    def logits(self, ids: Tensor) -> Tensor:
        rows = (ids - self.first_word).clamp(0, len(self.embedding) - 1)
        x = self.summed(self.embedding[rows] * (rows + self.first_word == ids)[:, None])
        for qkv, out, gate_up, down in self.layers:
            x = x + self.summed(linear(self.attention(linear(norm(x), qkv)), out))
            gate, up = linear(norm(x), gate_up).chunk(2, -1)
            x = x + self.summed(linear(silu(gate) * up, down))
        own = linear(norm(x[-1]), self.head).float()
        if self.ranks == 1:
            return own
        logits = own.new_empty(self.ranks * len(own))
        distributed.all_gather_into_tensor(logits, own)
        return logits

    def capture(self) -> None:
        self.ids = torch.zeros(WINDOW, dtype=torch.long, device="cuda")
        self.graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):  # NCCL and cuBLAS cannot set themselves up in a capture
            self.logits(self.ids)
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.output = self.logits(self.ids)

    def step(self, window: list[int]) -> Tensor:
        """Gives the logits of the next token."""
        self.ids.copy_(torch.tensor(window))
        self.graph.replay()
        return self.output


def start_rank(shape: Shape, rank: int, ranks: int, store: distributed.Store) -> Shard:
    torch.cuda.set_device(rank % torch.cuda.device_count())
    if ranks > 1:
        distributed.init_process_group("nccl", store=store, rank=rank, world_size=ranks)
    shard = Shard(shape, rank, ranks)
    shard.capture()
    return shard


def follow(shape: Shape, rank: int, ranks: int, store_port: int, leader: Connection) -> None:
    shard = start_rank(shape, rank, ranks, distributed.TCPStore("127.0.0.1", store_port))
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            shard.step(leader.recv())


def lead(shape: Shape, ranks: int, port: int) -> None:
    store = distributed.TCPStore("127.0.0.1", 0, is_master=True)
    spawn, followers = multiprocessing.get_context("spawn"), []
    for rank in range(1, ranks):
        its_end, pipe = spawn.Pipe(duplex=False)
        arguments = shape, rank, ranks, store.port, its_end
        spawn.Process(target=follow, args=arguments, daemon=True).start()
        its_end.close()
        followers.append(pipe)
    shard = start_rank(shape, 0, ranks, store)

    def generate(prompt: bytes, tokens: int) -> Reply:
        start, ids, digest = time.perf_counter(), [0] * WINDOW + list(prompt), hashlib.sha256()
        for _ in range(tokens):
            for pipe in followers:
                pipe.send(ids[-WINDOW:])
            logits = shard.step(ids[-WINDOW:]).cpu()
            if not logits.isfinite().all():
                raise ArithmeticError("the logits are not finite")
            digest.update(logits.numpy())
            ids.append(int(logits.argmax()))
        seconds = time.perf_counter() - start
        return {"tokens": ids[-tokens:], "digest": digest.hexdigest(), "seconds": seconds}

    serve(generate, port)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--ranks", type=int, choices=[1, 2, 4], default=2)
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    options = parser.parse_args()
    lead(SHAPES[options.shape], options.ranks, options.port)


if __name__ == "__main__":
    main()
