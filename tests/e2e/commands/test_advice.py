"""The next command that a result suggests, and the remedy that an error gives."""

import re
import shlex
import subprocess

import pytest

from e2e import sharing
from e2e.holding import start_holder
from e2e.program import PATIENCE_S
from e2e.rig import MISSING, RETRY, USAGE
from e2e.tree import SNAPCTL


def suggestion(text):
    return re.fullmatch(r"To [^:]+: (.*)", text.splitlines()[-1])[1]


def paste(rig, text, more=""):
    """Runs the suggestion in a shell, and gives what that prints."""
    return subprocess.run(
        ["bash", "-c", f"{suggestion(text)} {more}"],
        env=rig.environment_with(()),
        stdout=subprocess.PIPE,
        text=True,
        timeout=PATIENCE_S,
        check=True,
    ).stdout


def test_a_result_is_brief_and_its_phases_need_verbose(rig):
    program = rig.start("buffers")
    suspended = rig.text("suspend", program.pid)
    resumed = paste(rig, suspended, "--verbose")
    assert rig.state(program) == "running"
    assert len(suspended.splitlines()) == 2
    assert "transfer" in resumed
    assert "transfer" not in suspended + rig.text("snapshot", program.pid)


def test_a_jobs_result_takes_one_line(rig):
    master, _ = rig.start_job("buffers", "buffers")
    result, _ = rig.text("suspend", master.pid).splitlines()
    assert re.match(r"Suspended a job of \d processes", result)


@pytest.mark.parametrize("store", ["it's $HOME *", "tab\t\\ 'and' \x1b[2J"])
def test_a_suggestion_leads_to_the_store_that_the_process_chose(rig, store):
    program = rig.start("buffers", GPUSNAP_STORE=rig.folder / store)
    saved = rig.text("snapshot", program.pid)
    assert "\x1b" not in saved
    (snapshot,) = rig.listed("--store", store)
    assert snapshot in paste(rig, saved)
    assert "Freed" in paste(rig, rig.text("forget", snapshot, "--store", store))


@pytest.mark.criu
@pytest.mark.parametrize("tag", ["warm; up", "--help"])
def test_a_dump_suggests_its_restore(rig, tag):
    program = start_holder(rig, "start()", "import threading", "threading.Timer(999, int).start()")
    restored = paste(rig, rig.text("dump", program.pid, f"--tag={tag}", "--store=a b"))
    pid = rig.adopt(int(re.search(r"as process (\d+)", restored)[1]))
    assert suggestion(restored).endswith(f"snapctl suspend {pid}")


@pytest.mark.criu
def test_under_sudo_a_suggestion_has_what_the_variables_gave(rig):
    dumped = rig.text("dump", rig.start("buffers").pid, "--tag=warm", SUDO_USER="nobody")
    words = shlex.split(suggestion(dumped))
    assert words[:4] == ["sudo", str(SNAPCTL), "restore", "warm"]
    options = dict(zip(words[4::2], words[5::2], strict=True))
    assert options["--store"] == str(rig.store)
    assert options.get("--criu") == rig.environment.get("GPUSNAP_CRIU")


@pytest.mark.rclone
def test_a_push_suggests_the_pull(rig):
    sharing.isolate(rig)
    snapshot = rig.snapshot(rig.start("buffers"))["id"]
    pulled = paste(rig, rig.text("push", snapshot, "a remote"), f"--store={rig.folder}/other")
    assert snapshot in paste(rig, pulled)
    assert rig.listed("--store=other") == [snapshot]
    assert "list --remote" in rig.error(MISSING, "pull", "a remote", "unknown")


def test_an_unknown_name_gets_the_nearest_tag_or_the_way_to_list(rig):
    assert "no snapshots" in rig.text("list")
    assert "it is empty" in rig.error(MISSING, "show", "warm")
    rig.snapshot(rig.start("buffers"), "--tag=warm", "--store=own")
    assert "did you mean 'warm'" in rig.error(MISSING, "show", "wram", "--store=own")
    assert f"list --store {rig.folder}/own`" in rig.error(MISSING, "show", "other", "--store=own")
    assert "did you mean 'dump'" in rig.error(USAGE, "checkpoint")


def test_a_program_without_gpu_state_is_told_from_one_without_gpusnap(rig):
    early, plain = start_holder(rig, "pass"), rig.start_plain("lookups")
    assert "has not used the GPU yet" in rig.error(MISSING, "snapshot", early.pid)
    assert "has not used" not in (error := rig.error(MISSING, "snapshot", plain.pid))
    assert "`snapctl run" in error


def test_a_timeout_in_the_library_names_the_option(rig):
    program = rig.start("spinner")
    program.ask("spin")
    assert rig.error(RETRY, "suspend", program.pid, "--timeout=50ms").count("--timeout") == 1
