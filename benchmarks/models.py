"""python3 -m benchmarks.models SHAPE FOLDER: writes a model with seeded random weights, for vLLM.

The engine's own dummy weights are so small that its answers hardly depend on them. The tokenizer's
words are t0, t1 and so on. FOLDER/adapter is a LoRA adapter for the small shape.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

from benchmarks.processes import Json

SMALL: Json = {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
SHAPES: dict[str, Json] = {
    "8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "small": {"model_type": "llama", **SMALL},
    "moe": {"model_type": "mixtral", "num_local_experts": 8, "head_dim": 128, **SMALL},
}


def write_tokenizer(folder: Path, size: int) -> None:
    words = {f"t{number}": number for number in range(size)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "t0"},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "t1", "eos_token": "t2"}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def main(shape: str, folder: Path) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SHAPES[shape], max_position_embeddings=8192)
    with torch.device("cuda" if shape == "8b" else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="5GB")
    write_tokenizer(folder, config.vocab_size)
    if shape == "small":
        import peft

        adapter = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        peft.get_peft_model(model, adapter).save_pretrained(folder / "adapter")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
