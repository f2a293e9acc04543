"""A dump or a copy gives a caller no other credentials, and no way out of its sandbox."""

import contextlib
import ctypes
import fcntl
import os
import resource
import socket
import stat
import sys
from pathlib import Path

import pytest

from e2e.agent.host import ALICE, BOB, STAFF, SYSTEM_PYTHON
from e2e.agent.tricks import (
    SHARER,
    after_mounting,
    after_python,
    criu_after,
    dump_while_slipping_in,
)
from e2e.holding import value
from e2e.program import wait_until
from e2e.rig import DONE, FAILED, REFUSED

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]


RAISING_LOOPBACK = (  # SIOCSIFFLAGS
    "import fcntl, socket; "
    "fcntl.ioctl(socket.socket(), 0x8914, b'lo'.ljust(16, b'\\0') + bytes([1] + [0] * 23))"
)


def status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {key: text.split() for key, _, text in (line.partition(":") for line in lines)}


def test_root_a_user_namespace_and_a_chroot_are_refused(host, alice):
    assert "uid 0" in host.user(0).ask_agent({"command": "open"})["error"]
    answer = alice.ask_agent({"command": "open"}, through=["unshare", "--user", "--mount"])
    assert "user namespace" in answer["error"]

    alice.dump_of()
    jail = host.folder / "jail"
    jail.mkdir()
    jailed = host.user(within=[*after_mounting(f"mount --rbind / {jail}"), "chroot", jail])
    assert "chroot" in jailed.error(REFUSED, "restore", "warm")


def test_only_what_the_caller_could_trace_is_dumped(host, alice):
    capable = ["--inh-caps=+net_raw", "--ambient-caps=+net_raw"]
    privileged = host.user()
    privileged.through += capable
    hidden = "ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)"  # PR_SET_DUMPABLE
    for program in (
        privileged.hold(),
        alice.hold(hidden),
        alice.hold(f"child = start_child({hidden!r})"),
    ):
        assert "may not trace" in alice.error(REFUSED, "dump", program.pid)
        assert value(program, "count()") == 1


def test_the_agent_takes_up_no_gpu_process_of_another_users(host, alice):
    """While a dump waits for its turn, such a process could leave the tree that is then checked."""
    drop = (
        f"os.setgroups([]); os.setgid({ALICE}); os.setuid({ALICE}); ctypes.CDLL(None).prctl(4, 1)"
    )
    program = host.root.start(*alice.holder, "child = start_child()", drop, "start()")
    turn = os.open(f"/proc/{program.pid}/map_files", os.O_RDONLY)
    fcntl.flock(turn, fcntl.LOCK_EX)
    result = alice.run_snapctl("dump", program.pid, "--timeout=0.2")
    os.close(turn)
    assert result.returncode == REFUSED and b"another user's" in result.stderr


def test_a_copy_has_the_callers_present_groups_limits_and_priorities(host):
    before = host.user(groups=[STAFF], within=["prlimit", "--nofile=4096", "nice", "-n", "-5"])
    before.dump_of()
    lower = ["prlimit", "--nofile=1024", "--msgqueue=99", "--nice=0", "nice", "-n", "7"]
    lower += ["choom", "-n", "500", "--"]
    now = host.user(within=[*lower, "taskset", "-c", min(os.sched_getaffinity(0))])
    now.through += ["--bounding-set=-all"]
    copy = now.copy()
    its = status(copy.pid)
    assert its["Uid"] == its["Gid"] == [str(ALICE)] * 4 and its["Groups"] == []
    assert {int(its[f"Cap{name}"][0], 16) for name in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {0}
    assert its["NoNewPrivs"] == ["1"]
    for limit, most in (resource.RLIMIT_NOFILE, 1024), (resource.RLIMIT_MSGQUEUE, 99):
        assert value(copy, f"__import__('resource').getrlimit({limit})[1]") == most
    assert os.getpriority(os.PRIO_PROCESS, copy.pid) == os.nice(0) + 7
    assert Path(f"/proc/{copy.pid}/oom_score_adj").read_text() == "500\n"
    assert len(os.sched_getaffinity(copy.pid)) == 1
    assert status(its["PPid"][0])["Uid"] == [str(ALICE)] * 4


def test_a_copy_has_the_callers_login_and_idle_scheduling(bare_host):
    """A process with no login may claim anyone's, which is whom the audit log then names."""
    login = Path("/proc/self/loginuid")
    if not login.exists():
        pytest.skip("this kernel lacks auditing")
    as_alice, as_bob = (after_python(f"open('{login}', 'w').write('{it}')") for it in (ALICE, BOB))
    bare_host.start_agent(through=as_bob)
    bare_host.user().dump_of()
    copy = bare_host.user(within=[*as_alice, "prlimit", "--nice=0", "chrt", "--idle", "0"]).copy()
    view = f"int(open('{login}').read()), os.sched_getscheduler(0)"
    assert value(copy, view) == [ALICE, os.SCHED_IDLE]


def test_what_a_copy_holds_counts_against_its_user_and_not_root(alice):
    """The kernel charges epoll watches and pipes the same way, but shows only this count."""
    alice.dump_of(
        "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [40]); libc = ctypes.CDLL(None)",
        "for _ in range(20): signal.raise_signal(40)",
        "timer = ctypes.c_long()",
        "for _ in range(20): assert libc.timer_create(0, None, ctypes.byref(timer)) == 0",
    )
    copy = alice.copy()
    assert int(status(copy.pid)["SigQ"][0].partition("/")[0]) >= 40


def filtered_by(tests, action):
    return after_python(
        f"rules = [(32, 0, 0, 0), *{tests}, (6, 0, 0, {action}), (6, 0, 0, 0x7fff0000)]",
        "text = ctypes.create_string_buffer(b''.join(struct.pack('HBBI', *it) for it in rules))",
        "program = struct.pack('HP', len(rules), ctypes.addressof(text))",
        "assert libc.prctl(22, 2, program, 0, 0) == 0",
    )


def filtered(call, action=0x50001):
    """Runs the rest under a seccomp filter that fails one system call."""
    return filtered_by([(21, 0, 1, call)], action)


def test_a_copy_is_never_free_of_the_callers_seccomp_filter(host, alice):
    sync, syncfs = 162, 306
    confined = host.user(within=filtered(sync))
    alice.dump_of(tag="free")
    confined.dump_of(tag="confined")
    other = host.user(within=filtered(syncfs))
    for user, tag, count in (
        (confined, "free", 1),
        (confined, "confined", 1),
        (other, "confined", 2),
    ):
        copy = user.copy(tag)
        counts = []
        for thread in Path(f"/proc/{copy.pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has ended
                counts += status(thread.name)["Seccomp_filters"]
        assert len(counts) > 1 and set(counts) == {str(count)}
        assert value(copy, f"ctypes.CDLL(None).syscall({sync})") == -1
    assert value(copy, f"ctypes.CDLL(None).syscall({syncfs}, 1)") == -1


def test_no_filter_is_lifted_for_a_caller_that_has_one(host, alice):
    sync, vmsplice, kill_process = 162, 278, 0x80000000
    program = host.user(within=filtered(vmsplice, kill_process)).hold()
    confined = host.user(within=filtered(sync))
    assert "forbids vmsplice" in confined.error(REFUSED, "dump", program.pid)
    assert value(program, "count()") == 1
    alice.dump(program)

    # The check lets this one by, since it goes by an argument. CRIU's code then runs into it.
    getitimer, real_time, argument = 36, 0, 16
    rules = [(21, 0, 3, getitimer), (32, 0, 0, argument), (21, 0, 1, real_time)]
    program = host.user(within=filtered_by(rules, 0x50001)).hold()
    confined.error(FAILED, "dump", program.pid)
    assert value(program, "count()") == 1


def test_a_copy_cannot_supervise_the_calls_that_its_caller_had_supervised(host, alice):
    sync, notify = 162, 0x7FC00000
    alice.dump_of()
    copy = host.user(within=filtered(sync, notify)).copy()
    for line in (
        f"rules = [(32, 0, 0, 0), (21, 0, 1, {sync}), (6, 0, 0, {notify}), (6, 0, 0, 0x7fff0000)]",
        "import select, struct, threading; libc = ctypes.CDLL(None)",
        "text = ctypes.create_string_buffer(b''.join(struct.pack('HBBI', *it) for it in rules))",
        "own = libc.syscall(317, 1, 8, struct.pack('HP', 4, ctypes.addressof(text)))",
        f"asker = threading.Thread(target=libc.syscall, args=[{sync}], daemon=True); asker.start()",
        "while asker.is_alive() and not select.select([own], [], [], 0.01)[0]: pass",
    ):
        value(copy, line)
    assert value(copy, "own > 0, asker.is_alive()") == [True, False]


def test_a_caller_under_landlock_is_refused(host, alice):
    create, restrict, make_block_device = 444, 446, 1 << 11
    if ctypes.CDLL(None).syscall(create, 0, 0, 1) < 0:
        pytest.skip("this kernel lacks Landlock")
    sandbox = after_python(
        f"ruleset = libc.syscall({create}, struct.pack('Q', {make_block_device}), 8, 0)",
        f"assert libc.syscall({restrict}, ruleset, 0) == 0",
    )
    dump, seeming_success = alice.dump_of(), 0x50000
    for within in sandbox, [*sandbox, *filtered(restrict, seeming_success)]:
        answer = host.user(within=within).ask_agent({"command": "restore", "id": dump})
        assert answer["outcome"] == REFUSED and "Landlock" in answer["error"]


def test_a_copy_has_none_of_the_agents_keys(bare_host):
    add_key, keyctl, join, search, session = 248, 250, 1, 10, "ctypes.c_long(-3)"
    if ctypes.CDLL(None).syscall(keyctl, 0, ctypes.c_long(-4), 1) < 0:
        pytest.skip("this kernel lacks keyrings")
    bare_host.start_agent(
        through=after_python(
            f"libc.syscall({keyctl}, {join}, None)",
            f"assert libc.syscall({add_key}, b'user', b'secret', b'x', 1, {session}) > 0",
        )
    )
    alice = bare_host.user()
    alice.dump_of()
    finding = f"ctypes.CDLL(None).syscall({keyctl}, {search}, {session}, b'user', b'secret', 0)"
    assert value(alice.copy(), finding) == -1


@pytest.mark.simulated
def test_no_memory_is_taken_on_a_gpu_that_the_caller_cannot_open(host, alice):
    alice.dump_of()
    listing = (
        "mount -t tmpfs a /proc/driver && for bus in $(seq 0 255); do "
        "printf '/proc/driver/nvidia/gpus/0000:%02x:00.0\\n' $bus; done | xargs mkdir -p && "
        "for gpu in /proc/driver/nvidia/gpus/*; do echo 'Device Minor: 7' >$gpu/information; done"
    )
    devices = host.folder / "dev"
    (devices / "shm").mkdir(parents=True)
    for name, minor in ("null", 3), ("zero", 5), ("urandom", 9), ("nvidia7", 3):
        os.mknod(devices / name, stat.S_IFCHR, os.makedev(1, minor))
        (devices / name).chmod(0o666)
    mounts = f"mount --bind /dev/shm {devices}/shm && mount --rbind {devices} /dev"
    inside = host.user(within=after_mounting(f"{listing} && {mounts}"))
    assert value(inside.copy(), "count()") == 2
    (devices / "nvidia7").chmod(0o660)
    assert "/dev/nvidia7" in inside.error(REFUSED, "restore", "warm")


def test_no_copy_gets_a_devices_configuration(alice):
    """Whoever opens it with CAP_SYS_ADMIN may read all of it."""
    for path in Path("/sys/bus/pci/devices").glob("*/config"):
        program = alice.hold(f"held = open('{path}', 'rb')")
        assert "configuration" in alice.error(REFUSED, "dump", program.pid)
        return
    pytest.skip("this host has no PCI device")


def test_a_copy_lives_in_the_callers_container(host, alice):
    alice.dump_of()
    volume = host.folder / "volume"
    volume.mkdir()
    (volume / "hidden").touch()
    mounts = f"mount -t tmpfs -o ro none {volume} && mount --bind /dev/null /proc/version"
    namespaces = ["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    inside = host.user(
        within=[
            *after_mounting(f"{mounts} && hostname pod", *namespaces),
            *after_python(RAISING_LOOPBACK),
        ]
    )
    copy = inside.copy()
    assert value(copy, f"os.listdir('{volume}'), open('/proc/version').read()") == [[], ""]
    assert value(copy, "socket.gethostname()") == "pod"
    assert value(copy, "os.readlink('/proc/self/ns/net')") != os.readlink("/proc/self/ns/net")
    assert value(copy, "count()") == 2


def test_a_copy_is_in_the_callers_control_group(host, alice):
    top = next(it for it in ("/sys/fs/cgroup/unified", "/sys/fs/cgroup") if os.path.isdir(it))
    own = Path("/proc/self/cgroup").read_text().split("0::")[1].strip()
    group = Path(f"{top}{own}/{host.folder.name}")
    alice.dump_of()
    group.mkdir()
    try:
        joining = ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh"]
        copy = host.user(within=joining).copy()
        members = (group / "cgroup.procs").read_text().split()
        copy.finish()
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text(), "the group is empty")
        group.rmdir()
    assert str(copy.pid) in members


def test_no_copy_gets_a_netlink_socket(host, alice):
    """One that CRIU has made keeps its CAP_NET_ADMIN, even if root took the dump."""
    program = alice.hold("held = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)")
    assert "netlink" in alice.error(REFUSED, "dump", program.pid)
    host.root.dump(program, "--tag", "warm", "--store", host.store_of())
    assert "netlink" in alice.error(REFUSED, "restore", "warm")


def test_privileged_sockets_are_neither_dumped_nor_made(host):
    raising = f"{RAISING_LOOPBACK}; print('{{}}', flush=True); input()"
    pod = host.root.start_plain(sys.executable, "-c", raising, through=["unshare", "--net"])
    entering = ["nsenter", f"--net=/proc/{pod.pid}/ns/net"]
    user = host.user(within=entering)
    for kind, making in {
        "raw": f"socket.socket({socket.AF_INET}, {socket.SOCK_RAW}, 253)",
        "privileged port": "socket.create_server(('', 80))",
        "privileged option": "socket.socket(); it.setsockopt(1, socket.SO_MARK, 1)",
    }.items():
        code = f"import os, socket, sys; it = {making}; it.set_inheritable(True); "
        giving = [SYSTEM_PYTHON, "-S", "-c", code + "os.execvp(sys.argv[1], sys.argv[1:])"]
        program = host.user(within=[*entering, *giving]).hold()
        assert kind in user.error(REFUSED, "dump", program.pid)
        program.finish()

    user.dump_of("server = socket.create_server(('', 8000))")
    assert "privileged" in user.error(REFUSED, "restore", "warm", "--port", "8000=80")


@pytest.mark.parametrize("by_root", [False, True])
def test_a_copy_has_no_tracer_rseq_area_or_handler_while_it_is_privileged(host, alice, by_root):
    """This CRIU's plugin is not told to give back the first two, or the handlers of two signals."""
    clearing = "dd if=/dev/zero of=$it bs=32 seek=$n count=1 conv=notrunc status=none"
    hiding = f"for it in /proc/self/fd/4/withheld-*; do for n in 0 2 33; do {clearing}; done; done"
    wrapper = criu_after(host, hiding)
    program = alice.hold(
        "libc, page = ctypes.CDLL(None), mmap.mmap(-1, 4096)",
        "area = ctypes.byref(ctypes.c_char.from_buffer(page))",
        "pool = __import__('concurrent.futures').futures.ThreadPoolExecutor(1)",
        "has_area = lambda: libc.syscall(334, area, 32, 0, 0) < 0",  # or it could take this one
        "assert has_area() and pool.submit(has_area).result()",
        "old = ctypes.create_string_buffer(32)",
        "actions = lambda: [(libc.syscall(13, n, 0, old, 8), old.raw) for n in range(1, 65)]",
        "__import__('signal').signal(64, print); before = actions()",
    )
    view = "libc.prctl(3), has_area(), pool.submit(has_area).result()"  # PR_GET_DUMPABLE
    view += ", [n + 1 for n, it in enumerate(actions()) if it != before[n]]"
    (host.root if by_root else alice).dump(program, "--tag", "warm")

    def copy(**settings):
        return host.root.copy_of(program, **settings) if by_root else alice.copy()

    assert value(copy(), view) == [1, True, True, []]
    if not by_root:
        host.start_agent("--criu", wrapper)
    assert value(copy(GPUSNAP_CRIU=wrapper), view) == [0, False, False, [2, 33]]


def test_no_copy_gets_a_fanotify_group_that_was_slipped_in(host, alice):
    """One that CRIU has made would tell whose each event is."""
    opening = "libc.fanotify_init(0x200, 0)"  # FAN_REPORT_FID
    assert dump_while_slipping_in(host, alice, opening).returncode == DONE
    assert "fanotify" in alice.error(REFUSED, "restore", "latest")


def test_a_process_that_criu_leaves_outside_the_copys_tree_is_checked_too(host, alice):
    """It is in its sibling's session, so CRIU makes it from a helper, which then ends."""
    *start, sharing = SHARER.strip().splitlines()
    lines = (
        *start,
        "ready, tell = os.pipe(); ending, alive = os.pipe()",
        "beside = lambda: libc.syscall(56, 0x8000 | 17, 0, 0, 0, 0)  # clone(CLONE_PARENT)",
        f"prepare = lambda: (exec({sharing!r}), os.write(tell, b'.'))",
        "linger = lambda: (os.read(ending, 1), os._exit(0))",
        "os.fork() or (os.close(alive), os.setsid(), beside() or prepare(), linger())",
        "os.read(ready, 1)",
    )
    netlink = "libc.socket(16, 3, 0)"
    assert dump_while_slipping_in(host, alice, netlink, sharer="\n".join(lines)).returncode == DONE
    assert "netlink" in alice.error(REFUSED, "restore", "latest")


def test_no_copy_gets_a_marked_socket_that_was_slipped_in(host, alice):
    marking = "import socket; it = socket.socket(); it.setsockopt(1, socket.SO_MARK, 1)"
    allowing = "ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1))"  # PR_SET_PTRACER, for Yama
    keeper = host.user(within=after_python(marking, "os.dup2(it.fileno(), 77)")).hold(allowing)
    taking = f"libc.syscall(438, fd := os.pidfd_open({keeper.pid}), 77, 0)"  # pidfd_getfd
    assert dump_while_slipping_in(host, alice, f"({taking}, os.close(fd))[0]").returncode == DONE
    assert "privileged option" in alice.error(REFUSED, "restore", "latest")


@pytest.mark.parametrize("by_root", [False, True])
def test_a_copys_sockets_show_their_peers_its_own_user_and_group(host, alice, by_root):
    program = alice.hold(
        "server = socket.create_server(os.path.abspath('box'), family=socket.AF_UNIX)",
        "connect = lambda: (it := socket.socket(socket.AF_UNIX), it.connect('box'))[0]",
        "pair, waiting = socket.socketpair(), connect()",
        "ids = lambda it: [*memoryview(it.getsockopt(1, socket.SO_PEERCRED, 12)).cast('I')[1:]]",
    )
    (host.root if by_root else alice).dump(program, "--tag", "warm")
    copy = host.root.copy_of(program) if by_root else alice.copy()
    assert value(copy, "[*map(ids, [*pair, server.accept()[0], connect()])]") == [[ALICE] * 2] * 4


def test_a_copy_takes_no_terminal_from_another_session(host):
    """The restorer's /dev/pts/0 is not the other end of the first terminal that its ptmx makes."""
    (host.folder / "pts").mkdir()
    mounting = "mount -t devpts -o newinstance,ptmxmode=666,mode=666 pts"
    own = f"{mounting} /dev/pts && mount --bind /dev/pts/ptmx /dev/ptmx"
    taking = (
        "os.getsid(0) == os.getpid() or os.setsid()",
        "master, other = os.openpty(); os.fchmod(other, 0o666)",
        "os.close(os.open(os.ttyname(other), os.O_RDWR)); os.close(other)",
    )
    host.user(within=after_mounting(own)).dump_of(*taking)
    theirs = host.user(BOB, within=after_mounting(own)).hold(*taking)
    terminal = "open('/proc/self/stat').read().rpartition(')')[2].split()[4] != '0'"
    assert value(theirs, terminal)
    entering = ["nsenter", f"--mount=/proc/{theirs.pid}/ns/mnt", "--wd=."]
    swapping = f"{mounting} {host.folder}/pts && mount --bind {host.folder}/pts/ptmx /dev/ptmx"
    inside = host.user(within=[*entering, *after_mounting(swapping)])
    result = inside.run_snapctl("restore", "warm", "--json")
    inside.adopt_from(result)
    assert value(theirs, terminal) and b"Can't set sid" in result.stderr


def test_a_copy_has_no_more_threads_than_the_caller_could_start(host, alice):
    thread = "__import__('threading').Thread(target=__import__('time').sleep, args=[99]).start()"
    alice.dump_of(f"for _ in range(40): {thread}")
    few, enough = (host.user(within=["prlimit", f"--nproc={count}"]) for count in (40, 70))
    assert "ulimit -u" in few.error(REFUSED, "restore", "warm")
    assert value(enough.copy(), "count()") == 2
    assert "ulimit -u" in enough.error(REFUSED, "restore", "warm")


def test_a_restore_leaves_the_callers_loopback_interface_down(host, alice):
    alice.dump_of()
    keeper = host.user(within=["unshare", "--net"]).hold()
    inside = host.user(within=["nsenter", f"--net=/proc/{keeper.pid}/ns/net"])
    inside.adopt_from(inside.run_snapctl("restore", "warm", "--json"))
    assert "127.0.0.1" not in Path(f"/proc/{keeper.pid}/net/fib_trie").read_text()


def test_no_copy_gets_a_kind_of_descriptor_that_the_agent_does_not_know(host, alice):
    """A namespace stands in for a BPF map, which only some builds of CRIU carry."""
    program = alice.hold("held = os.open('/proc/self/ns/uts', os.O_RDONLY)")
    assert "unknown kind" in alice.error(REFUSED, "dump", program.pid)
    host.root.dump(program, "--tag", "warm", "--store", host.store_of())
    assert "unknown kind" in alice.error(REFUSED, "restore", "warm")
