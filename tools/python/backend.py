"""pip's build backend: meson-python, with cuda.h from NVIDIA's wheels, and nvcc if need be.

It also tags the wheel for the glibc that its binaries need.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import mesonpy

Settings = dict[str, str | list[str]]

REQUIREMENTS = Path(__file__).parents[1] / "requirements"
HEADER_WHEEL = (REQUIREMENTS / "header.txt").read_text().strip()
HEADER_NAME, HEADER_VERSION = HEADER_WHEEL.split("==")


def is_toolkit(folder: Path) -> bool:
    try:
        nvcc = subprocess.run([folder / "bin/nvcc", "--version"], capture_output=True)
    except OSError:
        return False
    return b"release 13." in nvcc.stdout and (folder / "include/cuda.h").exists()


def setup_arguments(settings: Settings | None) -> list[str]:
    given = (settings or {}).get("setup-args", [])
    return [given] if isinstance(given, str) else given


def names(settings: Settings | None, option: str) -> bool:
    return any(word.startswith(f"-D{option}=") for word in setup_arguments(settings))


def host_toolkit() -> Path:
    nvcc = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")
    return Path(os.environ.get("CUDA_HOME") or nvcc.resolve().parent.parent)


def requirements(settings: Settings | None) -> list[str]:
    if names(settings, "toolkit") or is_toolkit(host_toolkit()):
        return [] if names(settings, "header_folder") else [HEADER_WHEEL]
    # There is room for one version of a wheel. Only kernels are built here, which need no runtime.
    toolkit = (REQUIREMENTS / "toolkit.txt").read_text().splitlines()
    return [HEADER_WHEEL if line.startswith(f"{HEADER_NAME}==") else line for line in toolkit]


def find_toolkit(settings: Settings | None) -> Path:
    for folder in host_toolkit(), *(Path(entry, "nvidia/cu13") for entry in sys.path):
        if is_toolkit(folder):
            return folder.absolute()
    sys.exit(
        f"gpusnap: no CUDA 13 toolkit is in {host_toolkit()}. Name one in CUDA_HOME, or run:\n"
        f"    pip install {' '.join(requirements(settings))}"
    )


def with_cuda(settings: Settings | None) -> Settings:
    arguments = list(setup_arguments(settings))
    if not names(settings, "toolkit"):
        arguments.append(f"-Dtoolkit={find_toolkit(settings)}")
    for wheel in importlib.metadata.distributions(name=HEADER_NAME):
        if wheel.version == HEADER_VERSION and not names(settings, "header_folder"):
            arguments.append(f"-Dheader_folder={wheel.locate_file('nvidia/cu13/include')}")
            break
    return {**(settings or {}), "setup-args": arguments}


def describe_binaries(wheel: Path) -> str:
    """What readelf says of the libraries and the symbol versions that they need."""
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
        binaries = [
            archive.extract(name, folder)
            for name in archive.namelist()
            if archive.open(name).read(4) == b"\x7fELF"
        ]
        command = ["readelf", "--dynamic", "--version-info", "--wide", *binaries]
        return subprocess.check_output(command, text=True, env={**os.environ, "LC_ALL": "C"})


def platform_tag(description: str) -> str:
    """It stays plain if a library was linked dynamically, for want of a static one."""
    libraries = re.findall(r"\(NEEDED\).*\[(.*?)\.so", description)
    if set(libraries) - {"libc", "libm", "ld-linux-x86-64"}:
        return "linux_x86_64"
    minors = [int(minor) for minor in re.findall(r"\bGLIBC_2\.(\d+)", description)]
    if "GLIBC_ABI_DT_RELR" in description:  # packed relocations
        minors.append(36)
    return f"manylinux_2_{max(minors)}_x86_64"


def retag(wheel: Path) -> str:
    tag = platform_tag(describe_binaries(wheel))
    command = [sys.executable, "-m", "wheel", "tags", "--remove", f"--platform-tag={tag}"]
    return subprocess.check_output([*command, wheel], text=True).strip()


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    own = mesonpy.get_requires_for_build_wheel(config_settings)
    return [*own, "wheel>=0.40", *requirements(config_settings)]


def get_requires_for_build_sdist(config_settings: Settings | None = None) -> list[str]:
    own = mesonpy.get_requires_for_build_sdist(config_settings)
    return [*own, *requirements(config_settings)]


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    settings = with_cuda(config_settings)
    name = mesonpy.build_wheel(wheel_directory, settings, metadata_directory)
    return retag(Path(wheel_directory, name))


def build_sdist(sdist_directory: str, config_settings: Settings | None = None) -> str:
    return str(mesonpy.build_sdist(sdist_directory, with_cuda(config_settings)))
