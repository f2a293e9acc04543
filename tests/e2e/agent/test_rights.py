"""The agent gives nobody a right that they lacked."""

import ctypes
import fcntl
import os
import resource
import shutil
import socket
import stat
import sys
from pathlib import Path

import pytest

from e2e.agent.host import ALICE, BOB, STAFF, SYSTEM_PYTHON
from e2e.holding import value
from e2e.program import wait_until
from e2e.rig import DAMAGED, DONE, FAILED, MISSING, REFUSED, RETRY, USAGE

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]


def status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {key: text.split() for key, _, text in (line.partition(":") for line in lines)}


def after_mounting(script, *namespaces):
    return ["unshare", "--mount", *namespaces, "sh", "-c", f'{script} && exec "$@"', "sh"]


def swap_for_link(path, target):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    path.symlink_to(target)


@pytest.fixture
def vault(host):
    """A folder of root's that anyone may enter, with a file that only root may read."""
    folder = host.folder / "vault"
    folder.mkdir(0o755)
    (folder / "secret").write_text("root's own")
    (folder / "secret").chmod(0o600)
    return folder


def assert_untouched(vault):
    assert [(it.name, it.read_text()) for it in vault.iterdir()] == [("secret", "root's own")]


def test_one_owner_reaches_nothing_of_anothers(host, alice):
    host.stores.chmod(0o755)  # as an administrator may have made it
    bob = host.user(BOB)
    program = alice.hold()
    dump = alice.dump(program, "--tag", "warm", "--leave-running")["id"]

    assert "may not trace" in bob.error(REFUSED, "dump", program.pid)
    assert bob.listed() == []
    for command in "show", "restore", "forget":
        bob.error(MISSING, command, dump)
    assert bob.ask_agent({"command": "restore", "id": dump})["outcome"] == MISSING
    bob.ask_agent({"command": "forget", "id": dump})
    assert bob.run_snapctl("list", "--store", host.store_of(ALICE)).returncode != DONE
    sideways = f"use=os.listdir(os.open('../../user-{ALICE}/store', os.O_RDONLY, dir_fd=store))"
    assert bob.ask_agent({"command": "open"}, sideways)["used"] == "PermissionError"
    assert alice.listed() == [dump]
    assert value(program, "count()") == 1


def test_an_owner_can_read_a_dump_but_not_plant_or_alter_one(host, alice):
    dump = alice.dump_of()
    opening = "use=os.open('snapshots/{}.snapshot', {}, dir_fd=store) > 0"
    for name, flags, outcome in (
        (dump, "os.O_RDONLY", "True"),
        (dump, "os.O_WRONLY", "PermissionError"),
        ("0" * 16, "os.O_WRONLY | os.O_CREAT", "PermissionError"),
    ):
        assert alice.ask_agent({"command": "open"}, opening.format(name, flags))["used"] == outcome

    shutil.copytree(host.store_of(), alice.folder / "mine")
    assert "takes no --store" in alice.error(REFUSED, "restore", dump, "--store", "mine")
    alice.json("forget", dump)
    assert "takes no other" in alice.error(REFUSED, "restore", dump, GPUSNAP_STORE="mine")


def checksum(data):
    class Hash(ctypes.Structure):
        _fields_ = [("low", ctypes.c_uint64), ("high", ctypes.c_uint64)]

    function = ctypes.CDLL("libxxhash.so.0").XXH3_128bits
    function.restype = Hash
    return bytes(function(data, ctypes.c_size_t(len(data))))


def test_a_dump_whose_seal_is_broken_is_not_restored(host, alice):
    """Another seal stands in for a chunk that was forged under the same XXH3."""
    dump = alice.dump_of()
    path = host.store_of() / f"snapshots/{dump}.snapshot"
    body = path.read_bytes()[:-16]
    assert body[-72:-64] == bytes([28, 0, 0, 0, 64, 0, 0, 0])
    body = body[:-64] + b"0" * 64
    path.write_bytes(body + checksum(body))
    assert "sealed" in alice.error(DAMAGED, "restore", dump)


def test_nothing_that_steers_root_is_taken_from_a_caller(host, alice):
    program = alice.hold()
    marker = host.folder / "ran"
    script = alice.folder / "program"
    script.write_text(f"#!/bin/sh\ntouch {marker}\n")
    script.chmod(0o755)
    assert "--criu" in alice.error(REFUSED, "dump", program.pid, "--criu", script)
    assert "--from" in alice.error(REFUSED, "restore", "warm", "--from", alice.folder)
    for key in "store", "criu", "remote", "rclone":
        answer = alice.ask_agent({"command": "dump", "pid": program.pid, key: str(script)})
        assert answer["outcome"] == REFUSED and key in answer["error"]

    settings = {"GPUSNAP_CRIU": script, "GPUSNAP_RCLONE": script, "GPUSNAP_STORE": alice.folder}
    assert alice.json("dump", program.pid, **settings)["store"] == str(host.store_of())
    assert value(alice.copy("latest", **settings), "count()") == 1
    assert not marker.exists()


def test_a_request_is_bounded_and_comes_from_its_connection(alice):
    for request, how, outcome in (
        ({"command": "open"}, ["long"], USAGE),
        ({"command": "open"}, ["bare"], USAGE),
        ({"command": "open"}, ["parent"], REFUSED),
        ({"command": "prune"}, [], REFUSED),
        ({"command": "forget", "id": "../../../../etc/"}, [], USAGE),
        ({"command": "dump", "pid": 1, "timeout_ms": 1 << 40}, [], USAGE),
        ("[", [], REFUSED),
    ):
        assert alice.ask_agent(request, *how)["outcome"] == outcome, request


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


def test_a_file_of_a_group_that_the_caller_has_left_is_not_opened(host, vault):
    os.chown(vault / "secret", 0, STAFF)
    (vault / "secret").chmod(0o640)
    host.user(groups=[STAFF]).dump_of(f"held = open('{vault}/secret')")
    assert "secret" in host.user().error(REFUSED, "restore", "warm")


def after_python(*lines):
    """Runs the rest after these, which have the C library as `libc`."""
    start = "import ctypes, os, struct, sys", "libc = ctypes.CDLL(None)"
    end = "os.execvp(sys.argv[1], sys.argv[1:])"
    return [SYSTEM_PYTHON, "-S", "-c", "\n".join([*start, *lines, end])]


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
        threads = [*Path(f"/proc/{copy.pid}/task").glob("*/status")]
        assert len(threads) > 1
        assert all(f"Seccomp_filters:\t{count}\n" in each.read_text() for each in threads)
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


def test_a_copy_holds_nothing_that_its_caller_has_hidden_in_proc(host, alice):
    alice.dump_of("held = open('/proc/version')")
    assert value(alice.copy(), "held.read(5)") == "Linux"
    inside = host.user(within=after_mounting("mount --bind /dev/null /proc/version"))
    assert "hidden" in inside.error(REFUSED, "restore", "warm")


def test_no_copy_gets_a_devices_configuration(alice):
    """Whoever opens it with CAP_SYS_ADMIN may read all of it."""
    for path in Path("/sys/bus/pci/devices").glob("*/config"):
        program = alice.hold(f"held = open('{path}', 'rb')")
        assert "configuration" in alice.error(REFUSED, "dump", program.pid)
        return
    pytest.skip("this host has no PCI device")


def test_criu_sends_no_datagram_to_a_path(alice):
    program = alice.hold(
        "ours, other = (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in 'ab')",
        "ours.bind(os.path.abspath('box')); other.connect(os.path.abspath('box'))",
        "other.send(b'one')",
    )
    assert "datagram" in alice.error(RETRY, "dump", program.pid)
    assert value(program, "ours.recv(9).decode()") == "one"
    alice.dump(program)


def test_a_copy_lives_in_the_callers_container(host, alice):
    alice.dump_of()
    volume = host.folder / "volume"
    volume.mkdir()
    (volume / "hidden").touch()
    mounts = f"mount -t tmpfs -o ro none {volume} && mount --bind /dev/null /proc/version"
    namespaces = ["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    inside = host.user(within=after_mounting(f"{mounts} && hostname pod", *namespaces))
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


def test_a_container_runs_no_program_and_shows_no_file_of_the_hosts(host, vault):
    """CRIU runs iptables unless it finds its cache in /run, and /proc/self/root is the host's."""
    tools, marker = host.folder / "tools", host.folder / "ran"
    tools.mkdir()
    for name in "iptables", "ip6tables":
        (tools / name).write_text(f"#!/bin/sh\ntouch {marker}\n")
        (tools / name).chmod(0o755)
    (vault / "secret").chmod(0o644)
    mounts = f"mount --bind {tools} /usr/local/bin"
    inside = host.user(
        within=after_mounting(f"{mounts} && mount -t tmpfs a /run && mount -t tmpfs b {vault}")
    )
    program = inside.hold("os.mkdir('logs')", "log = open('logs/log', 'a')")
    inside.error(USAGE, "dump", program.pid, "--include", f"/proc/self/root{vault}/secret")
    inside.dump(program, "--tag", "warm")
    assert not marker.exists()

    vault.chmod(0o777)
    swap_for_link(inside.folder / "logs", f"/proc/self/root{vault}")
    assert inside.run_snapctl("restore", "warm").returncode != DONE
    assert_untouched(vault)


def test_a_dump_takes_no_file_that_the_caller_cannot_read(host, alice, vault):
    with open(vault / "secret", "r+") as secret:
        program = alice.hold(pass_fds=[secret.fileno()])
    assert "secret" in alice.error(REFUSED, "dump", program.pid)
    assert "secret" in alice.error(FAILED, "dump", alice.hold().pid, "--include", vault)
    assert alice.listed() == []


HOLDINGS = {
    "written": "held = open('box/secret', 'w+'); held.write('mine'); held.flush()",
    "log": "held = open('box/secret', 'a')",
    "output": "held = open('box/secret', 'w')",
    "mapped": "f = open('box/secret', 'w+'); f.truncate(9); held = mmap.mmap(f.fileno(), 9)",
    "new": "held = open('box/new', 'w+')",
    "fifo": "os.mkfifo('box/new'); held = os.open('box/new', os.O_RDWR)",
    "socket": "held = socket.create_server(os.path.abspath('box/new'), family=socket.AF_UNIX)",
    "deleted socket": "held = socket.create_server(os.path.abspath('box/secret'), "
    "family=socket.AF_UNIX); os.unlink('box/secret')",
}


@pytest.mark.parametrize("kind", HOLDINGS)
def test_a_folder_that_is_swapped_for_a_link_leads_nowhere(alice, vault, kind):
    alice.dump_of("os.mkdir('box')", HOLDINGS[kind])
    swap_for_link(alice.folder / "box", vault)
    assert alice.adopt_from(alice.run_snapctl("restore", "warm", "--json")) == 0
    assert_untouched(vault)


def test_criu_opens_a_folder_with_the_callers_rights(alice, vault):
    alice.dump_of("os.mkdir('box')", "held = os.open('box', os.O_RDONLY)")
    vault.chmod(0o711)
    swap_for_link(alice.folder / "box", vault)
    assert alice.adopt_from(alice.run_snapctl("restore", "warm", "--json")) == 0


@pytest.mark.parametrize(("name", "cause"), [("pagemap", "pagemap"), ("cwd", "cannot reach")])
def test_a_file_that_only_criu_could_open_never_reaches_a_copy(host, alice, name, cause):
    """Its path is swapped after snapctl has looked at it, and before CRIU opens it."""
    fifo, wrapper = alice.folder / "fifo", host.folder / "criu"
    criu = os.environ.get("GPUSNAP_CRIU", "criu")
    swap = f"ln -sf /proc/self/{name} {fifo}"
    alice.dump_of("os.mkdir('fifo')", "held = os.open('fifo', os.O_RDONLY)")
    wrapper.write_text(
        f'#!/bin/sh\n[ $# -lt 3 ] || {{ rmdir {fifo}; {swap}; }}\nexec {criu} "$@"\n'
    )
    wrapper.chmod(0o755)
    host.start_agent("--criu", wrapper)
    assert cause in alice.error(REFUSED, "restore", "warm")


def test_no_copy_gets_a_netlink_socket(host, alice):
    """One that CRIU has made keeps its CAP_NET_ADMIN, even if root took the dump."""
    program = alice.hold("held = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)")
    assert "netlink" in alice.error(REFUSED, "dump", program.pid)
    host.root.dump(program, "--tag", "warm", "--store", host.store_of())
    assert "netlink" in alice.error(REFUSED, "restore", "warm")


def test_privileged_sockets_are_neither_dumped_nor_made(host):
    raising = "import fcntl, socket; fcntl.ioctl(socket.socket(), 0x8914, b'lo'.ljust(16, b'\\0')"
    raising += " + bytes([1] + [0] * 23)); print('{}', flush=True); input()"  # SIOCSIFFLAGS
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
    wrapper, criu = host.folder / "criu", os.environ.get("GPUSNAP_CRIU", "criu")
    clearing = "dd if=/dev/zero of=$it bs=32 seek=$n count=1 conv=notrunc status=none"
    hiding = f"for it in /proc/self/fd/4/withheld-*; do for n in 0 2 33; do {clearing}; done; done"
    wrapper.write_text(f'#!/bin/sh\n[ $# -lt 3 ] || {hiding}\nexec {criu} "$@"\n')
    wrapper.chmod(0o755)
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


def test_root_dumps_a_users_threads_groups_and_zombies(host):
    user = host.user(groups=[STAFF, BOB])
    thread = "__import__('threading').Thread(target=__import__('time').sleep, args=[99]).start()"
    zombie = "os.waitid(os.P_PID, os.fork() or os._exit(7), os.WEXITED | os.WNOWAIT).si_pid"
    program = user.hold(f"child = {zombie}", thread)
    host.root.dump(program)
    copy = host.root.copy_of(program)
    assert value(copy, "os.getgroups(), os.waitpid(child, 0)[1] >> 8") == [[BOB, STAFF], 7]


def test_roots_restore_covers_no_file_that_the_user_could_only_read(host, alice, vault):
    program = alice.hold("os.mkdir('box')", HOLDINGS["mapped"])
    host.root.dump(program)
    vault.chmod(0o777)
    (vault / "secret").chmod(0o644)
    swap_for_link(alice.folder / "box", vault)
    with open(vault / "secret", "r+"):
        copy = host.root.copy_of(program)
    assert value(copy, f"open('{vault}/secret').read(), held[:].count(0)") == ["root's own", 9]


# A process that shares the program's descriptors leaves the tree. It adds one when snapctl has
# read `mine`, which is after its last look at them. If it is too late, the dump has nothing odd.
SHARER = """
mine = open('mine', 'w+'); mine.write('a'); mine.flush(); os.utime('mine', (0, 0))
libc, now = ctypes.PyDLL(None), __import__('time').time; end = now() + 60; os.remove('mine')
share = lambda: libc.syscall(56, 0x400 | 17, 0, 0, 0, 0)  # clone(CLONE_FILES | SIGCHLD)
wait = lambda: any(os.fstat(mine.fileno()).st_atime or now() > end for _ in iter(int, 1))
first = share(); first or share() or (wait(), {}); first or os._exit(0); os.waitpid(first, 0)
"""


def dump_while_slipping_in(user, opening):
    program = user.hold(*SHARER.format(opening).strip().splitlines())
    user.run_snapctl("dump", program.pid, "--leave-running")
    assert value(program, "count()") == 1


def test_criu_reads_no_file_that_is_slipped_into_a_frozen_program(host, alice, vault):
    secret = os.urandom(64)
    (vault / "secret").write_bytes(secret)
    keeper = alice.hold(f"fd = os.open('{vault}/secret', os.O_PATH)")
    link = f"/proc/{keeper.pid}/fd/{value(keeper, 'fd')}"
    (vault / "secret").unlink()
    dump_while_slipping_in(alice, f"libc.open(b'{link}', os.O_PATH)")
    assert not any(secret in it.read_bytes() for it in host.store_of().rglob("*") if it.is_file())


def test_no_copy_gets_a_fanotify_group_that_was_slipped_in(alice):
    """One that CRIU has made would tell whose each event is."""
    dump_while_slipping_in(alice, "libc.fanotify_init(0x200, 0)")  # FAN_REPORT_FID
    copy = alice.spawn_snapctl("restore", "latest", "--foreground")
    if pid := copy.await_message(r"as process (\d+)|snapctl: ")[1]:
        assert not any("fanotify" in os.readlink(it) for it in Path(f"/proc/{pid}/fd").iterdir())


def test_no_copy_gets_a_marked_socket_that_was_slipped_in(host, alice):
    marking = "import socket; it = socket.socket(); it.setsockopt(1, socket.SO_MARK, 1)"
    allowing = "ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1))"  # PR_SET_PTRACER, for Yama
    keeper = host.user(within=after_python(marking, "os.dup2(it.fileno(), 77)")).hold(allowing)
    taking = f"it := libc.syscall(438, fd := os.pidfd_open({keeper.pid}), 77, 0)"  # pidfd_getfd
    dump_while_slipping_in(alice, f"({taking}), os.close(fd), libc.dup2(it, 77)")
    copy = alice.spawn_snapctl("restore", "latest", "--foreground")
    if pid := copy.await_message(r"as process (\d+)|snapctl: ")[1]:
        assert not Path(f"/proc/{pid}/fd/77").is_symlink()


def test_the_worker_reads_nothing_through_a_descriptor_that_the_caller_could_not(host, alice):
    """The name is that of the library's own file, whose text a refusal quotes."""
    device = host.folder / "nvidia0"
    os.mknod(device, stat.S_IFCHR | 0o444, os.makedev(1, 3))
    forking = f"held = open('{device}'); os.fork() or __import__('signal').pause()"
    with open(os.memfd_create("gpusnap-nvml"), "wb", buffering=0) as secret:
        secret.write(b"root's own" * 100)
        os.fchmod(secret.fileno(), 0o600)
        handle = os.open(f"/proc/self/fd/{secret.fileno()}", os.O_PATH)
        program = alice.hold(forking, pass_fds=[handle])
        os.close(handle)
        assert b"root's own" not in alice.run_snapctl("dump", program.pid).stderr


def test_the_worker_locks_no_folder_that_the_caller_cannot_open(host, vault):
    vault.chmod(0o700)
    program = host.user(within=after_mounting(f"mount --bind {vault} /proc/$$/map_files")).hold()
    lock = os.open(vault, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    result = host.user().run_snapctl("dump", program.pid, "--timeout=1")
    os.close(lock)
    assert b"being dumped already" not in result.stderr


# Has the image say of each shared mapping without PROT_WRITE that its file is open only to read.
READ_ONLY = r"""
import glob, re
for path in glob.glob("/proc/self/fd/4/mm-*.img"):
    old = open(path, "rb").read()
    open(path, "wb").write(re.sub(rb"(?s)(\x28\x01\x30\x01\x38.{3,16}?\x50)\x02", rb"\1\0", old))
"""


def test_the_worker_fills_no_shared_memory_that_the_copy_may_only_read(host, alice):
    """The edit stands in for a mapping that was swapped after snapctl's last look at it."""
    wrapper, criu = host.folder / "criu", os.environ.get("GPUSNAP_CRIU", "criu")
    (host.folder / "edit.py").write_text(READ_ONLY)
    editing = f"{SYSTEM_PYTHON} -S {host.folder}/edit.py"
    wrapper.write_text(f'#!/bin/sh\n[ $# -lt 3 ] || {editing}\nexec {criu} "$@"\n')
    wrapper.chmod(0o755)
    alice.dump_of(
        "fd = os.memfd_create('mine'); os.write(fd, b'mine')",
        "held = mmap.mmap(fd, 4, prot=mmap.PROT_READ)",
    )
    assert value(alice.copy(), "held[:].decode()") == "mine"
    host.start_agent("--criu", wrapper)
    assert "shared memory" in alice.run_snapctl("restore", "warm").stderr.decode()
