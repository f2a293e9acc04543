"""Makes a store for this folder. Run it once for each new format, and never remake an old one.

    cd tests/formats
    LD_LIBRARY_PATH=BUILD/tests/driver PATH=BUILD/tools/snapctl:$PATH \\
        snapctl run --store VERSION/store python3 make_store.py > VERSION/contents.json

Each snapshot adds one block, under another codec. What is printed comes from the bytes that were
uploaded, not from the store.
"""

import ctypes
import hashlib
import json
import os
import random
import struct
import subprocess
from ctypes import byref, c_size_t, c_uint64, c_void_p

CHUNK = 1 << 16
PTX = b"""
.version 8.0
.target sm_75
.address_size 64
.visible .global .align 4 .b8 motto[16];
"""

driver = ctypes.CDLL("libcuda.so.1")
chance = random.Random(1)


def call(name, *arguments):
    if status := getattr(driver, name)(*arguments):
        raise RuntimeError(f"{name} failed with status {status}")


def upload(address, content):
    call("cuMemcpyHtoD_v2", address, content, c_size_t(len(content)))
    sha256 = hashlib.sha256(content).hexdigest()
    return {"address": hex(address.value), "size": len(content), "sha256": sha256}


def add_block(content):
    address = c_uint64()
    call("cuMemAlloc_v2", byref(address), c_size_t(len(content)))
    return upload(address, content)


def add_global():
    module, address = c_void_p(), c_uint64()
    call("cuModuleLoadData", byref(module), PTX)
    call("cuModuleGetGlobal_v2", byref(address), None, module, b"motto")
    return upload(address, b"opens for ever..")


def phrases():
    return chance.randbytes(1024) * (CHUNK // 1024)


def bf16_weights():
    return b"".join(struct.pack("<f", chance.gauss(0, 0.02))[2:] for _ in range(CHUNK // 2))


def main():
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuStreamCreate", byref(c_void_p()), 0)
    call("cuEventCreate", byref(c_void_p()), 0)
    motto, blocks, snapshots = add_global(), [], []
    for codec, content in {
        "none": phrases() + bytes(CHUNK),
        "lz4": phrases(),
        "zstd": phrases(),
        "floats": bf16_weights(),
    }.items():
        blocks.append(add_block(content))
        words = ["snapshot", str(os.getpid()), "--json", "--tag", codec, "--compress", codec]
        report = json.loads(subprocess.check_output(["snapctl", *words]))
        snapshots.append({"id": report["id"], "tag": codec, "blocks": [*blocks]})
    print(json.dumps({"global": motto, "snapshots": snapshots}, indent=2))


if __name__ == "__main__":
    main()
