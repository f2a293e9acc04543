"""pip's build backend: meson-python, with nvcc from NVIDIA's wheels where the host has none."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import mesonpy

Settings = dict[str, str | list[str]]

TOOLKIT_WHEELS = Path(__file__).parents[1] / "requirements/toolkit.txt"


def is_toolkit(folder: Path) -> bool:
    try:
        nvcc = subprocess.run([folder / "bin/nvcc", "--version"], capture_output=True)
    except OSError:
        return False
    return b"release 13." in nvcc.stdout and (folder / "include/cuda.h").exists()


def setup_arguments(settings: Settings | None) -> list[str]:
    given = (settings or {}).get("setup-args", [])
    return [given] if isinstance(given, str) else given


def names_toolkit(settings: Settings | None) -> bool:
    return any(word.startswith("-Dtoolkit=") for word in setup_arguments(settings))


def host_toolkit() -> Path:
    nvcc = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")
    return Path(os.environ.get("CUDA_HOME") or nvcc.resolve().parent.parent)


def toolkit_requirements(settings: Settings | None) -> list[str]:
    if names_toolkit(settings) or is_toolkit(host_toolkit()):
        return []
    return TOOLKIT_WHEELS.read_text().splitlines()


def with_toolkit(settings: Settings | None) -> Settings | None:
    if names_toolkit(settings):
        return settings
    for folder in host_toolkit(), *(Path(entry, "nvidia/cu13") for entry in sys.path):
        if is_toolkit(folder):
            arguments = [*setup_arguments(settings), f"-Dtoolkit={folder.absolute()}"]
            return {**(settings or {}), "setup-args": arguments}
    sys.exit(
        f"gpusnap: no CUDA 13 toolkit is in {host_toolkit()}. Name one in CUDA_HOME, or run:\n"
        f"    pip install {' '.join(toolkit_requirements(settings))}"
    )


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    own = mesonpy.get_requires_for_build_wheel(config_settings)
    return [*own, *toolkit_requirements(config_settings)]


def get_requires_for_build_sdist(config_settings: Settings | None = None) -> list[str]:
    own = mesonpy.get_requires_for_build_sdist(config_settings)
    return [*own, *toolkit_requirements(config_settings)]


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    settings = with_toolkit(config_settings)
    return str(mesonpy.build_wheel(wheel_directory, settings, metadata_directory))


def build_sdist(sdist_directory: str, config_settings: Settings | None = None) -> str:
    return str(mesonpy.build_sdist(sdist_directory, with_toolkit(config_settings)))
