"""These tests change the machine that they run on, so they exist only under `contain`."""

import os
import sys
from pathlib import Path

import pytest
from e2e import tree

from .daemons import run

if "GPUSNAP_TEST_CONTAINED" not in os.environ:
    collect_ignore_glob = ["*"]


@pytest.fixture(scope="session")
def installed() -> Path:
    """A prefix that has what deploy/container/Containerfile's has."""
    meson = Path(sys.executable).with_name("meson")
    run(meson, "install", "-C", tree.BUILD, "--no-rebuild", "--destdir", "/run/installed")
    prefix = next(Path("/run/installed").rglob("bin/snapctl")).parents[1]
    run("cp", "-r", tree.SOURCE / ".tools/criu", prefix)
    return prefix
