"""Batches of JPEG files decoded by nvJPEG, on the GPU's JPEG engines if it has any."""

import sys

import torch
from stepper import drive

try:
    from torchvision import io
except ImportError as error:
    print(error, file=sys.stderr)
    sys.exit(77)


def states():
    pictures = torch.randint(256, (8, 3, 256, 256), dtype=torch.uint8, device="cuda")
    while True:
        files = [io.encode_jpeg(picture, quality=90) for picture in pictures.cpu()]
        decoded = io.decode_jpeg(files, io.ImageReadMode.RGB, device="cuda")
        torch.cuda.synchronize()  # the decoder has a stream of its own
        pictures = torch.stack(decoded) + pictures.roll(1, dims=-1)
        yield pictures.float()


torch.manual_seed(0)
drive(torch, states())
