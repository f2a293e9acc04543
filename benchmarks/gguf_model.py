"""A small model of Llama's architecture, with random weights, for llama.cpp to serve."""

from pathlib import Path

import gguf
import numpy

LAYERS = 4
WIDTH = 512
FEED_FORWARD = 1536
HEADS = 8
KV_HEADS = 1
CONTEXT = 4096
SPECIAL = ["<unk>", "<s>", "</s>"]
TOKENS = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
LAYER_SHAPES = {
    **dict.fromkeys(["attn_q", "attn_output"], (WIDTH, WIDTH)),
    **dict.fromkeys(["attn_k", "attn_v"], (WIDTH // HEADS * KV_HEADS, WIDTH)),
    **dict.fromkeys(["ffn_gate", "ffn_up"], (FEED_FORWARD, WIDTH)),
    "ffn_down": (WIDTH, FEED_FORWARD),
}


def write_gguf(path: Path) -> None:
    """The model reads any text. At temperature 0 it writes printable ASCII, and never stops."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_context_length(CONTEXT)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType.CONTROL] * len(SPECIAL) + [gguf.TokenType.BYTE] * 256)

    random = numpy.random.default_rng(0)
    shapes = dict.fromkeys(["token_embd", "output"], (len(TOKENS), WIDTH))
    norms = ["output_norm"]
    for layer in range(LAYERS):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in LAYER_SHAPES.items()}
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    for name, shape in shapes.items():
        weights = random.standard_normal(shape, numpy.float32)
        if name != "token_embd":
            weights /= shape[1] ** 0.5
        if name == "output":  # a logit of 0 never wins, so no answer has broken UTF-8
            weights[: len(SPECIAL) + ord(" ")] = weights[len(SPECIAL) + ord("~") + 1 :] = 0
        writer.add_tensor(f"{name}.weight", weights.astype(numpy.float16))
    for name in norms:
        writer.add_tensor(f"{name}.weight", numpy.ones(WIDTH, numpy.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
