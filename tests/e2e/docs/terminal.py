"""An ordinary user's shell on a host of its own, in which to type the guide's commands.

The host has its own ports, pids and /dev/shm. Its /home, /root, /mnt, /run and /var lie in a
folder, whose name is left out of the output.
"""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from e2e import sharing, tree
from e2e.agent.host import ALICE, SYSTEM_PYTHON, install
from e2e.program import Lines, wait_until

STAND_INS = Path(__file__).with_name("stand_ins")
NAMESPACES = "unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child", "setsid"
# Pids get five digits, which tells them from other numbers.
BOOT = (
    "ip link set lo up && mount -t tmpfs tmpfs /dev/shm && echo 20000 >/proc/sys/kernel/ns_last_pid"
)
AS_USER = f"setpriv --reuid={ALICE} --regid={ALICE} --clear-groups"
UNDER_SUDO = f"SUDO_USER=ada SUDO_UID={ALICE} SUDO_GID={ALICE}"


def write_script(path, command):
    path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o755)


class Terminal:
    """The shell itself is root's, so that `sudo` needs no privilege. Its `snapctl` gives up root.

    The hosts in one `site` folder share their /mnt.
    """

    def __init__(self, site, host, has_agent, **variables):
        folder = site / f"host-{host}"
        self.site, self.home = site, folder / "home/ada"
        prefix, scripts = folder / "usr", folder / "scripts"
        for each in prefix, scripts, folder / "root":
            each.mkdir(parents=True)
        install(prefix)
        shutil.copytree(STAND_INS, self.home)
        shutil.copytree(tree.SOURCE / "examples", self.home / "examples")
        shutil.move(prefix / "holder.py", self.home)
        os.chown(self.home, ALICE, ALICE)

        path = f"{prefix}/bin:{os.defpath}:/usr/sbin"
        write_script(scripts / "snapctl", f"{AS_USER} {prefix}/bin/snapctl")
        write_script(scripts / "sudo", f"env HOME={folder}/root PATH={path} {UNDER_SUDO}")
        write_script(scripts / "vllm", f"{SYSTEM_PYTHON} -S {self.home}/vllm.py")
        for name, program in ("criu", os.environ.get("GPUSNAP_CRIU")), ("rclone", sharing.RCLONE):
            if program:  # on PATH, so that no output has to name it
                write_script(prefix / "bin" / name, shlex.quote(os.path.abspath(program)))
        environment = {
            "HOME": self.home,
            "PATH": f"{scripts}:{path}",
            "LD_LIBRARY_PATH": prefix / "lib",
            "SIMCUDA_DEVICE_FILE": self.home / ".device",
            "GPUSNAP_AGENT": folder / "run/gpusnap-agent/socket" if has_agent else "none",
            "RCLONE_CONFIG": os.devnull,
            **variables,
        }
        self.screen = folder / "screen"
        self.screen.touch()
        self._cleared = 0
        self._shell = subprocess.Popen(
            [*NAMESPACES, "bash"],
            env={name: str(value) for name, value in environment.items()},
            cwd=self.home,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            umask=0o022,
        )
        self._statuses = Lines(self._shell.stdout)
        assert self.type(BOOT) == 0, self.output()
        if has_agent:
            agent = f"sudo snapctl agent --store {folder}/var/lib/gpusnap/agent"
            self.type(f"({agent} >{folder}/agent.log 2>&1 &)")
            wait_until(environment["GPUSNAP_AGENT"].exists, "the agent listens")

    def close(self):
        """The shell is pid 1, so all that it has started ends with it."""
        self._shell.stdin.close()
        try:
            self._shell.wait(5)
        except subprocess.TimeoutExpired:
            self._shell.kill()
            self._shell.wait()

    def type(self, command):
        """Clears the screen, runs a command, and gives its exit status."""
        self._cleared = self.screen.stat().st_size
        command = command.replace("/mnt/", f"{self.site}/mnt/")
        line = f"{{ {command}\n}} </dev/null &>>{self.screen}; echo $?"
        print(line, file=self._shell.stdin, flush=True)
        status = self._statuses.take()
        assert status, f"`{command}` hangs:\n{self.output()}"
        return int(status)

    def output(self):
        text = self.screen.read_bytes()[self._cleared :].decode()
        return re.sub(rf"{self.site}(/host-\w*)?", "", text)
