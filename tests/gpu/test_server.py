"""The example server, in its small shape."""

import pytest

from benchmarks.cycles import CYCLES, run_cycle, warm_up
from benchmarks.processes import Server

pytestmark = pytest.mark.gpu


def test_logits_survive_suspends(gpusnap, start_pair):
    ours, plain = start_pair(Server, "small")
    warm_up(ours, plain)
    interrupted = 0
    for number in range(CYCLES):
        cycle = run_cycle(number, gpusnap, ours, plain)
        assert cycle["identical"], f"cycle {number}: {cycle}"
        interrupted += cycle["in_flight"]
    assert interrupted > 0
