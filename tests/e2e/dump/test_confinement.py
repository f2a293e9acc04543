"""A copy is kept from what its original was kept from."""

import sys

import pytest

from e2e.holding import start_holder, value
from e2e.rig import REFUSED

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]

# As systemd's ProtectSystem=strict and a container runtime would have it.
SANDBOX = """
mount --bind /tmp /tmp && cd "$PWD" && mount --bind "$0/open" "$0/open"
mount --bind -o ro "$0/odd name" "$0/odd name"
mount --bind "$0/plain" "$0/plain" && mount -o remount,bind,noexec "$0/plain"
mount -t tmpfs -o ro mask "$0/secret"
mount --bind /dev/null /proc/version
mount -t tmpfs -o ro mask /proc/fs
mount --bind "$0/open/file" /proc/loadavg
mount --bind -o ro /proc/sys /proc/sys
mount -o remount,bind,ro /
exec "$@"
"""


def test_read_only_mounts_and_masks_stay(rig, lasting):
    for name in "open", "odd name", "plain", "secret":
        (lasting / name).mkdir()
        (lasting / name / "file").touch(0o755)
    program = start_holder(
        rig,
        "start()",
        f"os.chdir('{lasting}/odd name'); held = open('file')",
        through=["unshare", "--mount", "sh", "-ec", SANDBOX, lasting],
    )
    view = (
        "[os.access(path, os.W_OK) for path in ['.', f'/proc/self/fd/{held.fileno()}', '..', "
        "'../open', '../plain', '/proc/sys/kernel/hostname']], "
        "os.access('../plain/file', os.X_OK), "
        "open('/proc/version').read() + open('/proc/loadavg').read(), "
        "os.listdir('../secret'), os.listdir('/proc/fs')"
    )
    confined = [[False, False, False, True, True, False], False, "", [], []]
    assert value(program, view) == confined
    copy = program
    for _ in "first", "second":
        rig.dump(copy)
        copy = rig.copy_of(program)
        assert value(copy, view) == confined
    (lasting / "odd name/file").write_text("the host's own view is as it was")


# NVIDIA's container toolkit does the first in its legacy mode, and the last through CDI.
TOOLKIT = """
mount -t tmpfs tmpfs /proc/driver && mkdir "/proc/driver/$0"
mount --bind -o ro /proc/tty "/proc/driver/$0"
mount -t tmpfs tmpfs /mnt && echo "$0" >/mnt/params && mount --bind -o ro /mnt/params /proc/devices
exec "$@"
"""


def test_a_copy_sees_what_its_restorer_has_mounted_in_proc(rig):
    container = ["unshare", "--mount", "sh", "-ec", TOOLKIT]
    program = start_holder(rig, through=[*container, "old"])
    rig.dump(program)
    copy = rig.copy_of(program, through=[*container, "new"])
    assert value(copy, "os.listdir('/proc/driver'), open('/proc/devices').read()") == [
        ["new"],
        "new\n",
    ]
    assert value(copy, "os.listdir('/proc/driver/new') == os.listdir('/proc/tty')")
    assert not value(copy, "os.access('/proc/devices', os.W_OK)")


# Stacked, unbindable, over a process of the old namespace, and older than the mount that it is in.
ODD_MOUNTS = """
mount -t tmpfs tmpfs /mnt && cd /mnt && echo under >under && echo over >over && mkdir later
mount --bind under /proc/version && mount --bind over /proc/version
mount --bind over /proc/devices && mount --make-unbindable /proc/devices
mount --bind over /proc/1/comm
mount --bind /proc/sys /proc/sys && mount -o remount,bind,ro /proc/sys
mount -t tmpfs tmpfs later && touch later/file
mount -t tmpfs tmpfs /proc/driver && mkdir /proc/driver/gpus && mount --move later /proc/driver/gpus
mount --make-shared /proc/driver && cd "$OLDPWD" && exec "$@"
"""


def test_no_mount_in_the_restorers_proc_stops_a_restore(rig):
    program = start_holder(rig)
    rig.dump(program)
    copy = rig.copy_of(program, through=["unshare", "--mount", "sh", "-ec", ODD_MOUNTS, "sh"])
    assert value(copy, "open('/proc/version').read()") == "over\n"
    assert value(copy, "open('/proc/1/comm').read()") != "over\n"
    assert value(copy, "os.listdir('/proc/driver/gpus')") == ["file"]
    rig.dump(copy)
    assert value(rig.copy_of(program), "count()") == 1


def test_a_process_under_chroot_keeps_its_read_only_mounts(rig, lasting):
    for name in "jail/proc", "jail/tmp", "jail/open", "jail/tmp/closed":
        (lasting / name).mkdir(parents=True)
    script = """
    cd "$0/jail" && mount -B /proc proc && mount -B open open && mount -B tmp tmp
    mount -Br tmp/closed tmp/closed && mount -R "$0" "$0" && mount -o remount,bind,ro "$0"
    cd "$OLDPWD" && exec "$@"
    """
    through = ["unshare", "--mount", "sh", "-ec", script, lasting]
    program = start_holder(rig, "start()", f"os.chroot('{lasting}/jail')", through=through)
    view = "[os.access(path, os.W_OK) for path in ['/', '/open', '/tmp/closed']]"
    assert value(program, view) == [False, True, False]
    rig.dump(program)
    assert value(rig.copy_of(program), view) == [False, True, False]


# Runs a command under a seccomp filter by which mount_setattr, number 442, fails with ENOSYS.
OLD_KERNEL = """
import ctypes, os, struct, sys
steps = (0x20, 0, 0, 0), (0x15, 0, 1, 442), (6, 0, 0, 0x50026), (6, 0, 0, 0x7FFF0000)
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(code))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_a_kernel_that_could_not_confine_a_copy_takes_no_dump(rig):
    program = start_holder(rig)
    dump = rig.spawn_snapctl("dump", program.pid, through=[sys.executable, "-c", OLD_KERNEL])
    assert dump.wait() == REFUSED
    assert "Linux 5.12" in dump.errors.whole()
    assert value(program, "count()") == 1


def test_criu_runs_no_program_of_a_containers(rig, lasting):
    """It runs iptables unless it finds its cache in /run."""
    tools, marker = lasting / "tools", lasting / "ran"
    tools.mkdir()
    for name in "iptables", "ip6tables":
        (tools / name).write_text(f"#!/bin/sh\ntouch {marker}\n")
        (tools / name).chmod(0o755)
    mounts = f'mount --bind {tools} /usr/local/bin && mount -t tmpfs a /run && exec "$@"'
    program = start_holder(rig, through=["unshare", "--mount", "sh", "-c", mounts, "sh"])
    rig.dump(program)
    assert not marker.exists()
