#!/usr/bin/python3 -S
"""An OCI hook that stands in for NVIDIA's container toolkit. It gives a container the simulated
driver and a GPU, through mounts of the shapes that the toolkit makes.

Its folder has the driver, a file for each GPU, and `mode`, which says `legacy` or `cdi`.
"""

import fcntl
import json
import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

HOST = Path("/run/toolkit")
GPU_COUNT = 4
MAJOR = 60  # which is set aside for local use, and has no driver
VARIABLES = f"SIMCUDA_DEVICES={GPU_COUNT}", "SIMCUDA_NODES=/dev/nvidia"


def mount(*words):
    subprocess.run(["mount", "--no-mtab", *words], check=True)


def bind(source, target, options="ro,nosuid,nodev"):
    target.parent.mkdir(parents=True, exist_ok=True)
    if not target.exists():
        target.mkdir() if Path(source).is_dir() else target.touch()
    mount("--bind", "-o", options, source, target)


def take_gpu(bundle):
    """As the device plugin does, it gives each to one container at a time. They take turns, so that
    a copy seldom gets its original's."""
    with open(HOST / "turns", "a+") as turns:
        fcntl.flock(turns, fcntl.LOCK_EX)
        turns.seek(0)
        given = [line.split() for line in turns]
        free = set(range(GPU_COUNT)) - {int(gpu) for gpu, owner in given if Path(owner).exists()}
        gpu = min(free, key=lambda gpu: (gpu - len(given)) % GPU_COUNT)
        print(gpu, bundle, file=turns)
    return gpu


def allow(gpu):
    cgroup = re.search(":devices:(.*)", Path("/proc/self/cgroup").read_text())[1]
    Path(f"/sys/fs/cgroup/devices{cgroup}/devices.allow").write_text(f"c {MAJOR}:{gpu} rwm")


def give_driver(root):
    libraries = root / "usr/lib/x86_64-linux-gnu"
    for library in HOST.glob("lib*"):
        bind(library, libraries / library.name)
        (libraries / f"{library.name.split('.')[0]}.so.1").symlink_to(library.name)
    bind(HOST / "firmware", root / "lib/firmware/nvidia/gsp.bin")
    bind(HOST / "socket", root / "run/nvidia-persistenced/socket", "nosuid,nodev,noexec")


# With no real driver there is no /proc/driver/nvidia, so these cover what every kernel has.
def give_legacy(root, gpus):
    for gpu in gpus:
        bind(HOST / f"nvidia{gpu}", root / f"dev/nvidia{gpu}", "ro,nosuid,noexec")
    mount("-t", "tmpfs", "-o", "mode=555,nosuid,nodev,noexec", "tmpfs", root / "proc/driver")
    for gpu in gpus:
        bind("/proc/tty", root / f"proc/driver/nvidia/gpus/{gpu}", "ro,nosuid,nodev,noexec")
    (root / "proc/driver/nvidia/params").write_text("ModifyDeviceFiles: 0\n")


def give_cdi(root, gpus):
    for gpu in gpus:
        os.mknod(root / f"dev/nvidia{gpu}", 0o20666, os.makedev(MAJOR, gpu))
    scratch = root / f"run/nvidia-ctk-hook{uuid.uuid4()}"
    mount("--mkdir", "-t", "tmpfs", "tmpfs", scratch)
    (scratch / "nvct-params").write_text("ModifyDeviceFiles: 0\n")
    bind(scratch / "nvct-params", root / "proc/devices", "ro,nodev,nosymfollow")


def main():
    state = json.load(sys.stdin)
    bundle = Path(state["bundle"])
    root, variables = bundle / "rootfs", json.loads((bundle / "config.json").read_text())
    wanted = [entry for entry in variables["process"]["env"] if "NVIDIA_VISIBLE_DEVICES=" in entry]
    if not wanted:
        return
    gpus = range(GPU_COUNT) if wanted[0].endswith("=all") else [take_gpu(bundle)]
    give_driver(root)
    for gpu in gpus:
        allow(gpu)
    (give_cdi if (HOST / "mode").read_text() == "cdi" else give_legacy)(root, gpus)


if __name__ == "__main__":
    os.umask(0)
    main()
