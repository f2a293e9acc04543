#!/usr/bin/env python3
"""A server that needs only the CUDA driver, real or simulated.

Its "model" is a table of random rows in device memory. Each token picks a row, which is copied into
a cache on the device and picks the next token. A reply has the tokens and a digest of the cache.
"""

import argparse
import ctypes
import hashlib
import random
from ctypes import byref, c_size_t, c_uint64, c_void_p

from endpoint import LENGTH_MAX, Reply, serve

ROW_BYTES = 4096
ROWS = 32768
UPLOAD_BYTES = 1 << 20

driver = ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    if status := getattr(driver, name)(*arguments):
        raise RuntimeError(f"{name} failed with status {status}")


def allocate(size: int) -> int:
    address = c_uint64()
    call("cuMemAlloc_v2", byref(address), c_size_t(size))
    return address.value


class Model:
    def __init__(self) -> None:
        context, self.stream = c_void_p(), c_void_p()
        call("cuInit", 0)
        call("cuDevicePrimaryCtxRetain", byref(context), 0)
        call("cuCtxSetCurrent", context)
        call("cuStreamCreate", byref(self.stream), 0)
        self.table = allocate(ROWS * ROW_BYTES)
        self.cache = allocate(LENGTH_MAX * ROW_BYTES)

        weights = random.Random(0)
        for address in range(self.table, self.table + ROWS * ROW_BYTES, UPLOAD_BYTES):
            piece = weights.randbytes(UPLOAD_BYTES)
            call("cuMemcpyHtoD_v2", c_uint64(address), piece, c_size_t(UPLOAD_BYTES))

    def look_up(self, token: int, position: int) -> bytes:
        source = c_uint64(self.table + token * ROW_BYTES)
        slot = c_uint64(self.cache + position * ROW_BYTES)
        row = ctypes.create_string_buffer(ROW_BYTES)
        call("cuMemcpyDtoDAsync_v2", slot, source, c_size_t(ROW_BYTES), self.stream)
        call("cuStreamSynchronize", self.stream)
        call("cuMemcpyDtoH_v2", row, slot, c_size_t(ROW_BYTES))
        return row.raw

    def generate(self, prompt: bytes, tokens: int) -> Reply:
        digest = hashlib.sha256(prompt)
        new_tokens = []
        for position in range(tokens):
            token = int(digest.hexdigest(), 16) % ROWS
            digest.update(self.look_up(token, position))
            new_tokens.append(token)
        return {"tokens": new_tokens, "digest": digest.hexdigest()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    port = parser.parse_args().port
    serve(Model().generate, port)


if __name__ == "__main__":
    main()
