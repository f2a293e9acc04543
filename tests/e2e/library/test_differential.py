"""Seeded runs of driver calls get the same statuses and answers with the library as without."""

import pytest


@pytest.mark.parametrize(
    "seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.driver_agnostic) for seed in range(3, 7))]
)
@pytest.mark.sweep
def test_no_call_tells_the_library_from_the_driver(rig, seed):
    program = rig.start("differential", seed)
    program.ask("step")
    for engine in "replay", "memory", "driver":
        rig.suspend(program, "--engine", engine)
        rig.resume(program)
        program.ask("step")
    statuses = {value for _, reply in program.transcript for value in reply.values()}
    assert {0, 1} <= statuses, "some calls must succeed, and some be refused"
    rig.assert_like_plain(program)
