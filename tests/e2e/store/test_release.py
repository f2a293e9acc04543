"""What the released commit stored must open and restore. Its dumps hold its library."""

import fcntl
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from e2e import sharing, tree
from e2e.holding import start_holder, value
from e2e.objects.test_ranks import assert_independent_busy_processes_stop
from e2e.program import PATIENCE_S
from e2e.suspend.test_restore_gpu_state import inherited_digests
from e2e.weights import start_with

pytestmark = [pytest.mark.release, pytest.mark.simulated, pytest.mark.timeout(600)]

COMMIT = "97385a3"
RELEASE = (tree.SOURCE / ".tools" / f"release-{COMMIT}").resolve()
SHIM, SNAPCTL = "shim/libgpusnap.so", "tools/snapctl/snapctl"
OLD_LIBRARY = {"preload": [RELEASE / SHIM]}


def build_release(folder):
    """Builds without optimisation, with the toolkit of the tree under test."""
    if not shutil.which("git"):
        pytest.skip("needs git, to build the released commit")
    archive = subprocess.run(["git", "archive", COMMIT], cwd=tree.SOURCE, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the released commit, {COMMIT}: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)

    options = json.loads((tree.BUILD / "meson-info/intro-buildoptions.json").read_text())
    toolkit = next(option["value"] for option in options if option["name"] == "toolkit")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "CCACHE_DISABLE": "1"}
    for command in (
        ["meson", "setup", "build", "--buildtype=plain", "-Dtests=false", f"-Dtoolkit={toolkit}"],
        ["ninja", "-C", "build", SHIM, SNAPCTL],
    ):
        subprocess.run(command, cwd=folder, env=environment, check=True)
    for product in SHIM, SNAPCTL:
        os.renames(folder / "build" / product, folder / "products" / product)
    (folder / "products").rename(RELEASE)


@pytest.fixture(scope="module", autouse=True)
def release():
    """One build serves all workers, runs and build trees."""
    RELEASE.parent.mkdir(exist_ok=True)
    with open(f"{RELEASE}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not RELEASE.exists():
            with tempfile.TemporaryDirectory(dir=RELEASE.parent) as folder:
                build_release(Path(folder))


def old_snapctl(rig, *words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tree, "SNAPCTL", RELEASE / SNAPCTL)
        return rig.json(*words)


def save_buffers(rig):
    """A snapshot whose process has ended; where its things were; and their digests."""
    program = rig.start("buffers", **OLD_LIBRARY)
    program.ask("step")
    places, digests = program.ask("where"), program.ask("digest")
    snapshot = old_snapctl(rig, "snapshot", program.pid, "--tag=warm")["id"]
    program.finish()
    return snapshot, places, digests


def assert_restores(rig, places, digests):
    rig.output("verify")
    heir = rig.start_heir("warm")
    assert heir.ask("init") == {"status": 0}
    assert heir.ask("run", places["count_up"], places["stream"]) == {"result": 2}
    assert inherited_digests(heir, places) == digests
    heir.finish()


def test_a_snapshot_is_listed_verified_and_restored(rig):
    snapshot, places, digests = save_buffers(rig)
    (listed,) = rig.json("list")
    assert (listed["id"], listed["kind"], listed["tag"]) == (snapshot, "gpu", "warm")
    assert_restores(rig, places, digests)


def test_a_job_of_busy_processes_is_stopped(rig):
    assert_independent_busy_processes_stop(rig, **OLD_LIBRARY)


def copies_of(rig, program, engine):
    """Gives a copy from the release's dump, that copy after a suspend, and a copy of the copy."""
    assert old_snapctl(rig, "dump", program.pid, "--engine", engine)["engine"] == engine
    program.wait()
    rig.output("verify")
    copy = rig.copy_of(program)
    assert str(RELEASE / SHIM) in Path(f"/proc/{copy.pid}/maps").read_text()
    yield copy
    assert rig.suspend(copy, "--engine", engine)["engine"] == engine
    assert rig.state(copy) == "suspended"
    rig.resume(copy)
    yield copy
    assert rig.dump(copy, "--engine", engine)["engine"] == engine
    copy.wait()
    yield rig.copy_of(copy)


@pytest.mark.criu
def test_a_dump_by_replay_keeps_its_worker_socket_and_file(rig):
    (rig.folder / "letters").write_text("abcd")
    holdings = [
        "start()",
        "pool = multiprocessing.get_context('fork').Pool(1)",
        "it = listen()",
        "letters = open('letters', 'rb', buffering=0)",
    ]
    program = start_holder(rig, *holdings, **OLD_LIBRARY)
    port = value(program, "it.getsockname()[1]")
    question = "count(), pool.map(abs, [-3]), letters.read(1).decode()"
    assert value(program, question) == [1, [3], "a"]
    for number, copy in enumerate(copies_of(rig, program, "replay"), 2):
        assert value(copy, question) == [number, [3], "abcd"[number - 1]]
        with socket.create_connection(("127.0.0.1", port), PATIENCE_S) as connection:
            connection.sendall(b"x")
            assert value(copy, "it.accept()[0].recv(1).decode()") == "x"


@pytest.mark.criu
def test_a_dumps_port_moves(rig):
    program = start_holder(rig, "start()", "it = listen()", **OLD_LIBRARY)
    port = value(program, "it.getsockname()[1]")
    old_snapctl(rig, "dump", program.pid, "--leave-running")
    copy = rig.copy_of(program, "--port", f"{port}=0")
    assert value(copy, "it.getsockname()[1]") != port
    assert value(copy, "count()") == 1


@pytest.mark.criu
def test_a_dump_by_the_driver_goes_on(rig):
    program = rig.start("buffers", **OLD_LIBRARY)
    program.ask("step")
    for copy in copies_of(rig, program, "driver"):
        copy.ask("step")
    rig.assert_like_plain(copy)


@pytest.mark.rclone
def test_a_remote_is_pulled_and_restored(rig):
    sharing.isolate(rig)
    snapshot, places, digests = save_buffers(rig)
    old_snapctl(rig, "push", snapshot, rig.folder / "remote")
    shutil.rmtree(rig.store)
    assert rig.json("pull", rig.folder / "remote", "warm")["id"] == snapshot
    assert_restores(rig, places, digests)


@pytest.mark.rclone
def test_a_push_redacts_and_mends_what_the_release_pushed(rig):
    sharing.isolate(rig)
    rig.environment |= sharing.imitating(rig)
    remote = rig.folder / "remote"
    program = start_holder(rig, "start()", "count()", "'hush-argument'", **OLD_LIBRARY)
    snapshot = old_snapctl(rig, "snapshot", program.pid, "--tag= cafe\u0301 ")["id"]
    old_snapctl(rig, "push", snapshot, remote)
    assert b"hush" in sharing.all_of(remote)
    sharing.flip_bit(max(remote.glob("packs/*"), key=os.path.getsize))
    rig.output("push", "caf\u00e9", remote)
    assert b"hush" not in sharing.all_of(remote)
    assert old_snapctl(rig, "pull", remote, "caf\u00e9", "--store=other")["id"] == snapshot


def test_the_release_reads_packs_that_have_digests(rig):
    program = start_with(rig, "bf16", "noise", size=tree.MIB)
    assert rig.snapshot(program, "--compress=floats")["stored_bytes"] < 2 * tree.MIB
    old_snapctl(rig, "verify")


@pytest.mark.rclone
def test_the_release_ignores_names(rig):
    sharing.isolate(rig)
    rig.environment |= sharing.imitating(rig)
    snapshot, _, _ = save_buffers(rig)
    rig.output("tag", snapshot, "prod")
    rig.output("push", "prod", "remote")
    old_snapctl(rig, "snapshot", rig.start("buffers", **OLD_LIBRARY).pid)
    old_snapctl(rig, "prune")
    assert old_snapctl(rig, "pull", "remote", "--store=other")["id"] == snapshot
    assert rig.json("verify", "prod")["snapshots"][0]["id"] == snapshot
