"""Runs the commands in the guide's `console` blocks, and compares the output with what they show.

A prompt such as `other$` is a shell on another host. Blocks of any other kind are not run.
With GPUSNAP_TEST_UPDATE=1, the real output is written into the pages.
"""

import contextlib
import os
import re
import tempfile
import time
from pathlib import Path

import pytest

from e2e import tree
from e2e.agent.host import SYSTEM_PYTHON
from e2e.docs.terminal import Terminal
from e2e.program import PATIENCE_S

pytestmark = [pytest.mark.criu, pytest.mark.simulated, pytest.mark.unsanitized]

GUIDE = tree.SOURCE / "docs/guide"
UPDATE = os.environ.get("GPUSNAP_TEST_UPDATE") == "1"
WAIT_S = 8 if UPDATE else PATIENCE_S

BLOCK = re.compile(r"(?<=```console\n).*?(?=```)", re.DOTALL)
STEP = re.compile(r"^(\w*)\$ (.*)\n((?:(?!\w*\$ ).*\n)*)", re.MULTILINE)
# A reader repeats these until the program has come that far.
LOOKS = "curl ", "head ", "snapctl ps"
FREE_TO_DIFFER = re.compile(
    r"\b[0-9a-f]{16}\b|\b\d{5}\b|\b[\d.]+ ([KMGT]iB|B|[mµu]?s)\b|\d{4}-\d\d-\d\d [\d:]+|step \d+"
)
# The shell's news of its jobs, and a warning about the file system that the test happens to be on.
NOISE = re.compile(r"^(bash: line \d+: +\d+ (Killed|Terminated)|.* will not outlast ).*\n", re.M)


def shape(output):
    return [line.split() for line in FREE_TO_DIFFER.sub("_", output).splitlines()]


def run_step(terminal, command, shown):
    """Gives the command's output once it is like what is shown, or when the wait is over."""
    may_go_on = command.endswith("&") or command.startswith(("kill ", *LOOKS))
    deadline = time.monotonic() + WAIT_S * may_go_on
    status = terminal.type(command)
    if UPDATE and may_go_on:
        time.sleep(2)  # it may have more to say than is shown
    while shape(NOISE.sub("", terminal.output())) != shape(shown) and time.monotonic() < deadline:
        time.sleep(0.05)
        if command.startswith(LOOKS):
            status = terminal.type(command)
    output = NOISE.sub("", terminal.output())
    assert status == 0, f"`{command}` exits {status}:\n{output}"
    assert UPDATE or shape(output) == shape(shown), f"`{command}` prints:\n{output}"
    return output


@pytest.fixture
def follow():
    """Follows a page, and gives the home folder on its first host."""
    if not Path(SYSTEM_PYTHON).exists():
        pytest.skip(f"other users need {SYSTEM_PYTHON}")
    with tempfile.TemporaryDirectory(dir="/opt") as name, contextlib.ExitStack() as stack:
        folder, terminals = Path(name), {}
        stack.callback(os.umask, os.umask(0o022))  # the user has to read what root sets up
        folder.chmod(0o755)
        (folder / "shared").mkdir()

        def follow(page, agents=(), **variables):
            def run(step):
                host, command, shown = step.groups()
                if host not in terminals:
                    places = folder / f"host-{host}", folder / "shared"
                    terminals[host] = Terminal(*places, host in agents, **variables)
                    stack.callback(terminals[host].close)
                if command.startswith("cat "):  # a file that the reader is to write
                    (terminals[host].home / command.removeprefix("cat ")).write_text(shown)
                return f"{host}$ {command}\n{run_step(terminals[host], command, shown)}"

            text = BLOCK.sub(lambda block: STEP.sub(run, block[0]), (GUIDE / page).read_text())
            if UPDATE:
                (GUIDE / page).write_text(text)
            return terminals[""].home

        yield follow


def test_a_first_snapshot(follow):
    follow("first-snapshot.md")


@pytest.mark.rclone
def test_vllm_without_cold_starts(follow):
    follow("vllm.md", agents=["server"])


def test_many_models_on_one_gpu(follow):
    """The 32B model fits only alone."""
    follow("many-models.md", agents=[""], SIMCUDA_MEMORY=200 * tree.MIB)


def test_preemptible_training(follow):
    home = follow("training.md", agents=[""])
    steps = ((home / "first.log").read_text() + (home / "second.log").read_text()).splitlines()
    assert steps == [f"step {number}" for number in range(1, len(steps) + 1)]
