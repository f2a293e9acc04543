"""A pool on a card that has room for two of its members."""

import random

import pytest

GIB = 1 << 30


@pytest.mark.gpu
@pytest.mark.exclusive
def test_members_take_turns_and_outlive_one_that_is_killed(rig, pool):
    filler = rig.start_plain("filler")
    filler.ask("leave_only", 6 * GIB)
    members = []
    for _ in range(4):
        members.append(rig.start("buffers", GPUSNAP_POOL=pool, GPUSNAP_LOG="info"))
        members[-1].ask("add_zeros", 2 * GIB)
    source = random.Random(1)
    for burst in range(3):
        source.shuffle(members)
        for member in members:
            member.send("step")
        if burst == 1:
            members.pop().kill()
        for member in members:
            member.receive()
    assert sum(each.errors.so_far().count("woken") for each in members) >= 3
    filler.finish()
    for member in members:
        rig.assert_like_plain(member)
