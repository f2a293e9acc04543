"""Calls from after CUDA 13.0, which the tested GPUs' driver lacks."""

import pytest

from e2e.program import wait_until
from e2e.rig import REFUSED, RETRY

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize("command", ["step", "read_nodes", "recapture"])
def test_they_work_through_replays(rig, command):
    rig.assert_replays(rig.start("newest_calls"), command)


def test_a_suspend_waits_for_a_recapture(rig):
    program = rig.start("newest_calls")
    program.ask("begin_recapture")
    assert "capture" in rig.error(RETRY, "suspend", program.pid, "--timeout", "0.3")
    program.ask("end_recapture")
    rig.assert_replays(program, "recapture")


def test_a_recapture_ends_the_graphs_user_objects(rig):
    program = rig.start("newest_calls")
    program.ask("give_user_object")
    rig.cycle(program)
    assert program.ask_aside("count_destroyed") == {"destroyed": 0}
    program.ask("recapture")
    wait_until(lambda: program.ask_aside("count_destroyed")["destroyed"], "it is destroyed")


@pytest.mark.parametrize(
    ("command", "cause"), [("allocation_node", "a graph allocates"), ("rdma_pool", "a pool")]
)
def test_what_the_log_lacks_is_refused(rig, command, cause):
    program = rig.start("newest_calls")
    program.ask(command)
    assert cause in rig.error(REFUSED, "suspend", program.pid, "--engine=replay")
    rig.assert_unharmed(program)


@pytest.mark.parametrize("call", ["BindMem", "BindMem_v2", "BindAddr", "BindAddr_v2"])
def test_any_rank_of_a_multicast_team_keeps_its_memory(rig, call):
    program = rig.start("multicast")
    assert "memory" in rig.json("status", program.pid)["possible"]
    program.ask("join", f"cuMulticast{call}")
    assert f"from cuMulticast{call})" in rig.error(REFUSED, "suspend", program.pid)
    rig.assert_unharmed(program)
