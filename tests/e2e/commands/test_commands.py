"""What snapctl prints, and how it ends."""

import json
import os
import pty
import re
import signal
import subprocess

import pytest

from e2e.holding import start_holder, value
from e2e.program import PATIENCE_S, Lines, wait_until
from e2e.rig import DONE, MISSING, RETRY, USAGE
from e2e.tree import CHUNK, MIB, PROGRAMS, SHIM, SNAPCTL

COMMANDS = [
    "run",
    "ps",
    "status",
    "snapshot",
    "suspend",
    "resume",
    "restore",
    "list",
    "show",
    "log",
    "diff",
    "cat",
    "verify",
    "doctor",
    "get-criu",
    "dump",
    "serve",
    "metrics",
    "push",
    "pull",
    "du",
    "forget",
    "prune",
]
SNAPSHOT_FIELDS = {"id", "kind", "device_bytes", "changed_bytes", "stored_bytes"}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(rig, command):
    assert re.search(rf"^\s+{command}\b", rig.text("--help"), re.MULTILINE)
    examples = rig.text(command, "--help").partition("Example")[2]
    assert f"snapctl {command}" in examples


@pytest.mark.parametrize(
    ("words", "culprit"),
    [
        ("frobnicate", "frobnicate"),
        ("list --frobnicate", "--frobnicate"),
        ("list extra", "extra"),
        ("suspend", "PID"),
        ("suspend twelve", "twelve"),
        ("diff latest", "ID"),
        ("run --signal loud true", "loud"),
    ],
)
def test_wrong_usage_is_named(rig, words, culprit):
    assert culprit in rig.error(USAGE, *words.split())


def test_an_empty_store_lists_nothing_and_is_not_created(rig):
    assert rig.json("list") == []
    for words in [
        "show latest",
        "log abc",
        "cat tag 0x1000",
        "diff a b",
        "verify abc",
        "restore latest -- true",
    ]:
        rig.error(MISSING, *words.split())
    assert not rig.store.exists()


def test_a_named_store_must_exist_to_be_read(rig):
    for words in ["list", "du", "verify", "metrics", "show latest", "prune --dry-run"]:
        assert "no store at" in rig.error(MISSING, *words.split(), "--store=typo")
    assert rig.text("run", "--store=typo", "--restore=warm", "echo", "cold") == "cold\n"
    assert not (rig.folder / "typo").exists()


def test_a_tag_is_the_same_however_it_is_spaced_or_composed(rig):
    composed, decomposed = "caf\u00e9 1", "cafe\u0301 1"
    program = rig.start("buffers", GPUSNAP_TAG=f"{decomposed}\r\n")
    saved = [rig.snapshot(program, *words) for words in [[f"--tag=\u00a0{decomposed} "], []]]
    assert [snapshot["tag"] for snapshot in saved] == [composed] * 2
    for name in composed, decomposed, f" {decomposed}\t":
        assert rig.json("show", name)["id"] == saved[1]["id"]
    assert rig.json("diff", " latest", decomposed)["changed_bytes"] == 0
    assert rig.json("forget", decomposed)["forgotten"] == [saved[1]["id"]]


@pytest.mark.parametrize("blank", ["", " \u3000"])
def test_an_empty_tag_is_an_error(rig, blank):
    program = rig.start("buffers", GPUSNAP_TAG=blank)
    program.await_message("GPUSNAP_TAG: the tag is empty")
    for words in [
        ["snapshot", program.pid, "--tag", blank],
        ["run", "--tag", blank, "true"],
        ["run", "--restore", blank, "true"],
        ["show", blank],
    ]:
        assert "is empty" in rig.error(USAGE, *words)
    assert rig.listed() == []

    holder = start_holder(rig, "start()", "snapshot = ctypes.CDLL(None).gpusnap_snapshot")
    assert value(holder, f"snapshot({blank.encode()}, None), snapshot(None, None)") == [USAGE, DONE]


def test_status_of_a_program_that_has_yet_to_start_cuda_says_to_try_again(rig):
    holder = start_holder(rig, "pass")
    assert "no GPU state yet" in rig.error(RETRY, "status", holder.pid)
    value(holder, "start()")
    assert rig.state(holder) == "running"


def test_a_process_without_gpu_state_is_missing_and_left_alone(rig):
    program = rig.start_plain("lookups")
    for command in ["status", "snapshot", "suspend", "resume"]:
        assert str(program.pid) in rig.error(MISSING, command, program.pid)
    program.finish()
    complaint = json.loads(rig.error(MISSING, "status", program.pid, "--json"))
    assert str(program.pid) in complaint["error"]


@pytest.mark.driver_agnostic
def test_operations_report_their_sizes_and_times(rig):
    program = rig.start("buffers")
    snapshot, suspend, resume = rig.snapshot(program), rig.suspend(program), rig.resume(program)
    assert SNAPSHOT_FIELDS | {"stall_s"} <= snapshot.keys()
    assert SNAPSHOT_FIELDS | {"engine"} <= suspend.keys()
    assert 0 < snapshot["stall_s"] <= snapshot["total_s"]
    for result in [snapshot, suspend, resume]:
        assert 0 < max(result["phases"].values()) <= result["total_s"]
    assert re.search(r"\d MiB", rig.text("snapshot", program.pid))


@pytest.mark.driver_agnostic
def test_bad_option_values_change_nothing(rig):
    program = rig.start("buffers")
    assert "soon" in rig.error(USAGE, "suspend", program.pid, "--timeout", "soon")
    assert "latest" in rig.error(USAGE, "snapshot", program.pid, "--tag", "latest")
    assert "steam" in rig.error(USAGE, "suspend", program.pid, "--engine", "steam")
    assert rig.listed() == []
    rig.assert_unharmed(program)


def test_status_and_ps_follow_the_process(rig):
    program = rig.start("buffers")
    for operation, state in [("resume", "running"), ("suspend", "suspended")]:
        rig.json(operation, program.pid)
        status = rig.json("status", program.pid)
        assert (status["pid"], status["state"], status["engine"]) == (program.pid, state, "replay")
        assert not status["reasons"]
        assert status["device_bytes"] > 6 * MIB
        assert status in rig.json("ps")
        assert re.search(rf"^\s*{program.pid}\s+{state}\b", rig.text("ps"), re.MULTILINE)
        assert state in rig.text("status", program.pid)


def test_run_becomes_the_command_with_its_settings(rig):
    flags = ["--store", "own", "--tag", "it's $mine", "--signal", "usr1"]
    program = rig.start_plain("buffers", through=[SNAPCTL, "run", *flags])
    program.signal(signal.SIGUSR1)
    snapshot = program.await_message(r"gpusnap: snapshot (\w+):")[1]
    assert rig.json("show", "it's $mine", "--store", "own")["id"] == snapshot
    rig.assert_replays(program)


@pytest.mark.driver_agnostic
def test_run_keeps_other_preloads(rig):
    wrapper = PROGRAMS / "libnext_wrapper.so"
    program = rig.start("lookups", preload=[wrapper], through=[SNAPCTL, "run"])
    assert program.ask("call_wrapped 5") == {"value": 1007}
    with open(f"/proc/{program.pid}/maps") as maps:
        assert SHIM.name in maps.read()


def test_doctor_describes_the_gpu_and_the_store(rig):
    report = rig.text("doctor")
    assert "driver" in report.lower()
    assert str(rig.store) in report
    routes = [check for check in rig.json("doctor")["checks"] if check["check"] == "route"]
    assert routes[0]["detail"].startswith("0: ")
    assert "from RAM" in rig.text("doctor", "--store", "/dev/shm/no such store")


class History:
    """Two snapshots of a program that has ended, one word apart."""

    def __init__(self, rig):
        program = rig.start("buffers")
        self.places = program.ask("where")
        self.content = rig.saved_buffer(program)
        self.first = rig.snapshot(program, "--tag", "warm")
        program.ask("poke", 3 * CHUNK)
        self.second = rig.snapshot(program)
        program.finish()
        # Inspection needs no driver.
        rig.environment["LD_LIBRARY_PATH"] = ""


@pytest.fixture
def history(rig):
    return History(rig)


@pytest.mark.driver_agnostic
def test_list_and_show_agree_with_what_was_saved(rig, history):
    def fields(snapshot):
        return {name: snapshot[name] for name in SNAPSHOT_FIELDS}

    first, second = fields(history.first), fields(history.second)
    assert [fields(snapshot) for snapshot in rig.json("list")] == [first, second]
    for name in [first["id"], first["id"][:10], "warm"]:
        assert fields(rig.json("show", name)) == first
    assert fields(rig.json("show", "latest")) == second
    header, *rows = rig.text("list").splitlines()
    assert len(rows) == 2
    assert rows[0].index("warm") == header.index("TAG")
    assert "MiB" in rows[0]
    assert "buffers" in rig.text("show", "warm")


def test_log_reads_like_the_calls_that_rebuild_the_context(rig, history):
    trace = rig.text("log", "warm")
    order = [
        trace.index(call)
        for call in ["cuDevicePrimaryCtxRetain", "cuModuleLoad", "cuModuleGetFunction"]
    ]
    assert order == sorted(order)
    assert "cuStreamCreate" in trace
    assert "count_up" in trace
    assert trace.count("cuMemAlloc(") == 3
    assert hex(history.places["odd"]) in trace
    assert "hidden_counter" in json.dumps(rig.json("log", "warm"))


@pytest.mark.driver_agnostic
def test_diff_finds_the_one_changed_chunk(rig, history):
    assert rig.json("diff", "warm", "latest")["changed_bytes"] == CHUNK
    assert rig.json("diff", "warm", "warm")["changed_bytes"] == 0
    changes = rig.text("diff", "warm", "latest")
    assert hex(history.places["large"]) in changes
    assert hex(history.places["odd"]) not in changes


@pytest.mark.driver_agnostic
def test_show_and_diff_draw_the_one_changed_chunk(rig, history):
    first = rig.json("show", "warm")["map"]
    assert (first["against"], first["unchanged_bytes"]) == (None, 0)
    assert first["zero_bytes"] + first["changed_bytes"] == history.first["device_bytes"]

    second = rig.json("show", "latest")["map"]
    assert second == rig.json("diff", "warm", "latest")["map"]
    assert (second["against"], second["changed_bytes"]) == (history.first["id"], CHUNK)
    assert re.fullmatch(r"[.=]*##?[.=]*", second["cells"])
    for text in [rig.text("show", "latest"), rig.text("diff", "warm", "latest")]:
        assert "".join(re.findall(r"(?m)^ +0x\w+  ([.=#]+)$", text)) == second["cells"]


@pytest.mark.driver_agnostic
def test_show_compares_with_no_other_process_and_no_damaged_snapshot(rig):
    program, other = rig.start("buffers"), rig.start("buffers")
    rig.snapshot(other)
    assert rig.json("show", rig.snapshot(program)["id"])["map"]["against"] is None

    program.ask("poke", 0)
    shared_packs = set(rig.store.glob("packs/*"))
    rig.snapshot(program)
    its_own_packs = set(rig.store.glob("packs/*")) - shared_packs
    program.ask("step")
    rig.snapshot(program)
    for pack in its_own_packs:
        pack.unlink()
    shown = rig.run_snapctl("show", "latest", "--json")
    assert shown.returncode == DONE
    assert b"earlier snapshot" in shown.stderr
    assert json.loads(shown.stdout)["map"]["against"] is None

    *_, previous, last = rig.listed()
    (rig.store / f"snapshots/{previous}.snapshot").write_bytes(b"")
    assert previous.encode() in rig.run_snapctl("show", last).stderr


def test_cat_writes_the_programs_bytes(rig, history):
    address, content = history.places["odd"], history.content
    assert rig.output("cat", "warm", hex(address)) == content
    assert rig.output("cat", "warm", address + CHUNK - 3, 7) == content[CHUNK - 3 :][:7]
    assert rig.output("cat", "warm", hex(address + 1), "1M") == content[1:][:MIB]
    for words in [("0x1000",), (address, len(content) + 1)]:
        result = rig.run_snapctl("cat", "warm", *words)
        assert result.returncode == USAGE
        assert result.stdout == b""


def test_verify_can_rebuild_the_snapshot(rig):
    program = rig.start("buffers")
    snapshot = rig.snapshot(program)["id"]
    assert snapshot in json.dumps(rig.json("verify"))
    rig.output("verify", snapshot, "--replay")


def on_terminal(rig, status, *words, last=None):
    """A copy keeps the terminal open, so a restore is read only up to the text `last`."""
    ours, theirs = pty.openpty()
    environment = rig.environment_with((), TERM="xterm")
    with subprocess.Popen(
        [SNAPCTL, *map(str, words)], env=environment, stdout=theirs, stderr=theirs
    ) as client:
        os.close(theirs)
        lines = Lines(os.fdopen(ours, newline=""))
        if last:
            wait_until(lambda: last in lines.so_far(), f"it prints {last}")
        screen = lines.so_far() if last else lines.whole()
        assert client.wait(PATIENCE_S) == status, screen
    return screen


@pytest.mark.driver_agnostic
def test_a_wait_is_shown_on_a_terminal_only_and_wiped(rig):
    program = rig.start("spinner")
    program.ask("spin")
    words = ["suspend", program.pid, "--timeout", "0.5"]
    assert re.search(r"\r\w[^\r\n]*\r\033\[Ksnapctl: ", on_terminal(rig, RETRY, *words))
    assert "\r" not in rig.error(RETRY, *words)


def test_a_transfer_draws_a_bar(rig):
    program = rig.start("buffers")
    rig.suspend(program)
    assert re.search(r"\[#* *\] +\d+%", on_terminal(rig, DONE, "resume", program.pid))


@pytest.mark.criu
def test_a_dump_and_a_restore_are_shown_until_their_results(rig):
    program = start_holder(rig, "start()", "import threading", "threading.Timer(999, int).start()")
    dumping = on_terminal(rig, DONE, "dump", program.pid)
    assert re.match(r"\rDumping\.\.\.[^\n]*\r\033\[KDumped ", dumping)
    restoring = on_terminal(rig, DONE, "restore", "latest", last="To suspend")
    rig.adopt(int(re.search(r"as process (\d+)", restoring)[1]))
    assert re.match(r"\rRestoring\.\.\.[^\n]*\r\033\[KRestored ", restoring)
