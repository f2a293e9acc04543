"""The process that has the GPU. Each public method answers the request of that name."""

import bisect
import hashlib
import time

import torch
from model import CONTEXT, SLOT_BYTES, VOCABULARY, Model, new_cache
from sleeping import SleepingPool

SIZES = [1, 2, 4, *range(8, 784, 8)]  # in tokens; a step is padded to the next
NEW_TOKENS_MAX = 16
FIRST_SLOT = 1  # slot 0 stands for positions that a sequence does not have


class Worker:
    """A reply depends only on its prompt. A prompt that is in the cache is not computed again, so
    its reply rests on what the cache has kept."""

    def __init__(self, allocator, cache_share):
        torch.set_grad_enabled(False)
        total = torch.cuda.mem_get_info()[1]
        self._pools = [SleepingPool(allocator, offload) for offload in (True, False)]
        with self._pools[0].in_use():
            self._model = Model()
        with self._pools[1].in_use():
            self._cache = new_cache(max(2 * CONTEXT, int(cache_share * total / SLOT_BYTES)))
        self._forget_prompts()

        # The graphs read and write these: tokens, positions and slots, and then the logits.
        self._staged = torch.zeros(3, CONTEXT, dtype=torch.long, pin_memory=True)
        self._inputs = self._staged.to("cuda")
        self._logits = torch.zeros(1, VOCABULARY, device="cuda")
        self._graphs = {}
        self._stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):  # loads every kernel that a graph will have
            for size in reversed(SIZES):
                self._forward(size)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def describe(self):
        free, total = torch.cuda.mem_get_info()
        cache_bytes = sum(pages.nbytes for pages in self._cache)
        return {"cache_share": cache_bytes / total, "free_bytes": free, "sizes": SIZES}

    def capture(self):
        """The largest goes first, so that the others fit in its memory."""
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(SIZES):
            self._graphs[size] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graphs[size], pool=pool, stream=self._stream):
                self._forward(size)
        return {"graphs": len(self._graphs)}

    def sweep(self):
        """Launches each graph once, which shows any cost that a resume has left for later."""
        start = time.perf_counter()
        self._inputs.zero_()
        for graph in self._graphs.values():
            graph.replay()
        torch.cuda.synchronize()
        return {"seconds": time.perf_counter() - start}

    def generate(self, prompt, tokens):
        known, count = list(prompt.encode()), int(tokens)
        if not (2 <= len(known) <= SIZES[-1] + 1 and 1 <= count <= NEW_TOKENS_MAX):
            raise ValueError("the prompt or the reply is too short or too long")
        cached = prompt in self._prompts
        if not cached:
            slots = self._take_slots(len(known) + NEW_TOKENS_MAX)  # which has room for padding
            self._prompts[prompt] = slots
            self._step(known[:-1], 0, slots)
        digest = hashlib.sha256()
        for _ in range(count):
            logits = self._step(known[-1:], len(known) - 1, self._prompts[prompt])
            if not logits.isfinite().all():
                raise ArithmeticError("the logits are not finite")
            digest.update(logits.numpy().tobytes())
            known.append(int(logits.argmax()))
        return {"tokens": known[-count:], "digest": digest.hexdigest(), "cached": cached}

    def discard(self):
        import gpusnap

        for pages in self._cache:
            gpusnap.discard(pages)
        self._forget_prompts()

    def sleep(self):
        for pool in self._pools:
            pool.sleep()
        self._forget_prompts()
        torch.cuda.empty_cache()

    def wake(self):
        for pool in self._pools:
            pool.wake()
        for pages in self._cache:
            pages.zero_()

    def _forget_prompts(self):
        self._prompts, self._next_slot = {}, FIRST_SLOT

    def _take_slots(self, count):
        if self._next_slot + count > len(self._cache[0]):
            self._forget_prompts()
        self._next_slot += count
        return torch.arange(self._next_slot - count, self._next_slot)

    def _forward(self, size):
        tokens, positions, slots = self._inputs
        logits = self._model.last_logits(tokens[:size], positions[:size], slots, self._cache)
        self._logits.copy_(logits)

    def _step(self, tokens, position, slots):
        size = SIZES[bisect.bisect_left(SIZES, len(tokens))]
        self._staged.zero_()
        self._staged[0, : len(tokens)] = torch.tensor(tokens)
        self._staged[1, :size] = torch.arange(position, position + size)
        self._staged[2, : len(slots)] = slots
        self._inputs.copy_(self._staged, non_blocking=True)
        self._graphs[size].replay()
        return self._logits.cpu()
