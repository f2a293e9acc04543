"""What the tests of rights have a user try."""

import os
import shutil
from pathlib import Path

from e2e.agent.host import SYSTEM_PYTHON
from e2e.holding import value


def after_mounting(script, *namespaces):
    return ["unshare", "--mount", *namespaces, "sh", "-c", f'{script} && exec "$@"', "sh"]


def after_python(*lines):
    """Runs the rest after these, which have the C library as `libc`."""
    start = "import ctypes, os, struct, sys", "libc = ctypes.CDLL(None)"
    end = "os.execvp(sys.argv[1], sys.argv[1:])"
    return [SYSTEM_PYTHON, "-S", "-c", "\n".join([*start, *lines, end])]


def swap_for_link(path, target):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    path.symlink_to(target)


def assert_untouched(vault):
    assert [(it.name, it.read_text()) for it in vault.iterdir()] == [("secret", "root's own")]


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


def criu_after(host, script, through=""):
    """A CRIU that runs the script just before a dump or a restore, when snapctl has prepared it."""
    wrapper, criu = host.folder / "criu", os.environ.get("GPUSNAP_CRIU", "criu")
    wrapper.write_text(
        f'#!/bin/sh\n[ $# -ge 3 ] || exec {criu} "$@"\n{script}\nexec {through} {criu} "$@"\n'
    )
    wrapper.chmod(0o755)
    return wrapper


# A process that shares the program's descriptors leaves the tree, and so is not frozen.
SHARER = """
libc = ctypes.PyDLL(None); sleep = __import__('time').sleep
share = lambda: libc.syscall(56, 0x400 | 17, 0, 0, 0, 0)  # clone(CLONE_FILES | SIGCHLD)
wait = lambda: any(sleep(0.005) or os.path.exists('go') for _ in range(12000))
slip = lambda: os.symlink('.', 'done') if wait() and ({}) >= 0 else os.symlink('/', 'done')
first = share(); first or share() or slip(); first or os._exit(0); os.waitpid(first, 0)
"""


def dump_while_slipping_in(host, user, opening, *lines, by_root=False, sharer=SHARER):
    """`opening` gives the program a descriptor after snapctl's last look at it."""
    relay = f"{SYSTEM_PYTHON} -S {Path(__file__).with_name('criu_relay.py')} {user.folder}"
    criu = criu_after(host, "", relay)
    program = user.hold(*lines, *sharer.format(opening).strip().splitlines())
    if not by_root:
        host.start_agent("--criu", criu)
    dumper = host.root if by_root else user
    result = dumper.run_snapctl("dump", program.pid, "--leave-running", GPUSNAP_CRIU=criu)
    assert os.readlink(user.folder / "done") == "."
    assert value(program, "count()") == 1
    criu_after(host, "")
    return result
