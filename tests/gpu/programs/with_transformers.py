"""Transformers' generate on a tiny Llama with random weights. It samples, and goes on from that."""

import torch
from stepper import drive
from transformers import LlamaConfig, LlamaForCausalLM

PROMPT_TOKENS = 16


def states():
    config = LlamaConfig(
        vocab_size=1024,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        eos_token_id=None,
    )
    model = LlamaForCausalLM(config).to("cuda", torch.bfloat16).eval()
    prompt = torch.randint(config.vocab_size, (2, PROMPT_TOKENS), device="cuda")
    while True:
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=3,
            do_sample=True,
            top_k=50,
            output_logits=True,
            return_dict_in_generate=True,
        )
        prompt = output.sequences[:, -PROMPT_TOKENS:]
        yield torch.cat(output.logits).float()


torch.manual_seed(0)
drive(torch, states())
