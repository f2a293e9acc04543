"""`dump --when-ready` believes only the tree's own listener."""

import pytest

from e2e.holding import HOLDER, PYTHON, start_holder, value
from e2e.rig import DONE, MISSING, RETRY, USAGE
from e2e.seaweed import free_ports

pytestmark = [pytest.mark.criu, pytest.mark.simulated]
SERVER = """
import threading
def answer(listener):
    while True:
        with listener.accept()[0] as peer, peer.makefile("rb") as lines:
            if b"\\r\\n" in lines:
                peer.send(b"HTTP/1.1 %d" % status)
def serve(port=0, host="127.0.0.1"):
    listener = socket.create_server((host, port), reuse_port=True)
    threading.Thread(target=answer, args=[listener]).start()
    return listener.getsockname()[1]
status = 200
"""


def start_server(rig, **options):
    return start_holder(rig, "start()", SERVER, **options)


def why_not_ready(rig, program, url):
    return rig.error(RETRY, "dump", program.pid, "--when-ready", url, "--timeout=0.3")


def test_another_server_on_the_port_does_not_count(rig):
    old, new = start_server(rig), start_server(rig)
    port = value(old, "serve()")
    for url in f"127.0.0.1:{port}/", f"tcp://127.0.0.1:{port}":
        assert "another program" in why_not_ready(rig, new, url)
    value(new, f"status = 503; serve({port})")
    why_not_ready(rig, new, f"127.0.0.1:{port}/")
    value(new, "status = 200")
    rig.dump(new, "--when-ready", f"127.0.0.1:{port}/")


def test_a_server_that_ends_while_it_is_awaited_is_said_to_have(rig):
    shell = rig.start(
        "/bin/sh", "-c", '"$@"; :', "sh", *HOLDER, "start()", "it = listen()", **PYTHON
    )
    pid, port = value(shell, "os.getpid(), it.getsockname()[1]")
    shell.send("it.accept(), os._exit(1)")
    error = rig.error(MISSING, "dump", pid, "--when-ready", f"127.0.0.1:{port}/")
    assert "ended before it was ready" in error


def test_the_address_is_one_in_the_trees_own_network(rig):
    outer = start_server(rig)
    port = value(outer, "serve()")
    network = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    inner = start_server(rig, through=network)
    assert "does not listen" in why_not_ready(rig, inner, f"localhost:{port}")
    value(inner, f"serve({port}, '0.0.0.0')")
    value(outer, "status = 503")
    assert "not an address" in why_not_ready(rig, inner, f"tcp://192.0.2.1:{port}")
    rig.dump(inner, "--when-ready", f"localhost:{port}")


def test_a_plain_port_is_ready_once_a_worker_listens(rig):
    program = start_holder(rig, "worker = start_child('start()', 'bound = socket.socket()')")
    port = value(program, """ask(worker, 'bound.bind(("127.0.0.1", 0)) or bound.getsockname()')""")[
        1
    ]
    why_not_ready(rig, program, port)
    for wrong in "tcp://localhost", "70000", f"tcp://localhost:{port}/health":
        rig.error(USAGE, "dump", program.pid, "--when-ready", wrong)
    dump = rig.spawn_snapctl("dump", program.pid, "--when-ready", port)
    program.send("ask(worker, 'bound.listen()')")
    assert dump.wait() == DONE, dump.errors.whole()


def test_run_dumps_a_cold_start_once_it_is_ready(rig):
    [port] = free_ports(1)
    words = "run", "--restore=it", f"--when-ready=127.0.0.1:{port}/", *HOLDER, "start()", SERVER
    program = rig.spawn_snapctl(*words, **PYTHON)
    program.read_reply()
    assert value(program, "count()") == 1
    assert "first dump" in rig.error(RETRY, "status", program.pid, "--timeout=0.1")
    value(program, f"serve({port})")
    assert rig.state(program) == "running"
    assert [dump["tag"] for dump in rig.json("list")] == ["it"]
    assert value(program, "count()") == 2
    program.send("os._exit(7)")
    assert program.wait() == 7

    copy = rig.spawn_snapctl(*words, **PYTHON)
    assert value(copy, "count()") == 2
    assert rig.state(copy) == "running"
    assert len(rig.listed()) == 1
    assert "only with --restore" in rig.error(USAGE, "run", "--when-ready=80", "true")


def test_a_cold_start_whose_dump_is_refused_runs_on(rig):
    [port] = free_ports(1)
    lines = "start()", "other = os.pidfd_open(1)", f"listener = listen({port})"
    program = rig.spawn_snapctl(
        "run", "--restore=it", f"--when-ready={port}", *HOLDER, *lines, **PYTHON
    )
    program.read_reply()
    program.await_message("runs on without a dump: .*")
    assert rig.state(program) == "running"
    assert value(program, "count()") == 1
