"""python3 -m benchmarks.workloads NAME: a program with random weights, for timing commands on.

Each line of input is `step` or a call of the API, and is answered with the seconds that it took.
It takes the GPU at its first step.
"""

import ctypes
import importlib
import json
import sys
import time
from collections.abc import Callable, Iterator


def tiny() -> Iterator[object]:
    cuda, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    yield None
    size = ctypes.c_size_t(1 << 20)
    if (
        cuda.cuInit(0)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or cuda.cuCtxSetCurrent(context)
        or cuda.cuMemAlloc_v2(ctypes.byref(block), size)
    ):
        raise RuntimeError("cannot allocate GPU memory")
    for value in range(1, 256):
        yield cuda.cuMemsetD8_v2(block, value, size) or cuda.cuCtxSynchronize()


def diffusion() -> Iterator[object]:
    """A denoising step of SDXL's U-Net, of 2.6 billion parameters, on four 1024-pixel images."""
    import torch
    from diffusers import UNet2DConditionModel

    yield None
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.float16)
    model = UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
    ).requires_grad_(False)
    while True:
        yield model(torch.randn(4, 4, 128, 128), 500, torch.randn(4, 77, 2048)).sample.sum().item()


def training() -> Iterator[object]:
    """ViT-L, with AdamW and mixed precision, on batches that four workers load."""
    import torch
    import torchvision

    yield None
    with torch.device("cuda"):
        model = torchvision.models.vit_l_16()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    images = torchvision.datasets.FakeData(9999, transform=torchvision.transforms.ToTensor())
    for batch, labels in torch.utils.data.DataLoader(images, 16, num_workers=4, pin_memory=True):
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(batch.cuda()), labels.cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def jax_training() -> Iterator[object]:
    """Half a billion parameters under Adam, with JAX's default preallocation."""
    import jax
    import optax

    yield None
    keys = jax.random.split(jax.random.key(0), 32)
    layers = [jax.random.normal(key, (4096, 4096)) / 64 for key in keys]
    optimizer = optax.adam(1e-4)

    def loss_of(layers: list[jax.Array]) -> jax.Array:
        values = jax.random.normal(keys[0], (256, 4096))
        for layer in layers:
            values += jax.nn.gelu(values @ layer) / 8
        return values.var()

    def step(layers: list[jax.Array], state: object) -> tuple[jax.Array, list[jax.Array], object]:
        loss, gradients = jax.value_and_grad(loss_of)(layers)
        updates, state = optimizer.update(gradients, state)
        return loss, optax.apply_updates(layers, updates), state

    compiled, state = jax.jit(step, donate_argnums=(0, 1)), optimizer.init(layers)
    while True:
        loss, layers, state = compiled(layers, state)
        yield float(loss)


WORKLOADS: dict[str, Callable[[], Iterator[object]]] = {
    "tiny": tiny,
    "diffusion": diffusion,
    "training": training,
    "jax": jax_training,
}


def main(name: str) -> None:
    api, steps = importlib.import_module("gpusnap"), WORKLOADS[name]()
    next(steps)
    for line in map(str.strip, sys.stdin):
        start = time.perf_counter()
        next(steps) if line == "step" else getattr(api, line)()
        print(json.dumps({"wall_s": time.perf_counter() - start}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
