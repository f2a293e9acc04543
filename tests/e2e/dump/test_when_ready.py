"""`dump --when-ready` believes only the tree's own listener."""

import pytest

from e2e.holding import start_holder, value
from e2e.rig import DONE, RETRY, USAGE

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


def test_the_address_is_one_in_the_trees_own_network(rig):
    outer = start_server(rig)
    port = value(outer, "serve()")
    network = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    inner = start_server(rig, through=network)
    assert "no process of the tree" in why_not_ready(rig, inner, f"localhost:{port}")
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
