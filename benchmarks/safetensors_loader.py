"""The model of examples/serve.py, in a process that frees its weights and loads them again.

Its arguments are the shape, the folder that `serve.py --save` wrote, and the device. Each line on
stdin is `build PROMPT`, `free` or `load BACKEND PROMPT`, and is answered by a line of JSON.
"""

import gc
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file  # type: ignore[import-not-found, unused-ignore]
from serve import generate, make_model


def free(model: Any) -> dict[str, object]:
    """The buffers that the files lack stay."""
    empty = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
    model.load_state_dict(empty, assign=True)
    gc.collect()
    torch.cuda.empty_cache()
    return {"held_bytes": torch.cuda.memory_reserved()}


def load(model: Any, folder: Path, device: str, backend: str, prompt: str) -> dict[str, object]:
    start = time.perf_counter()
    weights = {}
    for path in sorted(folder.glob("*.safetensors")):
        weights.update(load_file(path, device=device, backend=backend))
    model.load_state_dict(weights, assign=True)
    return {"load_s": time.perf_counter() - start, **generate(model, prompt.encode(), 1)}


def main() -> None:
    shape, folder, device = sys.argv[1:]
    answers, sys.stdout = sys.stdout, sys.stderr  # what a library prints must not pass for one
    model = None
    for line in sys.stdin:
        command, _, rest = line.rstrip("\n").partition(" ")
        if command == "build":
            model = make_model(shape, device)
            answer = generate(model, rest.encode(), 1)
        elif command == "free":
            answer = free(model)
        elif command == "load":
            answer = load(model, Path(folder), device, *rest.split(" ", 1))
        else:
            sys.exit(f"unknown command {command!r}")
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
