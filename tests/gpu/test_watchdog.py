import sys
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.processes import START_TIMEOUT_S, Program, wait_for

pytestmark = pytest.mark.gpu


def test_pytorchs_polls_neither_keep_it_awake_nor_wake_it(gpusnap, tmp_path):
    command = [sys.executable, Path(__file__).parent / "programs/watched.py"]
    environment = gpusnap.environment() | {"GPUSNAP_IDLE": "1", "GPUSNAP_LOG": "info"}
    with closing(Program(command, tmp_path / "watched.log", environment)) as program:

        def is_asleep():
            return gpusnap.snapctl("status", program.pid)["state"] == "suspended"

        for expected in 2, 5, 26:
            program.send("step")
            assert float(program.receive(START_TIMEOUT_S)) == expected, program.describe()
            wait_for(is_asleep, "it to sleep")
            wakes = program.output().count("woken")
            program.send("poll")
            assert program.receive() == "polled"
            assert is_asleep() and program.output().count("woken") == wakes, program.describe()
