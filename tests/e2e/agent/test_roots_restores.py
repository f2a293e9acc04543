"""Root's own dump and restore of a user's program give that user no file of root's."""

import fcntl
import os
import socket
from pathlib import Path

import pytest

from e2e.agent.host import ALICE, BOB, STAFF, SYSTEM_PYTHON, WORKER
from e2e.agent.tricks import (
    HOLDINGS,
    after_mounting,
    assert_untouched,
    criu_after,
    dump_while_slipping_in,
    swap_for_link,
)
from e2e.holding import PYTHON, value
from e2e.program import wait_until
from e2e.rig import DONE, REFUSED

pytestmark = [pytest.mark.criu, pytest.mark.driver_agnostic]


@pytest.fixture
def host(bare_host):
    return bare_host


def assert_refused(host, cause, **settings):
    result = host.root.run_snapctl("restore", "latest", "--json", **settings)
    host.root.adopt_from(result)
    assert result.returncode != DONE and cause in result.stderr.decode()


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


OPENED_BY_CRIU = {
    "folder": "held = os.open('box', os.O_RDONLY)",
    "working directory": "os.mkdir('box/inner'); os.chdir('box/inner')",
    "fifo": "os.mkfifo('box/secret'); held = os.open('box/secret', os.O_RDWR)",
    "deleted fifo": HOLDINGS["fifo"] + "; os.unlink('box/new')",
    "watch": "libc = ctypes.CDLL(None); libc.inotify_add_watch(libc.inotify_init(), b'box', 256)",
    "socket": HOLDINGS["socket"],
    "relative socket": "held = socket.create_server('box/new', family=socket.AF_UNIX)",
    "deleted socket": HOLDINGS["deleted socket"],
}


@pytest.mark.parametrize("kind", OPENED_BY_CRIU)
def test_a_link_that_is_swapped_in_during_a_restore_leads_nowhere(host, alice, vault, kind):
    host.root.dump(alice.hold("os.mkdir('box')", OPENED_BY_CRIU[kind]))
    (vault / "inner").mkdir()
    vault.chmod(0o700)
    before, box = vault.stat().st_mtime_ns, alice.folder / "box"
    criu = criu_after(host, f"rm -r {box}; ln -s {vault} {box}")
    assert_refused(host, "Permission denied", GPUSNAP_CRIU=criu)
    assert vault.stat().st_mtime_ns == before


def test_a_name_in_a_sticky_folder_that_root_has_since_taken_is_not_opened(host, alice):
    """As in the /tmp of another host."""
    shared = host.folder / "shared"
    shared.mkdir()
    shared.chmod(0o1777)
    host.root.dump(alice.hold(f"os.chdir('{shared}'); os.mkdir('box')", HOLDINGS["fifo"]))
    for path in shared / "box", shared / "box/new":
        os.chown(path, 0, 0)
        path.chmod(0o700)
    assert_refused(host, "Permission denied")


def test_root_watches_no_folder_that_the_user_could_only_enter(host, alice, vault):
    host.root.dump(alice.hold("os.mkdir('box')", OPENED_BY_CRIU["watch"]))
    vault.chmod(0o711)
    swap_for_link(alice.folder / "box", vault)
    assert_refused(host, "Permission denied")


def test_a_user_keeps_a_folder_of_roots_in_a_sticky_one_that_it_was_started_in(host):
    private = host.root.folder / "shared/private"
    private.mkdir(0o700, parents=True)
    private.parent.chmod(0o1777)
    program = host.user(within=["env", "--chdir", private]).hold()
    host.root.dump(program)
    assert value(host.root.copy_of(program), "os.getcwd()") == str(private)


def test_a_server_that_root_started_keeps_what_root_gave_it(host, alice, vault):
    vault.chmod(0o700)
    own = alice.folder / "own"
    program = host.root.start(
        *alice.holder,
        f"os.chdir('{vault}'); os.mkfifo('fifo', 0o600); fifo = os.open('fifo', os.O_RDWR)",
        "log, secret, folder = open('log', 'a'), open('secret'), os.open('.', os.O_RDONLY)",
        f"port = listen({900 + WORKER})",
        "bind = lambda path: socket.create_server(path, family=socket.AF_UNIX)",
        f"roots, own = bind('{vault}/socket'), bind('{own}')",
        f"os.chown('{own}', 0, {STAFF}); os.chmod('{own}', 0o660); start()",
        f"os.setgroups([]); os.setgid({ALICE}); os.setuid({ALICE})",
        **PYTHON,
    )
    host.root.dump(program)
    copy = host.root.copy_of(program)
    view = "os.getuid(), os.getcwd(), secret.read(), port.getsockname()[1], log.write('a')"
    assert value(copy, view) == [ALICE, str(vault), "root's own", 900 + WORKER, 1]
    assert (own.stat().st_uid, own.stat().st_gid, own.stat().st_mode & 0o777) == (0, STAFF, 0o660)
    for path in own, vault / "socket":
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(str(path))


def test_a_socket_that_root_has_bound_lets_its_user_bind_no_other(host, alice, vault):
    program = host.root.start(
        *alice.holder,
        "bind = lambda path: socket.create_server(path, family=socket.AF_UNIX)",
        f"roots = bind('{vault}/socket'); start()",
        f"os.setgroups([]); os.setgid({ALICE}); os.setuid({ALICE})",
        f"os.chdir('{alice.folder}'); os.mkdir('box'); os.chdir('box')",
        "own = bind('new'); os.chdir('/')",
        **PYTHON,
    )
    host.root.dump(program)
    box = alice.folder / "box"
    criu = criu_after(host, f"rm -r {box}; ln -s {vault} {box}")
    assert_refused(host, "Permission denied", GPUSNAP_CRIU=criu)
    assert not (vault / "new").exists()

    box.unlink()
    box.mkdir()
    os.chown(box, ALICE, ALICE)
    moving = "--port", f"{vault}/socket={vault}/moved"
    assert value(host.root.copy_of(program, *moving), "count()") == 1
    assert (vault / "moved").is_socket()


def test_a_log_that_root_shares_with_a_user_is_opened_as_that_user(host, alice, vault):
    """As with `sudo -u`, whose own process stays root's."""
    log = alice.folder / "log"
    program = host.root.start(
        *alice.holder,
        f"os.dup2(os.open('{log}', os.O_WRONLY | os.O_CREAT), 2)",
        f"worker = subprocess.Popen('cat', stdin=subprocess.PIPE, user={ALICE}, env={{}}); start()",
        "__import__('atexit').register(os.write, 2, b'at its end')",
        **PYTHON,
    )
    result = host.root.run_snapctl("dump", program.pid)
    if b"CAP_SYS_RESOURCE" in result.stderr:
        pytest.skip("a tree of several users takes CAP_SYS_RESOURCE")
    swap_for_link(log, vault / "secret")
    pid = host.root.adopt_from(host.root.run_snapctl("restore", "latest", "--json"))
    assert pid
    wait_until(lambda: not Path(f"/proc/{pid}").exists(), "the copy has ended")
    assert_untouched(vault)


def test_a_file_that_the_user_could_only_name_is_not_stored(host, alice, vault):
    """It would be put back through a file of the user's."""
    cache = alice.folder / ".cache"
    vault.rename(cache)
    host.root.dump(alice.hold("held = os.open('.cache/secret', os.O_PATH)"))
    (cache / "secret").unlink()
    assert_refused(host, "is missing")


def test_a_descriptor_that_is_slipped_in_makes_no_file_writable(host, alice, vault):
    mine = "open('mine', 'w').write(\"root's own\"); held = open('mine')"
    opening = "libc.open(b'mine', os.O_RDWR)"
    assert dump_while_slipping_in(host, alice, opening, mine, by_root=True).returncode == DONE
    (vault / "secret").chmod(0o644)
    swap_for_link(alice.folder / "mine", vault / "secret")
    assert_refused(host, "Permission denied")


# Once its mount has gone, a file's path is the one from that mount's top.
FALSE_PATHS = {
    "file": "os.makedirs(top + top); held = os.open(f'{top}{top}/new', os.O_RDWR | os.O_CREAT)",
    "socket": "held = socket.create_server(f'{top}/new', family=socket.AF_UNIX).detach()",
}


@pytest.mark.parametrize("kind", FALSE_PATHS)
def test_root_makes_nothing_at_a_path_from_the_users_own_mounts(host, alice, vault, kind):
    hiding = ["unshare", "--map-root-user", *after_mounting(f"mount -t tmpfs a {vault}")[1:]]
    if alice.run(*hiding, "true").returncode:
        pytest.skip("users have no namespaces of their own here")
    making = f"import os, socket; top = '{vault}'; {FALSE_PATHS[kind]}; "
    making += "socket.send_fds(socket.socket(fileno=0), [b'a'], [held]); os.read(0, 1)"
    command = [*hiding, SYSTEM_PYTHON, "-S", "-c", making]
    program = alice.hold(
        "ours, theirs = socket.socketpair()",
        f"maker = subprocess.Popen({command}, stdin=theirs, env={{}})",
        "held = socket.recv_fds(ours, 1, 1)[1]; ours.close(); maker.wait()",
    )
    host.root.dump(program)
    host.root.adopt_from(host.root.run_snapctl("restore", "latest", "--json"))
    assert_untouched(vault)


def test_root_takes_a_lease_only_on_a_file_of_the_programs_user(host, alice, vault):
    """Whoever has one holds up all who open the file."""
    own, roots = alice.folder / "leased", vault / "public"
    roots.touch(0o644)
    program = alice.hold(
        "import fcntl; held = os.open('leased', os.O_CREAT, 0o644)",
        "fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_RDLCK)",
    )
    os.chown(own, BOB, BOB)
    assert "lease" in host.root.error(REFUSED, "dump", program.pid)
    os.chown(own, ALICE, ALICE)
    host.root.dump(program)
    copy = host.root.copy_of(program)
    assert value(copy, "fcntl.fcntl(held, fcntl.F_GETLEASE)") == fcntl.F_RDLCK
    copy.finish()
    swap_for_link(own, roots)
    assert_refused(host, "lease")


def test_root_dumps_a_memfd_only_if_the_program_could_read_it(host, alice):
    with open(os.memfd_create("roots"), "wb", buffering=0) as secret:
        secret.write(b"root's own")
        os.fchmod(secret.fileno(), 0o600)
        link = f"/proc/self/fd/{secret.fileno()}"
        with open(link, "rb") as reader, open(link, "ab") as writer:
            readable, writable = reader.fileno(), writer.fileno()
            program = alice.hold(pass_fds=[readable, writable])
    host.root.dump(program)
    copy = host.root.copy_of(program)
    assert value(copy, f"os.read({readable}, 99).decode()") == "root's own"
    value(copy, f"os.close({readable})")
    assert "memfd:roots" in host.root.error(REFUSED, "dump", copy.pid)
