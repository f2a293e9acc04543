"""A container with no agent needs only the capabilities that the guide's troubleshooting lists."""

import json
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytest

from e2e import tree
from e2e.holding import PYTHON
from e2e.program import PATIENCE_S, wait_until
from e2e.rig import DONE, REFUSED
from e2e.serve.test_metrics import fetch
from e2e.serve.test_models import ask, free_port
from e2e.serve.test_serve import start_serve

pytestmark = [pytest.mark.criu, pytest.mark.simulated]
NOBODY = "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"


def with_capabilities():
    names = "sys_admin sys_ptrace net_admin sys_time sys_chroot"
    names += " chown dac_override kill setuid setgid setpcap"
    kept = "".join(f",+{name}" for name in names.split())
    return ["setpriv", "--inh-caps=-all", f"--bounding-set=-all{kept}"]


def test_the_capabilities_dump_and_restore_a_program_that_is_not_root(rig):
    limited = with_capabilities()
    with tempfile.TemporaryDirectory() as name:
        public = Path(name)
        tree.share_workload(public)
        settings = f"LD_LIBRARY_PATH={public}", f"LD_PRELOAD={public / tree.SHIM.name}"
        program = rig.start_plain(
            public / "buffers",
            through=[*limited, tree.RUNNER, "run", "env", "-C", public, *settings, *NOBODY],
        )
        program.command = (str(tree.PROGRAMS / "buffers"),)
        program.ask("step")
        assert rig.spawn_snapctl("dump", program.pid, through=limited).wait() == DONE
        assert {path.lstat().st_uid for path in rig.store.rglob("*")} == {0}
        for name in "setpcap", "sys_chroot":
            fewer = [word.replace(f",+{name}", "") for word in limited]
            restore = rig.spawn_snapctl("restore", "latest", through=fewer)
            assert restore.wait() == REFUSED
            restore.await_message(f"needs CAP_{name.upper()}")
            doctor = rig.spawn_snapctl("doctor", "latest", through=fewer)
            assert doctor.wait() == REFUSED
            doctor.await_message(f"needs CAP_{name.upper()}")
        rig.assert_unharmed(rig.copy_of(program, through=limited))


def test_serve_makes_a_dump_only_when_there_is_none(rig):
    port = free_port()
    words = (
        "warm",
        "--listen=0",
        "--health=0",
        f"--when-ready=127.0.0.1:{port}/generate",
        "--",
        *NOBODY,
    )
    with tempfile.TemporaryDirectory() as name:
        public = Path(name)
        tree.share_workload(public)
        for script in "holder.py", "model_server.py":
            shutil.copy(tree.SOURCE / "tests/programs" / script, public)
        settings = f"LD_LIBRARY_PATH={public}", f"LD_PRELOAD={public / tree.SHIM.name}"
        server = "env", "-C", public, *settings, "/usr/bin/python3", "-BS", "model_server.py"
        for is_restart in False, True:
            usual = "--suspend-after=50ms", *words, *server, "it", 1, port
            program, report = start_serve(
                rig, *usual, makes_dumps=True, through=with_capabilities(), **PYTHON
            )
            with socket.create_connection(report["listen"][0].split(":"), PATIENCE_S) as connection:
                _, word, count = ask(connection)
                time.sleep(0.3)
                assert ask(connection) == ("it", word, count + 1)
            assert [dump["tag"] for dump in rig.json("list")] == ["warm"]
            if is_restart:
                os.kill(json.loads(fetch(report["health"], "/")[1])["pid"], signal.SIGKILL)
                rig.output("forget", *rig.listed())
                wait_until(lambda at=report["health"]: '"down"' in fetch(at, "/")[1], "it has gone")
                with socket.create_connection(report["listen"][0].split(":"), PATIENCE_S) as again:
                    assert ask(again)[::2] == ("it", count)
            program.signal(signal.SIGTERM)
            assert program.wait() == DONE
            assert "cannot be suspended" not in program.errors.whole()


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
