"""Other users get no way in, a bad client holds no one up, and users' text stays text."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from e2e import tree
from e2e.program import PATIENCE_S
from e2e.rig import DONE, REFUSED
from e2e.serve.test_metrics import samples

pytestmark = pytest.mark.driver_agnostic
as_root = pytest.mark.skipif(not tree.is_privileged(), reason="it takes root to be two users")

NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
ODD = "-é 'a\" $(touch x) `b`;%s%n\\\n\x1b[31m"


def control_address(program):
    return f"\0gpusnap/{os.stat(f'/proc/{program.pid}/ns/pid').st_ino}/{program.pid}"


@pytest.fixture
def public():
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@as_root
def test_another_user_can_neither_control_a_process_nor_read_its_snapshots(rig, public):
    snapctl, store = shutil.copy(tree.RUNNER, public), public / "store"
    program = rig.start("buffers", GPUSNAP_STORE=store)
    address = hex(program.ask_aside("where")["odd"])
    rig.snapshot(program)
    for words in ["suspend", str(program.pid)], ["list"], ["cat", "latest", address]:
        result = subprocess.run([*NOBODY, snapctl, *words, "--store", store], capture_output=True)
        assert result.returncode != DONE and result.stderr and not result.stdout
    assert not any(path.stat().st_mode & 0o077 for path in [store, *store.rglob("*")])

    # The process itself refuses, and not only snapctl.
    client = (
        "import os, socket; os.setuid(65534);"
        "s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET);"
        f"s.connect({control_address(program)!r}); print(s.recv(9999), s.recv(9999))"
    )
    answer = subprocess.check_output([sys.executable, "-c", client], timeout=PATIENCE_S)
    assert b"belongs to another user" in answer and answer.endswith(b" b''\n")
    rig.assert_unharmed(program)


@as_root
@pytest.mark.simulated
@pytest.mark.unsanitized
def test_each_user_that_a_refusal_names_succeeds(rig, public):
    lib, home = public / "lib", public / "home"
    shutil.copytree(tree.IMAGES, lib / "images")
    for path in tree.RUNNER, tree.SHIM, tree.PROGRAMS / "buffers", tree.SIMULATOR / "libcuda.so.1":
        shutil.copy(path, lib)
    home.mkdir()
    os.chown(home, 65534, 65534)
    rig.environment |= {"LD_LIBRARY_PATH": str(lib), "GPUSNAP_STORE": str(home / "store")}
    nobody = [*NOBODY, "env", "-C", home]
    stranger = [word.replace("65534", "12345") for word in NOBODY]

    def start(*place):
        preload = [lib / tree.SHIM.name]
        return rig.start(lib / "buffers", through=[*place, *nobody], preload=preload)

    def snapctl(status, user, *words):
        client = rig.spawn(lib / "snapctl", *words, through=user, preload=())
        assert client.wait() == status, client.errors.whole()
        return client.errors.whole()

    program = start()
    pid = program.pid
    assert "as that user, or as root" in snapctl(REFUSED, stranger, "snapshot", pid)
    snapctl(DONE, nobody, "snapshot", pid)
    snapctl(DONE, [], "snapshot", pid)

    assert "run snapctl as that user" in snapctl(REFUSED, [], "verify", "--replay")
    snapctl(DONE, nobody, "verify", "--replay")

    contained = start("unshare", "--net").pid
    assert "as root, or inside its container" in snapctl(REFUSED, nobody, "status", contained)
    snapctl(DONE, [], "status", contained)
    snapctl(DONE, ["nsenter", f"--target={contained}", "--net", *nobody], "status", contained)

    # It is the process that saves, so root's own store will not do.
    complaint = snapctl(REFUSED, [], "snapshot", pid, "--store", public)
    assert "name one that uid 65534 owns" in complaint
    snapctl(DONE, [], "snapshot", pid, "--store", home / "other")

    assert "run snapctl under sudo" in snapctl(REFUSED, nobody, "dump", pid)
    assert "name one that uid 0 owns" in snapctl(REFUSED, [], "dump", pid)
    snapctl(DONE, [], "dump", pid, "--store", rig.store)
    os.chown(rig.store, 65534, 65534)
    assert "a store that root owns" in snapctl(
        REFUSED, [], "restore", "latest", "--store", rig.store
    )
    os.chown(rig.store, 0, 0)
    rig.copy_of(program, "--store", rig.store).finish()


@as_root
def test_root_leaves_no_file_in_a_users_store(rig):
    program = rig.start("buffers")
    rig.snapshot(program)
    rig.output("verify")
    files = [rig.store, *rig.store.rglob("*")]
    for path in files:
        os.chown(path, 65534, 65534)
    assert "another user" in rig.error(REFUSED, "snapshot", program.pid)
    for words in "list", "verify", "show latest", "metrics", "du", "prune", "forget --keep-last=1":
        rig.output(*words.split())
    rig.run_snapctl("doctor")
    assert {*rig.store.rglob("*")} == {*files[1:]}
    assert {path.stat().st_uid for path in files} == {65534}


@as_root
def test_root_loads_no_code_from_a_users_store(rig):
    program = rig.start("buffers")
    rig.snapshot(program)
    for path in rig.store, *rig.store.rglob("*"):
        os.chown(path, 65534, 65534)
    for words in (
        ["verify", "--replay"],
        ["restore", "latest", "--into", program.pid, "--force"],
        ["restore", "latest", "--", "true"],
    ):
        assert "another user" in rig.error(REFUSED, *words)


def test_clients_that_stall_or_talk_nonsense_hold_no_one_up(rig):
    program = rig.start("buffers")
    with ExitStack() as closer:
        for message in [None] * 20 + [b"?", bytes(6488), b"\xff" * 6488, bytes(60000)]:
            client = closer.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            client.connect(control_address(program))
            if message:
                client.send(message)
        rig.suspend(program, "--timeout=5")
        rig.resume(program, "--timeout=5")
    rig.assert_unharmed(program)


def test_odd_tags_commands_and_paths_stay_text(rig):
    store = rig.folder.joinpath(*["a long é folder " * 12] * 15, ODD.replace("/", ""))
    rig.environment["GPUSNAP_STORE"] = str(store)
    program = rig.start("buffers", ODD)
    saved = rig.snapshot(program, f"--tag={ODD}")
    assert saved["tag"] == ODD
    assert rig.json("status", program.pid)["store"] == str(store)
    assert rig.output("verify", "--", ODD)
    for words in ["list"], ["show", "--", ODD], ["ps"], ["status", program.pid]:
        text = rig.text(*words)
        assert "$(touch x)" in text and "\x1b" not in text
    assert any("$(touch x)" in series for series in samples(rig.text("metrics")))
    rig.cycle(program)
    rig.assert_unharmed(program)
    assert not [*rig.folder.rglob("x")]
