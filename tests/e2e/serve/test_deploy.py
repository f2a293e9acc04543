"""The files in deploy/ work as they are written."""

import os
import re
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from e2e import tree
from e2e.holding import HOLDER
from e2e.rig import DONE, MISSING, REFUSED

pytestmark = [pytest.mark.criu, pytest.mark.simulated]
DEPLOY = tree.SOURCE / "deploy"


def as_in_the_pod():
    names = re.findall(r"- ([A-Z_]+)$", (DEPLOY / "kubernetes/pod.yaml").read_text(), re.MULTILINE)
    kept = "".join(f",+{name.lower()}" for name in names)
    return ["setpriv", "--inh-caps=-all", f"--bounding-set=-all{kept}"]


def test_the_pods_capabilities_dump_and_restore_a_program_that_is_not_root(rig):
    pod, nobody = as_in_the_pod(), ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    with tempfile.TemporaryDirectory() as name:
        public = Path(name)
        tree.share_workload(public)
        settings = f"LD_LIBRARY_PATH={public}", f"LD_PRELOAD={public / tree.SHIM.name}"
        program = rig.start_plain(
            public / "buffers",
            through=[*pod, tree.RUNNER, "run", "env", "-C", public, *settings, *nobody],
        )
        program.command = (str(tree.PROGRAMS / "buffers"),)
        program.ask("step")
        assert rig.spawn_snapctl("dump", program.pid, through=pod).wait() == DONE
        assert {path.lstat().st_uid for path in rig.store.rglob("*")} == {0}
        for name in "setpcap", "sys_chroot":
            fewer = [word.replace(f",+{name}", "") for word in pod]
            restore = rig.spawn_snapctl("restore", "latest", through=fewer)
            assert restore.wait() == REFUSED
            restore.await_message(f"needs CAP_{name.upper()}")
            doctor = rig.spawn_snapctl("doctor", "latest", through=fewer)
            assert doctor.wait() == REFUSED
            doctor.await_message(f"needs CAP_{name.upper()}")
        rig.assert_unharmed(rig.copy_of(program, through=pod))


def test_warm_up_dumps_only_if_there_is_no_dump_of_its_command(rig):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    answer = "peer.recv(999); peer.send(b'HTTP/1.1 200 OK'); peer.close(); listener.accept()"
    server = [*HOLDER, "start()", f"listener = listen({port}); peer = listener.accept()[0]", answer]

    def warm_up(*command, **variables):
        path = f"{tree.RUNNER.parent}:{os.environ['PATH']}"
        words = "warm", f"127.0.0.1:{port}", *command
        return rig.spawn(DEPLOY / "warm-up", *words, preload=(), PATH=path, **variables).wait()

    assert warm_up("false") == MISSING
    assert warm_up(*server) == DONE
    assert warm_up(*server) == DONE
    assert [dump["tag"] for dump in rig.json("list")] == ["warm"]
    assert warm_up(*server, MODEL="another") == DONE
    assert [dump["tag"] for dump in rig.json("list")] == ["warm", "warm"]


ALLOW_ALL = """
import ctypes, os, struct, sys
rule = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0x7FFF0000))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", 1, ctypes.addressof(rule))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_a_dump_from_under_a_seccomp_filter_is_refused(rig):
    filtered = [sys.executable, "-c", ALLOW_ALL]
    program = rig.start("buffers", through=filtered)
    dump = rig.spawn_snapctl("dump", program.pid, through=filtered)
    assert dump.wait() == REFUSED
    dump.await_message("seccomp=unconfined")
    rig.assert_unharmed(program)
    rig.dump(rig.start("buffers"))
