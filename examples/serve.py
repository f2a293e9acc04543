#!/usr/bin/env python3
"""An ordinary Transformers server: a Llama with seeded random weights, decoding greedily.

A prompt's bytes are its tokens. A reply has the new tokens and a digest of their logits' bits.
"""

import argparse
import hashlib
import time
from functools import partial
from typing import Any

import torch
from endpoint import LENGTH_MAX, Reply, serve
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

SHAPES = {
    "8b": {  # Llama 3 8B: 16.06 GB in bf16
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "1b": {  # Llama 3.2 1B: 2.47 GB
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "narrow": {  # 0.77 GB, with the layers and heads of 8b, and so as much work for the CPU
        "vocab_size": 128256,
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "small": {  # 0.24 GB
        "vocab_size": 32000,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
    },
}


def make_model(shape: str, device: str) -> Any:
    config = LlamaConfig(
        **SHAPES[shape],
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
        eos_token_id=None,  # so that a reply is as long as was asked
    )
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def load_model(folder: str, device: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", local_files_only=True)
    return model.to(device)


def generate(model: Any, prompt: bytes, tokens: int, cache: Any = None) -> Reply:
    start, cpu_start = time.perf_counter(), time.thread_time()
    ids = torch.tensor([list(prompt)], device=model.device)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        past_key_values=cache,
        max_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    new_tokens = output.sequences[0, len(prompt) :].tolist()
    times = {"seconds": time.perf_counter() - start, "cpu_seconds": time.thread_time() - cpu_start}

    logits = torch.cat(output.logits)
    if not logits.isfinite().all():
        raise ArithmeticError("the logits are not finite")
    digest = hashlib.sha256(logits.cpu().numpy()).hexdigest()
    return {"tokens": new_tokens, "digest": digest, **times}


def generate_compiled(model: Any, cache: Any, prompt: bytes, tokens: int) -> Reply:
    """Given a static cache on a GPU, Transformers decodes with torch.compile and CUDA graphs. The
    compiler's counters in the reply change whenever it compiles or captures."""
    cache.reset()
    reply = generate(model, prompt, tokens, cache)
    counters = torch._dynamo.utils.counters
    return {**reply, "compiler": {**counters["stats"], **counters["inductor"]}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--save", metavar="FOLDER", help="write the model there, and exit")
    parser.add_argument("--load", metavar="FOLDER", help="serve the model that --save wrote")
    parser.add_argument("--compile", action="store_true", help="use torch.compile and CUDA graphs")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    options = parser.parse_args()

    if options.load:
        model = load_model(options.load, options.device)
    else:
        model = make_model(options.shape, options.device)
    if options.save:
        model.save_pretrained(options.save, max_shard_size="5GB")
    elif options.compile:
        cache = StaticCache(model.config, max_cache_len=2 * LENGTH_MAX)
        serve(partial(generate_compiled, model, cache), options.port)
    else:
        serve(partial(generate, model), options.port)


if __name__ == "__main__":
    main()
