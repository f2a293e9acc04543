"""A job's sockets need no pause before a restore, and no particular address."""

import errno
import socket

import pytest

from e2e.dump.test_kinds import in_network
from e2e.dump.verdict import assert_refused_by_all, why_not
from e2e.holding import start_holder, value
from e2e.rig import RETRY

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]

OLD = "192.0.2.1"

# As NCCL does: no SO_REUSEADDR, a connection for each message, and addresses that it remembers.
RANK = """
def bound(host, port=0):
    it = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    it.bind((host, port))
    it.listen()
    return it

def take(listener):
    with listener.accept()[0] as far:
        return far.recv(9).decode()

def tell(address, message):
    near = socket.create_connection(tuple(address[:2]))
    near.sendall(message.encode())
    return near

def exchange(listener, address):
    with tell(address, "hello"):
        return take(listener)  # which closes first, so the listener's port lingers

def error_of(address):
    return socket.socket().connect_ex(address)
"""


@pytest.mark.parametrize(
    ("host", "reached_at"), [("127.0.0.1", "127.0.0.1"), ("::", "127.0.0.1"), ("::1", "::1")]
)
def test_closed_connections_keep_no_copy_from_its_port(rig, host, reached_at):
    if ":" in host and not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    lines = f"it = bound({host!r})", f"address = ({reached_at!r}, it.getsockname()[1])"
    program = start_holder(rig, "start()", RANK, *lines, "exchange(it, address)")
    address = tuple(value(program, "address"))
    with socket.create_connection(address):  # a client that outlasts the original
        value(program, "served = it.accept()")
        rig.dump(program)
        assert why_not(rig) is None
        for _ in range(2):
            copy = rig.copy_of(program)
            assert value(copy, "exchange(it, address)") == "hello"
            assert f"port {address[1]} of" in why_not(rig)
            copy.finish()


def test_ranks_reach_each_other_at_the_address_that_they_remember(rig):
    listen = f"it, store = bound({OLD!r}), bound('', 80)"
    child = f"child = start_child('start()', {RANK!r}, {listen!r})"
    peer = "peer = ask(child, 'it.getsockname()')"
    program = start_holder(rig, "start()", RANK, child, peer, through=in_network(OLD))
    rig.dump(program)
    for address, expected in ("192.0.2.2",) * 2, ("192.0.2.3",) * 2, (None, "127.0.2.3"):
        copy = rig.copy_of(program, through=in_network(address))
        assert value(copy, "tell(peer, 'rank') and ask(child, 'take(it)')") == "rank"
        assert value(copy, f"tell(({OLD!r}, 80), 'key') and ask(child, 'take(store)')") == "key"
        assert value(copy, f"bound({OLD!r}).getsockname()[0]") == expected
        # The old host's other services are not this one's.
        value(copy, "other = bound('', 81)")
        assert value(copy, f"error_of(({OLD!r}, 81))") == errno.ENETUNREACH
        assert value(copy, f"error_of(({OLD!r}, 50051))") == errno.ENETUNREACH
        value(copy, "other = bound('', 50051)")  # as for a new group
        assert value(copy, f"error_of(({OLD!r}, 50051))") == 0
        value(copy, "other.close()")
        rig.dump(copy)
        copy.wait()
        assert copy.errors.whole().count(f"move to {expected}") == 1


CLOSING_SENDER = "tell(address, 'sent').close()"
NO_LIBRARY = "cat = subprocess.Popen('cat', stdin=subprocess.PIPE, pass_fds=[it.fileno()], env={})"


@pytest.mark.parametrize(
    "sender", ["near = tell(address, 'sent')", CLOSING_SENDER, f"{NO_LIBRARY}; {CLOSING_SENDER}"]
)
def test_no_message_between_ranks_is_lost(rig, sender):
    lines = "it = bound('127.0.0.1')", "address = it.getsockname()", sender
    program = start_holder(rig, "start()", RANK, "other = bound('127.0.0.1')", *lines)
    assert "has yet to accept" in rig.error(RETRY, "dump", program.pid)
    value(program, "far = it.accept()[0]")
    rig.dump(program)
    assert value(rig.copy_of(program), "far.recv(9).decode()") == "sent"
    assert bool(why_not(rig)) == (NO_LIBRARY in sender)  # which would follow no move


def test_no_copy_carries_out_a_request_that_a_client_has_sent_and_closed(rig):
    program = start_holder(rig, "start()", "it = listen()")
    address = tuple(value(program, "it.getsockname()"))
    with socket.create_connection(address) as client:
        client.sendall(b"pay")
    value(program, "far = it.accept()[0]")
    rig.dump(program, "--when-ready", address[1])
    assert value(rig.copy_of(program), "far.recv(9).decode()") == ""


def test_a_connection_between_ranks_keeps_its_options(rig):
    options = [
        (socket.SOL_SOCKET, socket.SO_SNDBUF, 70000),
        (socket.SOL_SOCKET, socket.SO_RCVBUF, 50000),
        (socket.SOL_SOCKET, socket.SO_RCVLOWAT, 3),
        (socket.SOL_SOCKET, socket.SO_LINGER, bytes([1, 0, 0, 0, 5, 0, 0, 0])),
        (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 17),
        (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 9000),
    ]
    lines = "it = listen()", "near, far = tell(it.getsockname(), ''), it.accept()"
    program = start_holder(rig, "start()", RANK, *lines)
    read = f"[near.getsockopt(*option[:2], 8).hex() for option in {options}]"
    value(program, f"[near.setsockopt(*option) for option in {options}]")
    before = value(program, read)
    rig.dump(program)
    assert value(rig.copy_of(program), read) == before


def test_an_abstract_name_that_fills_its_address_is_carried_or_named(rig):
    name = "name = f'\\0rank{os.getpid()}'.ljust(108, '\\0')"
    bind = "it = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); it.bind(name)"
    program = start_holder(rig, "start()", name, bind)
    rig.dump(program, "--leave-running")
    assert_refused_by_all(rig, "@rank", "in use")
    program.finish()
    assert value(rig.copy_of(program), "it.sendto(b'x', name) and it.recv(1).decode()") == "x"
