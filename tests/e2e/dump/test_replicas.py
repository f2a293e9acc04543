"""Copies of one dump run side by side: --port moves a listener, and private ones move unasked."""

import os
import socket

import pytest

from e2e import tree
from e2e.dump.test_kinds import in_network
from e2e.dump.test_ports import RANK
from e2e.dump.verdict import assert_refused_by_all, why_not
from e2e.holding import start_holder, value
from e2e.rig import REFUSED, USAGE

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]

# What a server of several processes holds. None of its addresses is on its command line.
JOB = """
import shutil, tempfile

def at_path(path, type=socket.SOCK_STREAM):
    it = socket.socket(socket.AF_UNIX, type)
    it.bind(path)
    if type == socket.SOCK_STREAM:
        it.listen()
    return it

def reaches(listener, address):
    with socket.socket(listener.family, listener.type) as near:
        listener.settimeout(5)
        if listener.type == socket.SOCK_DGRAM:
            near.sendto(b"a", address), near.sendmsg([b"b"], [], 0, address)
            return listener.recv(1) + listener.recv(1) == b"ab"
        near.connect(address)
        return listener.accept()[0].close() is None

def connected(listener):
    near = socket.socket(listener.family)
    near.connect(listener.getsockname())
    links.extend([near, listener.accept()[0]])
    return listener

def hold(*listeners):
    held.extend((it, it.getsockname()) for it in listeners)

def all_reached():
    return all(reaches(*pair) for pair in held)

held, links, name = [], [], os.urandom(8).hex()
"""
PRIVATE = """
folder = tempfile.mkdtemp(prefix="pymp-", dir=os.getcwd())
queue = os.path.abspath(name)
datagrams = socket.socket(type=socket.SOCK_DGRAM)
datagrams.bind(("127.0.0.1", 0))
hold(connected(at_path(queue)), at_path(f"{folder}/{name}"))
hold(connected(bound("")), bound("127.0.0.1"))
hold(at_path(f"\\0{name}".ljust(108, "\\0"), socket.SOCK_DGRAM), datagrams)
"""
# A seccomp filter by which process_vm_readv, number 310, fails with EPERM.
NO_READING_OF_PROCESSES = """
import struct
steps = (0x20, 0, 0, 0), (0x15, 0, 1, 310), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
libc = ctypes.CDLL(None)
assert libc.prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(code))) == 0
"""


def free_port():
    with socket.create_server(("", 0)) as it:
        return it.getsockname()[1]


def public_of(report):
    return [it for it in report["listeners"] if not it["private"]]


def test_private_listeners_never_collide_or_cross(rig):
    original = start_holder(rig, "start()", RANK, JOB, PRIVATE, TMPDIR=rig.folder)
    rig.dump(original, "--leave-running")
    assert why_not(rig) is None
    first = rig.copy_of(original)
    rig.dump(first, "--leave-running")
    second = rig.copy_of(first)
    value(second, f"exec({NO_READING_OF_PROCESSES!r}, globals())")
    assert all(value(it, "all_reached()") for it in (original, first, second))
    assert value(second, "[libc.unlink(1), libc.connect(datagrams.fileno(), 1, 16)]") == [-1, -1]

    # A process that starts later is told an old address, and ZeroMQ unlinks before it binds.
    tells = f"ask(start_child({RANK!r}), f'tell({{held[3][1]}}, \"new\").close()')"
    assert value(second, f"{tells} or take(held[3][0])") == "new"
    value(second, "held.pop(0)[0].close(); os.unlink(queue); held.append((at_path(queue), queue))")
    assert value(second, "all_reached()")
    preload = f"os.environ['LD_PRELOAD'] + ' {tree.PROGRAMS}/libearly_remover.so'"
    value(second, f"start_child('0', LD_PRELOAD={preload}, REMOVED=queue).pid")
    value(second, "shutil.rmtree(folder, ignore_errors=True)")
    second.finish()
    assert all(value(it, "all_reached()") for it in (original, first))


def test_only_a_move_needs_a_writable_dev(rig):
    steps = "mkdir -p dev", "mount -t tmpfs dev dev", "cp -a /dev/null /dev/urandom /dev/zero dev"
    steps += "mkdir dev/shm", "mount -o remount,ro dev", "mount -B /dev/shm dev/shm"
    script = "; ".join([*steps, "mount -R dev /dev", 'exec "$@"'])
    through = ["unshare", "--mount", "sh", "-ec", script, "sh"]
    original = start_holder(rig, "start()", RANK, JOB, PRIVATE, TMPDIR=rig.folder)
    rig.dump(original)
    first = rig.copy_of(original, through=through)
    second = rig.spawn_snapctl("restore", "latest", through=through)
    assert second.wait() == REFUSED
    assert "/dev/gpusnap" in second.errors.whole()
    assert all(value(it, "all_reached()") for it in (rig.copy_of(original), first))


def test_a_port_moves_for_every_family_and_worker(rig):
    old, new = free_port(), free_port()
    shared = f"socket.create_server(('', {old}), reuse_port=True)"
    lines = [f"it = {shared}", f'worker = start_child("it = {shared}")']
    if socket.has_dualstack_ipv6():
        lines.append(f"v6 = socket.create_server(('::1', {old}), family=socket.AF_INET6)")
    program = start_holder(rig, "start()", RANK, JOB, "v6 = None", *lines)
    rig.dump(program, "--leave-running")
    for request, port in (f"{old}={new}", new), (f"{new}=0", None):
        copy = rig.copy_of(program, "--port", request)
        moved = int(copy.await_message(r"listens on 0.0.0.0:(\d+), in place of")[1])
        assert moved == (port or moved) != old
        assert value(copy, "ask(worker, 'it.getsockname()')[1]") == moved
        assert value(copy, "[it.getsockname()[1], (v6 or it).getsockname()[1]]") == [moved] * 2
        assert value(copy, f"{shared}.getsockname()[1]") == moved  # as a new worker would
        assert value(copy, f"tell(('127.0.0.1', {old}), '').getpeername()[1]") == moved
        rig.dump(copy, "--leave-running")


def test_a_public_listener_moves_only_when_asked_and_where_there_is_room(rig):
    port, path = free_port(), rig.folder / "api.sock"
    lines = f"it, api = listen({port}), at_path('api.sock')", "own = connected(listen())"
    outlasts_input = "import atexit, signal; stay = atexit.register(signal.pause)"
    program = start_holder(rig, "start()", JOB, *lines, outlasts_input)
    rig.dump(program, "--leave-running")
    assert_refused_by_all(rig, f"port {port} of", f"{path}, which is in use", "--port")

    def error(code, *requests):
        return rig.error(code, "restore", "latest", *(f"--port={it}" for it in requests))

    assert f"no listener on 1; it has {port}, {path}" in error(USAGE, "1=2")
    assert "twice" in error(USAGE, f"{port}=0", f"{port}=1")
    for bad in "80", "0=80", "80=65536", "80=/a", "/a=80", "a=b":
        assert "OLD=NEW" in error(USAGE, bad)
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        taken = other.getsockname()[1]
        assert f"to port {taken}, which is in use" in error(REFUSED, f"{port}={taken}", f"{path}=0")

    for target in rig.folder / "second.sock", 0:
        report = rig.restore("latest", "--port", f"{port}=0", "--port", f"{path}={target}")
        by_port, by_path = public_of(report)
        assert (by_port["was"], by_path["was"]) == (str(port), str(path))
        assert by_port["address"] == f"127.0.0.1:{by_port['port']}" != f"127.0.0.1:{port}"
        assert not os.path.samefile(by_path["address"], path)
        socket.create_connection(("127.0.0.1", by_port["port"])).close()
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(by_path["address"])
    assert value(program, "atexit.unregister(stay) or reaches(api, 'api.sock')")


@pytest.mark.parametrize("sign", ["waited on", "has a client"])
def test_a_port_that_outsiders_use_is_not_private(rig, sign):
    program = start_holder(rig, "start()", JOB, "it, other = connected(listen()), listen()")
    port = value(program, "it.getsockname()[1]")
    with socket.socket() as client:
        if sign == "has a client":
            client.connect(("127.0.0.1", port))
            value(program, "links.append(it.accept()[0])")
        rig.dump(program, "--leave-running", *(["--when-ready", port] * (sign == "waited on")))
    refusal = why_not(rig)
    assert f"port {port} of" in refusal and refusal.count("in use") == 1


def test_only_this_hosts_port_moves_and_the_kernel_does_not_give_it_out_again(rig):
    program = start_holder(rig, "start()", RANK, "it = bound('', 40000)", through=in_network(None))
    rig.dump(program)
    copy = rig.copy_of(program, "--port", "40000=8000", through=in_network("192.0.2.1"))
    value(copy, "os.system('ip address add 203.0.113.1/24 dev lo')")
    for host in "192.0.2.1", "203.0.113.2":  # the route to the second starts at another address
        assert value(copy, f"tell(({host!r}, 40000), '').getpeername()[1]") == 8000
    value(copy, "near = socket.socket(); near.setblocking(False)")
    value(copy, "near.connect_ex(('198.51.100.9', 40000))")
    assert f"096433C6:{40000:X}" in value(copy, "open('/proc/net/tcp').read()")
    value(copy, "open('/proc/sys/net/ipv4/ip_local_port_range', 'w').write('39999 40002')")
    assert 40000 not in value(copy, "[bound('').getsockname()[1] for _ in range(30)]")
