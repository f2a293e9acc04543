"""An ordinary user's shell on a host of its own, in which to type the guide's commands.

The host has its own ports, pids, /dev/shm, /home, /root and /var/lib, and has gpusnap installed in
its own /usr/local. So what is printed there does not depend on where the test runs.
"""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from e2e import sharing, tree
from e2e.agent.host import ALICE, SYSTEM_PYTHON, install
from e2e.program import PATIENCE_S, Lines, wait_until

STAND_INS = Path(__file__).with_name("stand_ins")
CRIU = shutil.which(os.environ.get("GPUSNAP_CRIU") or "criu")
PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
NAMESPACES = "unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child", "setsid"
BOOT = [
    "ip link set lo up",
    "mount -t tmpfs tmpfs /dev/shm",
    "echo 20000 >/proc/sys/kernel/ns_last_pid",  # five digits tell a pid from other numbers
]
AS_USER = f"setpriv --reuid={ALICE} --regid={ALICE} --clear-groups"
UNDER_SUDO = f"HOME=/root PATH={PATH} SUDO_USER=ada SUDO_UID={ALICE} SUDO_GID={ALICE}"


def write_script(path, command):
    path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o755)


def fill(folder):
    """Makes the host's files, and gives the mounts that put them in place."""
    prefix, home = folder / "usr/local", folder / "home/ada"
    for name in "usr/local", "home/ada", "root", "var/lib", "scripts":
        (folder / name).mkdir(parents=True)
    install(prefix)
    shutil.copytree(tree.SOURCE / "examples", home / "examples")
    shutil.copy(STAND_INS / "train.py", home)
    shutil.copy(STAND_INS / "vllm.py", prefix)
    shutil.copy(prefix / "holder.py", home)
    (home / "gpu.tmp").touch()
    for path in home, home / "gpu.tmp":
        os.chown(path, ALICE, ALICE)
    write_script(prefix / "bin/vllm", f"{SYSTEM_PYTHON} -S /usr/local/vllm.py")
    write_script(folder / "scripts/snapctl", f"{AS_USER} env PATH={PATH} snapctl")
    write_script(folder / "scripts/sudo", f"env {UNDER_SUDO}")

    mounts = []
    for name, program in ("criu", CRIU), ("rclone", sharing.RCLONE):
        if program:  # which may lie in one of the folders that are about to be hidden
            real = Path(program).resolve()
            (folder / name).mkdir()
            mounts.append((real.parent, folder / name))
            write_script(prefix / "bin" / name, folder / name / real.name)
    mounts += [(folder / name, f"/{name}") for name in ("usr/local", "home", "root", "var/lib")]
    return mounts


class Terminal:
    """The shell is root's, so that `sudo` needs no privilege. Its plain `snapctl` gives up root."""

    def __init__(self, folder, shared, has_agent, **variables):
        """`shared` is mounted at /mnt."""
        mounts = [*fill(folder), (shared, "/mnt")]
        self.home, self._screen, self._cleared = folder / "home/ada", folder / "screen", 0
        self._screen.touch()
        socket = folder / "agent/socket"
        environment = {
            "HOME": "/home/ada",
            "PATH": f"{folder}/scripts:{PATH}",
            "LD_LIBRARY_PATH": "/usr/local/lib",
            "SIMCUDA_DEVICE_FILE": "/home/ada/gpu.tmp",  # `run --restore` ignores such a name
            "GPUSNAP_AGENT": socket if has_agent else "none",
            **variables,
        }
        self._shell = subprocess.Popen(
            [*NAMESPACES, "bash"],
            env={name: str(value) for name, value in environment.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._statuses = Lines(self._shell.stdout)
        binds = [shlex.join(["mount", "--bind", *map(str, mount)]) for mount in mounts]
        assert self.type(" && ".join([*BOOT, *binds, "cd"])) == 0, self.output()
        if has_agent:
            self.type(f"(sudo snapctl agent &>{folder}/agent.log &)")
            wait_until(socket.exists, "the agent listens")

    def close(self):
        """The shell is pid 1, so all that it has started ends with it."""
        self._shell.stdin.close()
        try:
            self._shell.wait(PATIENCE_S)
        finally:
            self._shell.kill()

    def type(self, command):
        """Clears the screen, runs a command, and gives its exit status."""
        self._cleared = self._screen.stat().st_size
        line = f"{{ {command}\n}} </dev/null &>>{self._screen}; echo $?"
        print(line, file=self._shell.stdin, flush=True)
        status = self._statuses.take()
        assert status, f"`{command}` hangs:\n{self.output()}"
        return int(status)

    def output(self):
        return self._screen.read_bytes()[self._cleared :].decode()
