"""Stock libraries give the same bits through suspends and resumes as they do undisturbed."""

import random
import sys
import time
from pathlib import Path

import pytest

from benchmarks.processes import START_TIMEOUT_S, Program

from .cycles import CYCLES

pytestmark = pytest.mark.gpu

LIBRARIES = ["cublas", "cudnn", "cufft", "cusolver", "triton", "autograd", "cupy"]


@pytest.mark.parametrize("library", LIBRARIES)
def test_results_survive_suspends(library, gpusnap, start_pair):
    source = Path(__file__).parent / "programs" / f"with_{library}.py"
    ours, plain = start_pair(Program, [sys.executable, source])
    ours.send("2")
    plain.send("2")
    answers = [ours.receive(START_TIMEOUT_S)]
    assert answers[0] == plain.receive(START_TIMEOUT_S), "they differ before any suspend"

    delays = random.Random(library)
    for cycle in range(CYCLES):
        mid_step = cycle % 2 == 1
        print(f"cycle {cycle}, {'mid-step' if mid_step else 'between steps'}")
        if mid_step:
            ours.send("run")
            assert ours.receive() == "running"
            time.sleep(delays.uniform(0, 0.02))
        gpusnap.suspend(ours.pid)
        gpusnap.resume(ours.pid)
        ours.send("stop" if mid_step else "3")
        answers.append(ours.receive())

        rounds = answers[-1].split()[0]
        plain.send(rounds)
        assert answers[-1] == plain.receive(), f"they differ after cycle {cycle}"

    assert len(set(answers)) == CYCLES + 1
