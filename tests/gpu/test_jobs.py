"""Jobs of several processes, from the corpus, through what its own test does not do."""

import pytest
from e2e import tree

from benchmarks.corpus.catalogue import PROGRAMS

pytestmark = pytest.mark.gpu


def start(rig, name, **options):
    entry = PROGRAMS[name]
    variables = entry.environment(rig.folder / "caches")
    # The shell keeps the standard output that the program moves aside, so that a copy has it.
    shell = ["sh", "-c", '"$@"; exit', "sh"]
    return rig.spawn(*entry.command(tree.BUILD), through=shell, **variables, **options)


def digest(program):
    program.send(3)
    line = program.read_line()
    assert line, program.errors.so_far()
    return line


@pytest.mark.criu
@pytest.mark.parametrize("name", ["nccl", "shared_tensors", "dataloader"])
def test_a_copy_of_a_job_goes_on_with_no_new_handshake(rig, name):
    ours, plain = start(rig, name), start(rig, name, preload=())
    assert digest(ours) == digest(plain)
    rig.dump(ours)
    copy = rig.copy_of(ours)
    assert digest(copy) == digest(plain)
    rig.suspend(copy)
    rig.resume(copy)
    assert digest(copy) == digest(plain)


def test_one_rank_stands_for_its_job_and_the_next_collective_wakes_it(rig):
    ours, plain = start(rig, "nccl"), start(rig, "nccl", preload=())
    assert digest(ours) == digest(plain)
    ours.send("pids")
    rank, other = ours.read_line().split()
    assert len(rig.json("snapshot", rank)["processes"]) == 2
    rig.json("suspend", rank, "--wake-on-use")
    assert rig.json("status", other)["state"] == "suspended"
    assert digest(ours) == digest(plain)
