"""The build tree under test, and the driver that it runs on."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

BUILD = Path(os.environ.get("GPUSNAP_BUILD") or "build").resolve()
DRIVER = os.environ.get("GPUSNAP_TEST_DRIVER") or "simulated"

SHIM = BUILD / "shim/libgpusnap.so"
RUNNER = BUILD / "tools/snapctl/snapctl"  # which finds this tree's library
SNAPCTL = Path(os.environ.get("GPUSNAP_TEST_SNAPCTL") or RUNNER).resolve()
CUDA_CHECKPOINT = BUILD / "tools/cuda-checkpoint/cuda-checkpoint"
SOURCE = Path(__file__).resolve().parents[2]
PROGRAMS = BUILD / "tests/programs"
IMAGES = PROGRAMS / "images"
SIMULATOR = BUILD / "tests/driver"

KIB, MIB = 1 << 10, 1 << 20
CHUNK = 64 * KIB

SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|FATAL): \w+Sanitizer|runtime error: |CHECK failed")


@functools.cache
def libraries_of(binary: Path) -> dict[str, str]:
    """Maps the name of each library that the binary loads to its path."""
    listing = subprocess.run(["ldd", binary], capture_output=True, text=True, check=True).stdout
    return dict(re.findall(r"(\S+) => (\S+)", listing))


def sanitizer_runtime(binary: Path = SHIM) -> list[str]:
    """What has to come first in LD_PRELOAD."""
    return [path for name, path in libraries_of(binary).items() if re.match("lib[at]san", name)]


def thread_sanitized() -> bool:
    return any("libtsan" in path for path in sanitizer_runtime())


def is_privileged() -> bool:
    sys_admin = 1 << 21
    held = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return os.geteuid() == 0 and bool(held and int(held[1], 16) & sys_admin)


def arena_address() -> int:
    # ThreadSanitizer leaves a program few addresses, and the default is not among them.
    return 0x1000000000 if thread_sanitized() else 0x200000000000


def base_environment() -> dict[str, str]:
    """This process's environment, without its gpusnap settings and with the driver chosen."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name == "GPUSNAP_CRIU" or not name.startswith(("GPUSNAP_", "SIMCUDA_", "LD_PRELOAD"))
    }
    environment.pop("PYTHONUNBUFFERED", None)  # it splits a printed line into several writes
    environment["GPUSNAP_AGENT"] = "none"  # the host may have one
    if DRIVER == "simulated":
        environment["LD_LIBRARY_PATH"] = f"{SIMULATOR}:{SIMULATOR}/nvml"
    if thread_sanitized():
        environment["GPUSNAP_ARENA"] = f"{arena_address():#x},64G"
    # The real driver maps memory in ASan's shadow gap, and keeps its allocations until exit.
    environment["ASAN_OPTIONS"] = f"protect_shadow_gap=0:detect_leaks={int(DRIVER != 'real')}"
    environment["UBSAN_OPTIONS"] = "print_stacktrace=1"
    environment["TSAN_OPTIONS"] = "atexit_sleep_ms=0:die_after_fork=0"
    return environment


def share_workload(folder: Path) -> None:
    """Copies `buffers` and all that it needs to where another user can run it."""
    folder.chmod(0o755)
    for path in SHIM, PROGRAMS / "buffers", SIMULATOR / "libcuda.so.1":
        shutil.copy(path, folder)
    shutil.copytree(IMAGES, folder / "images")
