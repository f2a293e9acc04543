"""Seeded runs of calls on graphs and pools get the same answers with the library as without."""

import pytest


@pytest.mark.parametrize("family", ["graphs", "pools"])
@pytest.mark.parametrize(
    "seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.driver_agnostic) for seed in range(3, 7))]
)
@pytest.mark.sweep
def test_no_call_tells_a_replayed_object_from_the_original(rig, family, seed):
    program = rig.start("differential", seed, family)
    rig.step_through_replays(program)
    rig.assert_unharmed(program)
