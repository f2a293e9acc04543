"""The example server, in its small shape."""

import pytest

from benchmarks.cycles import run_cycle, warm_up
from benchmarks.dump_restore import digests
from benchmarks.processes import Server, example

from .cycles import CYCLES

pytestmark = pytest.mark.gpu


@pytest.mark.criu
def test_logits_survive_suspends_and_a_dump(gpusnap, start_pair):
    ours, plain = start_pair(Server, example("serve.py", "--shape=small"))
    warm_up(ours, plain)
    interrupted = 0
    for number in range(CYCLES):
        cycle = run_cycle(number, gpusnap, ours, plain)
        assert cycle["identical"], f"cycle {number}: {cycle}"
        interrupted += cycle["in_flight"]
    assert interrupted > 0

    gpusnap.dump(ours)
    with gpusnap.restored("latest"):
        assert digests(ours, 0) == digests(plain, 0)
