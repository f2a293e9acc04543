"""A small decoder with seeded weights, whose attention reads a paged cache of keys and values."""

import torch
from torch.nn.functional import rms_norm, silu

LAYERS, WIDTH, INNER, VOCABULARY, CONTEXT = 16, 512, 1536, 32000, 1024
HEADS, CACHED_HEADS, HEAD = 4, 2, 128
CACHED_WIDTH = CACHED_HEADS * HEAD
DTYPE = torch.bfloat16
SLOT_BYTES = LAYERS * 2 * CACHED_WIDTH * DTYPE.itemsize


def weight(rows, columns, deviation=None):
    made = torch.empty(rows, columns, dtype=DTYPE, device="cuda")
    return made.normal_(std=deviation or rows**-0.5)


def new_cache(slots):
    """A slot holds one token's key, and then its value."""
    return [torch.zeros(slots, 2 * CACHED_WIDTH, dtype=DTYPE, device="cuda") for _ in range(LAYERS)]


def attend(queries, entries, hidden):
    keys, values = entries.view(CONTEXT, 2, CACHED_HEADS, HEAD).permute(1, 2, 0, 3)
    grouped = (
        queries.view(len(queries), HEADS, HEAD).transpose(0, 1).reshape(CACHED_HEADS, -1, HEAD)
    )
    scores = (grouped @ keys.mT * HEAD**-0.5).view(HEADS, -1, CONTEXT)
    shares = scores.masked_fill_(hidden, -torch.inf).softmax(-1).view(CACHED_HEADS, -1, CONTEXT)
    return (shares @ values).view(HEADS, -1, HEAD).transpose(0, 1).reshape(-1, WIDTH)


class Model:
    def __init__(self):
        torch.manual_seed(0)
        self.tokens, self.positions = weight(VOCABULARY, WIDTH, 1), weight(CONTEXT, WIDTH, 1)
        shapes = [
            (WIDTH, WIDTH + 2 * CACHED_WIDTH),
            (WIDTH, WIDTH),
            (WIDTH, 2 * INNER),
            (INNER, WIDTH),
        ]
        self.layers = [[weight(*shape) for shape in shapes] for _ in range(LAYERS)]
        self.head = weight(WIDTH, VOCABULARY)

    def last_logits(self, tokens, positions, slots, cache):
        """The tokens are of one sequence, and `slots` has a place in the cache for each of its
        positions. Those after a token's own are hidden from it, so they need only be finite."""
        x = self.tokens[tokens] + self.positions[positions]
        hidden = torch.arange(CONTEXT, device="cuda") > positions[:, None]
        written = slots[positions]
        for (project, merge, widen, narrow), pages in zip(self.layers, cache, strict=True):
            queries, entries = (rms_norm(x, [WIDTH]) @ project).tensor_split([WIDTH], dim=1)
            pages.index_copy_(0, written, entries)
            x = x + attend(queries, pages.index_select(0, slots), hidden) @ merge
            gate, signal = (rms_norm(x, [WIDTH]) @ widen).chunk(2, dim=1)
            x = x + (silu(gate) * signal) @ narrow
        return rms_norm(x[-1:], [WIDTH]) @ self.head
