"""Servers on libuv are dumped at their defaults. A program that needs an io_uring keeps it."""

import http.client
import json
import os
import shutil
import socket
import sys
from importlib.util import find_spec

import psutil
import pytest

from e2e import tree
from e2e.holding import PYTHON, start_holder, value
from e2e.program import PATIENCE_S, wait_until
from e2e.rig import REFUSED

pytestmark = pytest.mark.criu

RING = "ctypes.CDLL(None).syscall(425, 256, ctypes.create_string_buffer(120))"
SERVERS = {
    "uvicorn": "uvicorn web_app:app --fd={fd}",
    "uvicorn workers": "uvicorn web_app:app --fd={fd} --workers=3",
    "gunicorn": "gunicorn web_app:app -b fd://{fd} -w 3 -k uvicorn_worker.UvicornWorker",
}


def ask_each_worker(port, count):
    """Gives the next number of each, by the name that it took at its start."""
    numbers = {}

    def ask():
        link = http.client.HTTPConnection("127.0.0.1", port, PATIENCE_S)
        link.request("GET", "/" + ",".join(numbers))
        reply = json.load(link.getresponse())
        link.close()
        assert reply["loop"] == "uvloop"
        numbers.setdefault(reply["name"], reply["number"])
        return len(numbers) == count

    wait_until(ask, f"{count} workers have answered")
    return numbers


@pytest.mark.parametrize("server", SERVERS)
def test_a_server_on_uvloop_is_suspended_dumped_and_restored(rig, server):
    if not find_spec(server.split()[0]):
        pytest.skip(f"{server} is not installed")
    count = 1 if server == "uvicorn" else 3
    path = [str(tree.SOURCE / "tests/programs"), *sys.path]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        words = SERVERS[server].format(fd=fd).split()
        program = rig.spawn(
            sys.executable, "-m", *words, pass_fds=[fd], PYTHONPATH=":".join(path), **PYTHON
        )
    names = ask_each_worker(port, count)
    rig.cycle(program)
    assert ask_each_worker(port, count) == dict.fromkeys(names, 2)
    rig.dump(program)
    program.wait()
    for worker in psutil.Process(rig.restore("latest")["pid"]).children():
        rig.adopt(worker.pid)
    assert ask_each_worker(port, count) == dict.fromkeys(names, 3)


@pytest.mark.driver_agnostic
@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
def test_a_front_in_node_is_dumped(rig):
    echo = "process.stdin.pipe(process.stdout); console.log('{}')"
    start = f"node = subprocess.Popen(['node', '-e', {echo!r}], stdin=-1, stdout=-1)"
    program = start_holder(rig, "start()", start, "node.stdout.readline()", UV_USE_IO_URING=1)
    rig.dump(program)
    assert value(rig.copy_of(program), "ask(node, json.dumps({'value': 7}))") == 7


@pytest.mark.driver_agnostic
def test_a_ring_of_the_programs_own_is_kept_and_named_until_it_is_closed(rig):
    if value(start_holder(rig, "pass", preload=()), RING) < 0:
        pytest.skip("this kernel has no io_uring")
    program = start_holder(rig)
    ring = value(program, RING)
    assert "io_uring" in os.readlink(f"/proc/{program.pid}/fd/{ring}")
    complaint = rig.error(REFUSED, "dump", program.pid)
    assert f"[io_uring], which process {program.pid} holds as descriptor {ring}" in complaint
    assert "close it" in complaint
    value(program, f"os.close({ring})")
    rig.dump(program)
    assert value(rig.copy_of(program), "count()") == 1
