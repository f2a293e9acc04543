"""Each kind of file and socket is carried, or is refused by name with the program running."""

import os
import shutil
import socket

import pytest

from e2e.dump.verdict import assert_refused_by_all, why_not
from e2e.holding import start_holder, value
from e2e.rig import REFUSED, RETRY

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]

PRELUDE = [
    "start()",
    "import fcntl, pty, select, signal, struct, threading",
    "libc = ctypes.CDLL(None)",
    "thread = threading.Thread(target=threading.Event().wait, daemon=True); thread.start()",
]

# How to come to hold it, and what is then true of it. The folder `gone` is deleted after the dump.
CARRIED = {
    "stat": ("os.open('/proc/self/stat', 0)", "int(os.pread(it, 9, 0).split()[0]) == os.getpid()"),
    "meminfo": ("os.open('/proc/meminfo', 0)", "b'MemTotal' in os.pread(it, 99, 0)"),
    "sysfs": ("os.open('/sys/devices/system/cpu/online', 0)", "os.pread(it, 1, 0) == b'0'"),
    "namespace": ("os.open('/proc/self/ns/net', 0)", "os.path.samefile(it, '/proc/self/ns/net')"),
    "pidfd": ("os.pidfd_open(os.getpid())", "signal.pidfd_send_signal(it, 0) is None"),
    "semaphore": (
        "os.eventfd(26, os.EFD_SEMAPHORE)",
        "{os.eventfd_read(it) for _ in range(26)} == {1}",
    ),
    "inotify": (
        "libc.inotify_init(); os.mkdir('gone/watched'); "
        "libc.inotify_add_watch(it, b'gone/watched', 256)",
        "os.mkdir('gone/watched/new') or b'new' in os.read(it, 99)",
    ),
    "fifo": (
        "os.mkfifo('gone/fifo') or os.open('gone/fifo', os.O_RDWR); os.write(it, b'ab')",
        "open('gone/fifo', 'wb', 0).write(b'c') and os.read(it, 9) == b'abc'",
    ),
    "deleted fifo": (
        "os.mkfifo('fifo') or os.open('fifo', os.O_RDWR); os.write(it, b'ab'); os.unlink('fifo')",
        "os.read(it, 9) == b'ab'",
    ),
    "memfd": ("os.memfd_create('x'); os.write(it, b'ab')", "os.pread(it, 9, 0) == b'ab'"),
    "nameless": (
        "os.open('gone', os.O_TMPFILE | os.O_RDWR); os.write(it, b'ab')",
        "os.pread(it, 9, 0) == b'ab'",
    ),
    "deleted": (
        "os.open('secret', os.O_CREAT | os.O_RDWR, 0o600); os.unlink('secret')",
        "os.stat(it).st_mode & 0o777 == 0o600",
    ),
    "link": (
        "os.symlink('x', 'gone/link') or os.open('gone/link', os.O_PATH | os.O_NOFOLLOW)",
        "os.readlink('', dir_fd=it) == 'x'",
    ),
    "sticky folder": (
        "os.mkdir('gone/open') or os.open('gone/open', 0); os.chmod(it, 0o3777)",
        "os.stat(it).st_mode & 0o7777 == 0o3777",
    ),
    "terminal": ("pty.openpty(); os.write(it[0], b'a\\n')", "os.read(it[1], 1) == b'a'"),
    "outer terminal": ("os.open(TERMINAL, os.O_RDWR | os.O_NOCTTY)", "os.read(it, 1) == b''"),
    "urandom": ("os.open('/dev/urandom', 0)", "len(os.read(it, 9)) == 9"),
    "udp": (
        "socket.socket(type=socket.SOCK_DGRAM); it.bind(('127.0.0.1', 0))",
        "it.sendto(b'a', it.getsockname()) and it.recv(9) == b'a'",
    ),
    "netlink": ("socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)", "it.bind((0, 1)) is None"),
    "bound path": (
        "socket.socket(socket.AF_UNIX); os.mkdir('gone/run'); "
        "it.bind(os.getcwd() + '/gone/run/it')",
        "it.listen() or socket.socket(socket.AF_UNIX).connect('gone/run/it') is None",
    ),
    "service": (
        "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); it.connect('lasting.log')",
        "it.send(b'line') == 4",
    ),
    "service that has gone": (
        "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); it.connect('gone/log')",
        "libc.send(it.fileno(), b'x', 1, 0) == -1",
    ),
}


def bind_datagram(path):
    bound = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    bound.bind(str(path))
    return bound


def test_what_is_carried(rig):
    (rig.folder / "gone").mkdir()
    ours, theirs = os.openpty()
    program = start_holder(rig, *PRELUDE, f"held, TERMINAL = {{}}, {os.ttyname(theirs)!r}")
    with bind_datagram(rig.folder / "lasting.log") as log:
        with bind_datagram(rig.folder / "gone/log"), open(ours), open(theirs):
            for name, (how, _) in CARRIED.items():
                value(program, f"it = {how}; held[{name!r}] = it")
            rig.dump(program)
        for _ in "first", "second":
            shutil.rmtree(rig.folder / "gone")
            assert all(dump["restorable"] for dump in rig.json("list"))
            copy = rig.copy_of(program)
            rig.dump(copy)
        copy = rig.copy_of(program)
        for name, (_, truth) in CARRIED.items():
            value(copy, f"it = held[{name!r}]")
            assert value(copy, truth), name
        assert log.recv(9) == b"line"


# How to come to hold it, a word of the refusal, and its exit code. Closing it is the remedy.
REFUSED_KINDS = [
    ("os.open(f'/proc/self/task/{thread.native_id}/stat', 0)", "about a thread", REFUSED),
    ("os.open(f'/proc/{os.getppid()}/stat', 0)", "outside the tree", REFUSED),
    ("os.pidfd_open(os.getppid())", "outside the tree", REFUSED),
    ("libc.fanotify_init(0, 0)", "fanotify", REFUSED),
    ("socket.socket(socket.AF_PACKET, socket.SOCK_RAW).detach()", "not an IP", REFUSED),
    ("os.eventfd(0); fcntl.fcntl(it, fcntl.F_SETOWN, os.getppid())", "F_SETOWN", REFUSED),
    (
        "libc.mq_open(name := b'/%d' % os.getpid(), os.O_CREAT, 0o600, None); libc.mq_unlink(name)",
        "message queue",
        REFUSED,
    ),
    (
        "(pair := socket.socketpair())[1].detach(); socket.send_fds(pair[0], [b'x'], [0])",
        "yet to receive a file",
        RETRY,
    ),
    (
        "socket.socket(socket.AF_NETLINK, socket.SOCK_RAW).detach(); "
        "os.write(it, struct.pack('IHHIIB3x', 20, 18, 0x301, 1, 0, 0))",
        "yet to read a netlink socket",
        RETRY,
    ),
]


def test_what_is_refused(rig):
    program = start_holder(rig, *PRELUDE)
    for number, (how, word, status) in enumerate(REFUSED_KINDS, 1):
        value(program, f"it = {how}")
        assert word in rig.error(status, "dump", program.pid), how
        assert value(program, "os.close(it) or count()") == number
    rig.dump(program)


@pytest.mark.parametrize(
    ("family", "joining"),
    [
        ("AF_INET", "0, socket.IP_ADD_MEMBERSHIP, bytes([239, 1, 2, 3, 127, 0, 0, 1])"),
        ("AF_INET6", "41, socket.IPV6_JOIN_GROUP, bytes([255, 2] + [9] * 14 + [1, 0, 0, 0])"),
    ],
)
def test_a_member_of_a_multicast_group_is_refused(rig, family, joining):
    if family == "AF_INET6" and not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    both = f"it, other = (socket.socket(socket.{family}, socket.SOCK_DGRAM) for _ in 'ab')"
    program = start_holder(rig, *PRELUDE, both, f"it.setsockopt({joining})", through=in_network())
    text = rig.error(REFUSED, "dump", program.pid)
    assert text.count("multicast group") == 1
    value(program, "it.close()")
    rig.dump(program)


def test_a_refusal_names_every_cause(rig):
    program = start_holder(rig, *PRELUDE, "os.pidfd_open(os.getppid()), os.chdir('/proc/self')")
    value(program, "child = start_child('ctypes.CDLL(None).unshare(0x40000000)')")
    text = rig.error(REFUSED, "dump", program.pid)
    assert all(word in text for word in ("pidfd", "leave that folder", "another net namespace"))


def test_a_watch_that_criu_cannot_find_again_is_refused(rig):
    script = (
        "mkdir top && mount -t tmpfs top top && cd top && mkdir l u w root l/conf && "
        'mount -t overlay -o lowerdir=l,upperdir=u,workdir=w overlay root && exec "$@"'
    )
    watch = "it = libc.inotify_init(); assert libc.inotify_add_watch(it, b'root/conf', 256) > 0"
    through = ["unshare", "--mount", "sh", "-c", script, "sh"]
    program = start_holder(rig, *PRELUDE, watch, through=through)
    assert "inotify watch" in rig.error(REFUSED, "dump", program.pid)
    value(program, "os.close(it)")
    rig.dump(program)


def test_a_watched_file_must_be_there_and_may_change(rig, lasting):
    path = lasting / "settings"
    path.touch()
    watch = f"it = libc.inotify_init(); libc.inotify_add_watch(it, b'{path}', 2)"
    program = start_holder(rig, *PRELUDE, watch)
    rig.dump(program)
    path.unlink()
    assert_refused_by_all(rig, f"{path} under an inotify watch")
    path.write_text("new")
    assert why_not(rig) is None
    copy = rig.copy_of(program)
    path.write_text("newer")
    assert value(copy, "len(os.read(it, 16))") == 16


def in_network(address=None, has_route=True):
    steps = ["ip link set lo up"]
    if address:
        steps += [f"ip address add {address} dev lo"]
    if address and has_route:
        steps += [f"ip route add 198.51.100.0/24 dev lo src {address}"]
    return ["unshare", "--net", "sh", "-ec", "; ".join([*steps, 'exec "$@"']), "sh"]


def test_sockets_on_the_old_hosts_address_move_to_the_new_ones(rig):
    sockets = [
        "tcp = socket.create_server(('192.0.2.1', 80))",
        "shared = socket.create_server(('192.0.2.1', 81), reuse_port=True)",
        "udp = socket.socket(type=socket.SOCK_DGRAM); udp.bind(('192.0.2.1', 82))",
        "local = socket.create_server(('127.0.0.1', 83))",
        "out = socket.socket(type=socket.SOCK_DGRAM); out.connect(('198.51.100.1', 84))",
        "every, twice = [tcp, shared, udp, out, local], tcp.dup()",
    ]
    program = start_holder(rig, "start()", *sockets, through=in_network("192.0.2.1"))
    rig.dump(program)
    for through, cause in [
        (in_network(), "192.0.2.1, the address of lo"),
        (
            in_network("192.0.2.2", has_route=False),
            "198.51.100.1, for which this host has no route",
        ),
    ]:
        for command in "doctor", "restore":
            refused = rig.spawn_snapctl(command, "latest", through=through)
            assert refused.wait() == REFUSED
            assert cause in refused.errors.whole()
    copy = rig.copy_of(program, through=in_network("192.0.2.2"))
    assert value(copy, "[it.getsockname()[0] for it in every]") == ["192.0.2.2"] * 4 + ["127.0.0.1"]
    assert value(copy, "socket.create_connection(('192.0.2.2', 80)) and bool(tcp.accept())")
    copy.finish()
    assert copy.errors.whole().count("sockets move to 192.0.2.2") == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("it = socket.socket(type=socket.SOCK_DGRAM); it.bind(('127.0.0.1', 0))", "of 127.0.0.1"),
        ("it = socket.create_server(f'\\0held{os.getpid()}', family=socket.AF_UNIX)", "@held"),
    ],
)
def test_an_address_that_is_in_use_is_named_by_all(rig, line, cause):
    program = start_holder(rig, "start()", line)
    rig.dump(program, "--leave-running")
    assert_refused_by_all(rig, cause, "in use")
    program.finish()
    assert why_not(rig) is None
