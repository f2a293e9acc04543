"""Fixtures that run a program twice at once, with the library and without."""

import shutil

import pytest
from e2e import tree

from benchmarks.gpusnap import Gpusnap


@pytest.fixture
def gpusnap(tmp_path):
    store = tmp_path / "store"
    yield Gpusnap(tree.BUILD, store)
    shutil.rmtree(store, ignore_errors=True)


@pytest.fixture
def start_pair(gpusnap, tmp_path):
    """Starts (ours, plain). Their stderr is printed at the end, and so shown with a failure."""
    programs = []

    def start(kind, what):
        for name, environment in ("ours", gpusnap.environment()), ("plain", {}):
            log = tmp_path / f"{name}.log"
            programs.append(kind(what, log, {**environment, "OMP_NUM_THREADS": "1"}))
        return programs

    yield start
    for program in programs:
        print(program.describe())
        program.close()
