"""The agent opens, makes and replaces no file that its caller could not."""

import contextlib
import ctypes
import fcntl
import os
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from e2e.agent.host import ALICE, STAFF, SYSTEM_PYTHON
from e2e.agent.tricks import (
    HOLDINGS,
    after_mounting,
    assert_untouched,
    criu_after,
    dump_while_slipping_in,
    swap_for_link,
)
from e2e.holding import value
from e2e.program import wait_until
from e2e.rig import DONE, FAILED, REFUSED, RETRY, USAGE

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]


def test_a_file_of_a_group_that_the_caller_has_left_is_not_opened(host, vault):
    os.chown(vault / "secret", 0, STAFF)
    (vault / "secret").chmod(0o640)
    host.user(groups=[STAFF]).dump_of(f"held = open('{vault}/secret')")
    assert "secret" in host.user().error(REFUSED, "restore", "warm")


def test_a_copy_holds_nothing_that_its_caller_has_hidden_in_proc(host, alice):
    alice.dump_of("held = open('/proc/version')")
    assert value(alice.copy(), "held.read(5)") == "Linux"
    inside = host.user(within=after_mounting("mount --bind /dev/null /proc/version"))
    assert "hidden" in inside.error(REFUSED, "restore", "warm")


def test_criu_sends_no_datagram_to_a_path(alice):
    program = alice.hold(
        "ours, other = (socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in 'ab')",
        "ours.bind(os.path.abspath('box')); other.connect(os.path.abspath('box'))",
        "other.send(b'one')",
    )
    assert "datagram" in alice.error(RETRY, "dump", program.pid)
    assert value(program, "ours.recv(9).decode()") == "one"
    alice.dump(program)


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


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("self/pagemap", "pagemap"),
        *((it, "may not go") for it in ("self/cwd", "self/exe", "$$/fd/2")),
    ],
)
def test_a_file_that_only_criu_could_open_never_reaches_a_copy(host, alice, target, cause):
    """The last three are its image, a file that it has mapped, and its log."""
    box = alice.folder / "box"
    alice.dump_of("os.mkdir('box')", "held = os.open('box', os.O_RDONLY)")
    host.start_agent("--criu", criu_after(host, f"rmdir {box}; ln -s /proc/{target} {box}"))
    assert cause in alice.error(REFUSED, "restore", "warm")


def test_a_copy_gets_a_lease_only_on_a_file_of_its_users(host, alice, vault):
    """Whoever has one holds up all who open the file."""
    own, roots = alice.folder / "leased", vault / "public"
    roots.touch(0o644)
    alice.dump_of(
        "import fcntl; held = os.open('leased', os.O_CREAT, 0o644)",
        "fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_RDLCK)",
    )
    copy = alice.copy()
    assert value(copy, "fcntl.fcntl(held, fcntl.F_GETLEASE)") == fcntl.F_RDLCK
    copy.finish()
    swap_for_link(own, roots)
    assert "lease" in alice.error(REFUSED, "restore", "warm")


def test_criu_reads_no_file_that_is_slipped_into_a_frozen_program(host, alice, vault):
    keeper = alice.hold(f"fd = os.open('{vault}/secret', os.O_PATH)")
    link = f"/proc/{keeper.pid}/fd/{value(keeper, 'fd')}"
    (vault / "secret").unlink()
    result = dump_while_slipping_in(host, alice, f"libc.open(b'{link}', os.O_PATH)")
    assert result.returncode == FAILED and b"ghost file" in result.stderr
    assert alice.listed() == []


def test_a_file_that_is_sent_to_a_frozen_program_is_not_dumped(host, alice):
    """CRIU would open it with its capabilities, and it would be no descriptor of the copy's yet."""
    sending = "socket.send_fds(theirs, [b'a'], [fd := os.open(path, 0)]) + (os.close(fd) or 0)"
    making = "ours, theirs = socket.socketpair(); path = f'/proc/{os.getpid()}/pagemap'"
    result = dump_while_slipping_in(host, alice, sending, making)
    assert result.returncode == RETRY and b"yet to receive a file" in result.stderr
    assert alice.listed() == []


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


def test_a_dump_takes_no_memfd_of_another_users(alice):
    """CRIU would read all of it as root, and the dump is its owner's to read."""
    with open(os.memfd_create("roots"), "wb") as secret:
        os.fchmod(secret.fileno(), 0o600)
        with open(f"/proc/self/fd/{secret.fileno()}", "wb") as handle:
            program = alice.hold(pass_fds=[handle.fileno()])
    assert "memfd:roots" in alice.error(REFUSED, "dump", program.pid)
    assert alice.listed() == [] and value(program, "count()") == 1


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
    (host.folder / "edit.py").write_text(READ_ONLY)
    wrapper = criu_after(host, f"{SYSTEM_PYTHON} -S {host.folder}/edit.py")
    alice.dump_of(
        "fd = os.memfd_create('mine'); os.write(fd, b'mine')",
        "held = mmap.mmap(fd, 4, prot=mmap.PROT_READ)",
    )
    assert value(alice.copy(), "held[:].decode()") == "mine"
    host.start_agent("--criu", wrapper)
    assert "shared memory" in alice.run_snapctl("restore", "warm").stderr.decode()


def test_a_dump_includes_no_more_of_a_devices_configuration_than_the_caller_may_read(alice):
    """Only its start is for everyone, and the rest takes CAP_SYS_ADMIN."""
    path = next(Path("/sys/bus/pci/devices").glob("*/config"), None)
    if not path or ctypes.CDLL(None).prctl(23, 40) != 1:  # PR_CAPBSET_READ
        pytest.skip("this host has no PCI device, or no CAP_CHECKPOINT_RESTORE")
    complaint = alice.error(FAILED, "dump", alice.hold().pid, "--include", path.resolve())
    assert "cannot store" in complaint and alice.listed() == []


def test_a_dump_includes_no_link_of_a_process_that_the_caller_may_not_trace(host, alice):
    capable = host.user()
    capable.through += ["--inh-caps=+net_raw", "--ambient-caps=+net_raw"]
    other = capable.hold("held = os.open('private-name', os.O_CREAT)")
    fds = f"/proc/{other.pid}/fd"
    assert alice.run("readlink", f"{fds}/{value(other, 'held')}").returncode
    alice.run_snapctl("dump", alice.hold().pid, "--include", fds, "--compress", "none")
    assert not any(b"private-name" in it.read_bytes() for it in host.store_of().glob("packs/*"))


def test_criu_reads_no_named_file_that_the_program_could_only_name(host, alice, vault):
    """It would look for a build id in it."""
    secret = vault / "secret"
    os.utime(secret, (1, 2))
    result = dump_while_slipping_in(host, alice, f"libc.open(b'{secret}', os.O_PATH)")
    assert result.returncode == DONE and secret.stat().st_atime == 1


def test_a_program_that_holds_a_private_fuse_mount_is_refused_at_its_dump(host):
    """The kernel keeps out all but the mount's user, so this one needs no server."""
    if not Path("/dev/fuse").exists():
        pytest.skip("this host has no FUSE")
    (box := host.folder / "box").mkdir()
    options = f"fd=3,rootmode=40000,user_id={ALICE},group_id={ALICE}"
    mounting = after_mounting(f"mount -i -t fuse -o {options} own {box} 3<>/dev/fuse")
    program = host.user(within=mounting).hold(f"held = os.open('{box}', os.O_PATH)")
    complaint = host.user().error(REFUSED, "dump", program.pid)
    assert "allow_other" in complaint
    assert value(program, "count()") == 1


def test_the_worker_quotes_no_file_that_is_swapped_in_for_the_librarys(host, alice):
    """A lease holds the worker at one child, while the next swaps its descriptor."""
    device = host.folder / "nvidia0"
    os.mknod(device, stat.S_IFCHR | 0o444, os.makedev(1, 3))
    program = alice.hold(
        f"import fcntl, signal, time; held, slot = open('{device}'), os.open('.', 0)",
        "first = os.memfd_create('gpusnap-nvml'); os.write(first, b'own' * 99)",
        "leased = os.open(f'/proc/self/fd/{first}', 0); os.close(first)",
        "fcntl.fcntl(leased, fcntl.F_SETSIG, signal.SIGURG)",
        "fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_WRLCK)",
        "os.fork() or signal.pause()",
        "os.dup2(os.memfd_create('gpusnap-nvml'), slot)",
        "lease = lambda: time.sleep(0.005) or fcntl.fcntl(leased, fcntl.F_GETLEASE)",
        f"swap = lambda: os.dup2(os.open('/proc/{host.agent.pid}/maps', os.O_PATH), slot)",
        "release = lambda: fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_UNLCK)",
        "os.fork() or (list(iter(lease, fcntl.F_RDLCK)), swap(), release(), signal.pause())",
    )
    start = Path(f"/proc/{host.agent.pid}/maps").read_text().split()[0].split("-")[1]
    complaint = alice.error(REFUSED, "dump", program.pid)
    assert "ownown" in complaint and start not in complaint


@contextlib.contextmanager
def dump_held_up(host, user, program, *words):
    """Gives a dump and its worker's folder in /proc. It waits meanwhile, as for an earlier one."""

    def find():
        for pid in host.workers():
            with contextlib.suppress(OSError):  # one that served an earlier request
                found.extend(Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
        return found

    found, turn = [], os.open(f"/proc/{program.pid}/map_files", os.O_RDONLY)
    try:
        fcntl.flock(turn, fcntl.LOCK_EX)
        dump = user.spawn_snapctl("dump", program.pid, *words)
        wait_until(find, "the dump has a worker")
        yield dump, Path("/proc", found[0])
    finally:
        os.close(turn)


@pytest.mark.parametrize("way", ["include", "input"])
def test_a_dump_tells_nothing_of_the_workers_own_memory(host, alice, way):
    """The kernel lets any thread look into its own process, whatever its user."""
    program = alice.hold("os.mkdir('box'); record = os.memfd_create('gpusnap-start')")
    assert value(program, "count()") == 1
    box = alice.folder / "box"
    with dump_held_up(host, alice, program, "--include", box, "--compress=none") as (dump, worker):
        first_mapping = (worker / "maps").read_bytes().split()[0]
        if way == "include":
            swap_for_link(box, worker / "map_files")
        else:  # the digests of ever longer starts would give it away a byte at a time
            record = f'{{"inputs": {{"{worker}/maps": {{"kind": 9, "size": 4}}}}}}'
            value(program, f"os.write(record, b'{record}')")
    dump.wait()
    stored = b"".join(it.read_bytes() for it in host.store_of().glob("packs/*"))
    assert first_mapping not in stored
    assert b'"size":4,"digest":""' in stored if way == "input" else alice.listed() == []


@pytest.mark.skipif(not shutil.which("strace"), reason="it needs strace")
def test_a_socket_that_the_worker_has_no_room_to_look_at_does_not_pass(host, alice):
    program = alice.hold("held = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)")
    assert value(program, "count()") == 1
    with dump_held_up(host, alice, program) as (dump, worker):
        failing = "-etrace=pidfd_getfd", "-einject=pidfd_getfd:error=EMFILE", "-o/dev/null"
        tracer = subprocess.Popen(["strace", *failing, "-p", worker.name], stderr=subprocess.PIPE)
        attached = tracer.stderr.readline()
    with tracer:
        assert b"attached" in attached
        dump.wait()
    assert "cannot check the program" in dump.errors.whole() and alice.listed() == []
