"""Nothing grows over many suspends and resumes."""

import os
from pathlib import Path
from statistics import median

import pytest

from e2e.program import wait_until
from e2e.tree import MIB

CYCLES = int(os.environ.get("GPUSNAP_TEST_ENDURANCE") or 40)
SAMPLES = 9


def usage(rig, program):
    status = Path(f"/proc/{program.pid}/status").read_text()
    return {
        "memory": int(status.split("RssAnon:")[1].split()[0]) << 10,
        "threads": int(status.split("Threads:")[1].split()[0]),
        "descriptors": len(os.listdir(f"/proc/{program.pid}/fd")),
        "mappings": Path(f"/proc/{program.pid}/maps").read_text().count(" rw"),  # not fences
        "store": rig.store_size(),
    }


@pytest.mark.sweep
@pytest.mark.timeout(0)
@pytest.mark.unsanitized  # which keeps what is freed
def test_cycles_change_no_byte_and_leave_nothing_behind(rig):
    """Each sample may catch the tidying of the last cycle, so several are taken at each end."""
    program, usages = rig.start("buffers"), []
    for _ in range(CYCLES):
        program.ask("step")
        rig.cycle(program)
        usages.append(usage(rig, program))
    early, late = usages[SAMPLES : 2 * SAMPLES], usages[-SAMPLES:]
    print(early[-1], late[-1])
    for name, slack in {"memory": MIB, "threads": 0, "descriptors": 0, "mappings": 8}.items():
        assert min(each[name] for each in late) <= max(each[name] for each in early) + slack, name
    assert median(each["store"] for each in late) <= 2 * max(each["store"] for each in early)
    wait_until(lambda: len(rig.listed()) == 1, "one snapshot is left")
    rig.assert_unharmed(program)
