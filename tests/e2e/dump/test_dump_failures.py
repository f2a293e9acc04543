"""Whatever stops a dump, the program goes on. A restore that is stopped leaves no copy."""

import os
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from e2e import tree
from e2e.holding import start_holder, value
from e2e.program import wait_until
from e2e.rig import DONE, FAILED, MISSING, REFUSED, RETRY
from e2e.sabotage import criu_command

pytestmark = pytest.mark.criu
agnostic = pytest.mark.driver_agnostic
NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]


def fake_criu(rig, script):
    """One that gives its version, and otherwise runs the script."""
    path = rig.folder / "criu"
    path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo Version: 4.2 && exit\n{script}\n')
    path.chmod(0o755)
    return path


@contextmanager
def held_criu(rig, then=None):
    """One that waits until the end of the block. Then it runs the script, or is the real one."""
    started, go = rig.folder / "started", rig.folder / "go"
    wait = f"touch {started}; until [ -e {go} ]; do sleep 0.01; done"
    try:
        yield SimpleNamespace(
            path=fake_criu(rig, f"{wait}; {then or criu_command(rig)}"),
            await_start=lambda: wait_until(started.exists, "CRIU is started"),
        )
    finally:
        go.touch()


def assert_untouched(rig, program):
    assert rig.json("status", program.pid)["replays"] == 0
    assert rig.listed() == []


@agnostic
def test_a_missing_or_old_criu_is_named(rig):
    program = rig.start("buffers")
    assert "GPUSNAP_CRIU" in rig.error(REFUSED, "dump", program.pid, "--criu", "no-such-criu")
    old = fake_criu(rig, "")
    old.write_text(old.read_text().replace("4.2", "3.17.1"))
    assert "3.17.1" in rig.error(REFUSED, "dump", program.pid, "--criu", old)
    rig.error(REFUSED, "dump", program.pid, GPUSNAP_CRIU=old)
    old.write_text(old.read_text().replace("3.17.1", "4.3"))
    assert "snapctl get-criu" in rig.error(REFUSED, "dump", program.pid, "--criu", old)
    assert_untouched(rig, program)
    rig.dump(program)  # with the one that the rig's GPUSNAP_CRIU or PATH names


@agnostic
def test_a_missing_capability_is_named_with_its_remedy(rig):
    program = rig.start("buffers")
    dump = rig.spawn_snapctl("dump", program.pid, through=["setpriv", "--bounding-set=-sys_admin"])
    assert dump.wait() == REFUSED
    assert "--cap-add SYS_ADMIN" in dump.errors.whole()
    assert_untouched(rig, program)
    rig.dump(program)


PIDS = ["unshare", "--pid", "--fork", "--kill-child"]
PROC, INIT = "--mount-proc", ["timeout", "--foreground", "0"]


@agnostic
@pytest.mark.parametrize(
    ("place", "remedy", "better"),
    [
        ([*PIDS, PROC, *INIT], "`setsid`", [*PIDS, PROC, *INIT, "setsid"]),
        ([*PIDS, "setsid", *INIT], "`unshare --mount-proc`", [*PIDS, PROC, "setsid", *INIT]),
        (["unshare", "--map-root-user", "--mount"], "not rootless", ["unshare", "--mount"]),
    ],
    ids=["an outer session", "no proc", "rootless"],
)
def test_a_place_in_a_container_that_criu_cannot_dump_is_named(rig, place, remedy, better):
    program = rig.start("buffers", through=place)
    assert remedy in rig.error(REFUSED, "dump", rig.json("status", program.pid)["pid"])
    assert_untouched(rig, program)
    program.ask("step")
    rig.assert_like_plain(program)
    rig.json("dump", rig.json("status", rig.start("buffers", through=better).pid)["pid"])


def test_a_criu_that_fails_leaves_the_program_serving(rig):
    program = rig.start("buffers")
    criu = fake_criu(rig, "echo 'Error (here.c:1): out of luck'; exit 1")
    assert "out of luck" in rig.error(FAILED, "dump", program.pid, "--criu", criu)
    assert not list((rig.store / "packs").iterdir())
    rig.assert_unharmed(program)


@agnostic
def test_a_killed_snapctl_leaves_the_program_serving(rig):
    program = rig.start("buffers")
    started = rig.folder / "started"
    dump = rig.spawn_snapctl(
        "dump", program.pid, "--criu", fake_criu(rig, f"touch {started}; cat <&3")
    )
    wait_until(started.exists, "the program is parked")
    program.send("step")
    dump.kill()
    program.receive()
    assert rig.listed() == []
    rig.dump(program, "--leave-running")
    rig.assert_unharmed(program)


@agnostic
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stopped_snapctl_outlasts_its_criu(rig, number):
    """A service manager kills what is left of a unit once its main process has gone."""
    program = rig.start("buffers")
    criu = fake_criu(rig, f"kill -{number} $PPID; cat <&3; sleep 0.1; touch {rig.folder}/ended")
    result = rig.run_snapctl("dump", program.pid, "--criu", criu)
    assert result.returncode == -number
    assert f"stopped by {number.name}" in result.stderr.decode()
    assert (rig.folder / "ended").exists()
    assert not list((rig.store / "packs").iterdir())
    rig.assert_unharmed(program)


@agnostic
@pytest.mark.parametrize(
    ("loss", "then", "words"),
    [
        ("store", "", ["--leave-running"]),
        ("store/packs/*", "", []),
        ("store", "exit 1;", []),
        ("store", "kill $PPID;", []),
    ],
)
def test_a_dump_that_loses_its_store_leaves_the_job_running(rig, loss, then, words):
    program = start_holder(rig, "start()", "child = start_child()")
    both = "count(), ask(child, 'count()')"
    assert value(program, both) == [1, 1]
    criu = fake_criu(rig, f"rm -r {rig.folder}/{loss}; {then} {criu_command(rig)}")
    result = rig.run_snapctl("dump", program.pid, "--criu", criu, *words)
    if result.returncode == DONE:  # what it lost, it has stored again
        assert value(rig.copy_of(program), both) == [2, 2]
    if result.returncode != DONE or words:
        assert value(program, both) == [2, 2]
        assert [each["state"] for each in rig.json("status", program.pid)["processes"]] == [
            "running"
        ] * 2


@agnostic
@pytest.mark.parametrize("delay_s", [0.02, 0.05, 0.08, 0.12, 0.2])
def test_snapctl_may_be_killed_at_any_moment_of_a_dump(rig, delay_s):
    program = rig.start("buffers")
    dump = rig.spawn_snapctl("dump", program.pid, "--leave-running")
    time.sleep(delay_s)
    dump.kill()
    program.ask("step")
    rig.output("verify")
    rig.assert_like_plain(program)


@agnostic
@pytest.mark.parametrize("delay_s", [0.03, 0.06, 0.09, 0.12])
def test_a_killed_restore_leaves_no_copy(rig, delay_s):
    program = start_holder(rig, "start()", f"held = open({str(rig.folder / 'held')!r}, 'a')")
    rig.dump(program)
    restore = rig.spawn_snapctl("restore", "latest", "--foreground")
    time.sleep(delay_s)
    restore.kill()

    def is_let_go():
        search = [
            "find",
            "/proc",
            "-maxdepth",
            "3",
            "-path",
            "/proc/*/fd/*",
            "-lname",
            rig.folder / "held",
        ]
        return not subprocess.run(search, capture_output=True).stdout

    wait_until(is_let_go, "no process holds the copy's log")
    assert value(rig.copy_of(program), "count()") == 1


@agnostic
def test_a_store_that_fills_up_with_the_image_leaves_the_program_serving(rig):
    program = start_holder(rig, "start()", "ballast = os.urandom(32 << 20)")
    small = rig.folder / "small"
    small.mkdir()
    mount = f'mount -t tmpfs -o size=8m,mode=700 small {small} && exec "$@"'
    dump = rig.spawn_snapctl(
        "dump",
        program.pid,
        "--store",
        small,
        through=["unshare", "--mount", "sh", "-c", mount, "sh"],
    )
    assert dump.wait() == RETRY, dump.errors.whole()
    assert value(program, "count()") == 1


def test_a_process_that_uses_the_gpu_without_the_library_is_named(rig):
    program = start_holder(rig, "start()", "child = start_child(LD_PRELOAD='')")
    complaint = rig.error(REFUSED, "dump", program.pid)
    assert f"process {value(program, 'child.pid')} holds" in complaint
    assert "start it with `snapctl run`" in complaint
    assert_untouched(rig, program)
    value(program, "child.kill(); child.communicate(); child = start_child()")
    rig.dump(program)


@agnostic
def test_another_device_is_named_before_anything_is_touched(rig):
    program = start_holder(rig, "start()", "os.mknod('gdrdrv', 0o20600, os.makedev(240, 0))")
    descriptor = value(program, "os.open('gdrdrv', os.O_PATH)")
    assert f"gdrdrv, which process {program.pid} holds as descriptor {descriptor}" in rig.error(
        REFUSED, "dump", program.pid
    )
    assert_untouched(rig, program)
    value(program, f"os.close({descriptor})")
    rig.dump(program)


@pytest.mark.simulated
def test_an_infiniband_device_is_named_until_it_is_closed(rig):
    script = 'mount -t tmpfs none /dev && mkdir /dev/shm /dev/infiniband && exec "$@"'
    device = "/dev/infiniband/uverbs0"
    program = start_holder(
        rig,
        "start()",
        f"os.mknod({device!r}, 0o20600, os.makedev(231, 192))",
        f"card = os.open({device!r}, os.O_PATH)",
        through=["unshare", "--mount", "sh", "-c", script, "sh"],
    )
    for command in "suspend", "dump":
        complaint = rig.error(REFUSED, command, program.pid)
        assert device in complaint
        assert "--single-host" in complaint
    assert_untouched(rig, program)
    value(program, "os.close(card)")
    rig.cycle(program)


@pytest.mark.simulated
def test_a_job_that_spans_hosts_is_not_dumped_whoever_asks(rig):
    program = start_holder(
        rig,
        "import signal; signals = []; signal.signal(15, lambda *_: signals.append(15))",
        "start()",
        f"sys.path.append({str(tree.SOURCE / 'tools/python')!r}); import gpusnap",
        "def dump():\n try: gpusnap.dump()\n except gpusnap.Error as e: return e.code, str(e)",
        WORLD_SIZE=2,
        LOCAL_WORLD_SIZE=1,
        GPUSNAP_SIGNAL="TERM",
        GPUSNAP_ON_SIGNAL="dump-exit",
    )
    assert "spans hosts" in rig.error(REFUSED, "dump", program.pid)
    code, complaint = value(program, "dump()")
    assert code == REFUSED
    assert "spans hosts" in complaint
    os.kill(program.pid, signal.SIGTERM)
    program.await_message("dump failed: .*spans hosts")
    wait_until(lambda: value(program, "signals"), "its own handler has run")
    assert_untouched(rig, program)
    assert value(program, "count()") == 1


@agnostic
def test_managed_memory_is_refused_before_anything_is_touched(rig):
    program = rig.start("unsupported")
    program.ask("managed")
    assert "managed" in rig.error(REFUSED, "dump", program.pid)
    assert_untouched(rig, program)
    rig.assert_unharmed(program)


@agnostic
def test_when_ready_waits_for_an_answer(rig):
    handler = (
        "H = type('H', (http.server.BaseHTTPRequestHandler,), {'do_GET': lambda self: "
        "(self.send_response(200 if address else 503), self.end_headers())})"
    )
    server = "server = http.server.HTTPServer(('127.0.0.1', 0), H)"
    program = start_holder(
        rig,
        "import http.server, threading",
        handler,
        server,
        "threading.Thread(target=server.serve_forever).start()",
    )
    url = f"http://127.0.0.1:{value(program, 'server.server_port')}/health"
    assert "503" in rig.error(RETRY, "dump", program.pid, "--when-ready", url, "--timeout=0.2")
    dump = rig.spawn_snapctl("dump", program.pid, "--when-ready", url)
    program.send("start()")
    assert dump.wait() == 0, dump.errors.whole()
    assert program.wait() == -signal.SIGKILL
    rig.error(MISSING, "dump", program.pid, "--when-ready", url)


@pytest.mark.simulated
def test_root_dumps_another_users_process_into_its_own_store(rig):
    with tempfile.TemporaryDirectory() as name:
        public = Path(name)
        public.chmod(0o755)
        for path in tree.SHIM, tree.PROGRAMS / "buffers", tree.SIMULATOR / "libcuda.so.1":
            shutil.copy(path.resolve(), public)
        (public / "libcuda.so.1").symlink_to((tree.SIMULATOR / "libcuda.so.1").resolve().name)
        shutil.copytree(tree.IMAGES, public / "images")
        through = [*NOBODY, "env", "-C", public, f"LD_LIBRARY_PATH={public}"]
        program = rig.start(
            public / "buffers",
            through=through,
            preload=[public / tree.SHIM.name],
            GPUSNAP_STORE="/nonexistent",
        )
        program.command = (str(tree.PROGRAMS / "buffers"),)
        rig.dump(program, "--leave-running")
        assert {path.lstat().st_uid for path in rig.store.rglob("*")} == {0}
        copy = rig.copy_of(program)
        assert Path(f"/proc/{copy.pid}").stat().st_uid == 65534
        for each in program, copy:
            rig.assert_unharmed(each)

        # The same bytes in a file that the user could not have opened will not do.
        hidden = rig.folder / "buffers"
        shutil.move(public / "buffers", hidden)
        (public / "buffers").symlink_to(hidden)
        copy = rig.copy_of(program)
        assert os.readlink(f"/proc/{copy.pid}/exe").startswith("/memfd:")
        assert "Permission denied" in rig.error(FAILED, "dump", copy.pid, "--include", hidden)

    os.chown(rig.store, 65534, 65534)
    assert "another user" in rig.error(REFUSED, "restore", "latest")


def test_a_process_that_is_short_of_descriptors_after_its_dump_waits_for_more(rig):
    program = rig.start("buffers")
    usual = resource.prlimit(program.pid, resource.RLIMIT_NOFILE)
    criu = fake_criu(rig, f"prlimit --pid {program.pid} --nofile=3:; exit 1")
    dump = rig.spawn_snapctl("dump", program.pid, "--criu", criu)
    program.await_message("waits until it can open its snapshot")
    resource.prlimit(program.pid, resource.RLIMIT_NOFILE, usual)
    assert dump.wait() == FAILED
    rig.assert_unharmed(program)


def test_a_criu_that_is_killed_and_leaves_a_stopped_child_holds_nothing_up(rig):
    program = rig.start("buffers")
    rig.dump(program, "--leave-running")
    stopping = "sh -c 'kill -STOP $$' & until grep -q stopped /proc/$!/status; do :; done"
    criu = fake_criu(rig, f"{stopping}; kill -KILL $$")
    assert "without an answer" in rig.error(FAILED, "dump", program.pid, "--criu", criu)
    assert "without an answer" in rig.error(FAILED, "restore", "latest", "--criu", criu)
    rig.assert_unharmed(program)
