"""Callers in containers and pods."""

import os
import subprocess
from pathlib import Path

import pytest

from e2e.agent.host import ALICE, BOB
from e2e.holding import value
from e2e.program import wait_until
from e2e.rig import MISSING, REFUSED, RETRY
from e2e.seaweed import free_ports

pytestmark = [pytest.mark.criu, pytest.mark.simulated]


def test_pid_1_is_dumped_from_within_its_container(host, alice):
    container = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "setsid"
    program = host.user(within=container).hold("count()")
    pid = Path(f"/proc/{program.pid}/task/{program.pid}/children").read_text().strip()
    beside = host.user(within=["nsenter", "--target", pid, "--pid", "--mount"])
    beside.json("dump", 1, "--tag=warm", "--leave-running")
    view = "os.getpid(), os.readlink('/proc/self'), os.getuid(), count()"
    for each in program, alice.copy():
        assert value(each, view) == [1, "1", ALICE, 2]
        assert value(each, "ctypes.CDLL(None).prctl(3)") == 1  # PR_GET_DUMPABLE

    # A link to CRIU's descriptor of a /proc in which nothing is hidden, made as CRIU starts.
    value(program, "os.mkdir('box'); held = os.open('box', os.O_RDONLY)")
    beside.json("dump", 1, "--tag=warm", "--leave-running")
    box, wrapper = alice.folder / "box", host.folder / "criu"
    swap = f"rmdir {box}; ln -s /proc/self/fd/124 {box}"
    criu = os.environ.get("GPUSNAP_CRIU", "criu")
    wrapper.write_text(f'#!/bin/sh\n[ $# -lt 3 ] || {{ {swap}; }}\nexec {criu} "$@"\n')
    wrapper.chmod(0o755)
    host.start_agent("--criu", wrapper)
    assert "may not go" in alice.error(REFUSED, "restore", "warm")


@pytest.fixture
def cgroups(bare_host):
    """A cgroup for the test to make others in."""
    top = next(it for it in ("/sys/fs/cgroup/unified", "/sys/fs/cgroup") if os.path.isdir(it))
    own = Path("/proc/self/cgroup").read_text().split("0::")[1].strip()
    folder = Path(f"{top}{own}/{bare_host.folder.name}")
    folder.mkdir()
    yield folder
    for user in bare_host.users:
        user.close()
    removal = ["find", folder, "-depth", "-type", "d", "-delete"]
    wait_until(lambda: subprocess.run(removal).returncode == 0, "its cgroups are empty")


def test_a_pod_belongs_to_the_namespace_that_the_kubelet_names(bare_host, cgroups):
    logs = bare_host.folder / "log/containers"
    logs.mkdir(parents=True)
    mounting = f'mount --bind {logs.parent} /var/log && exec "$@"'
    bare_host.start_agent(through=["unshare", "--mount", "sh", "-c", mounting, "sh"])

    def member_of(path, uid=ALICE):
        (cgroups / path).mkdir(parents=True)
        joining = f'echo $$ > {cgroups / path}/cgroup.procs && exec "$@"'
        return bare_host.user(uid, within=["sh", "-c", joining, "sh"])

    ours, also_ours, theirs, unknown = (digit * 64 for digit in "123a")
    for container, namespace in (ours, "models"), (also_ours, "models"), (theirs, "others"):
        (logs / f"a-pod_{namespace}_server-{container}.log").touch()
    dump = member_of(f"kubepods/besteffort/pod12-34/{ours}").dump_of()

    by_systemd = f"kubepods.slice/kubepods-pod12_34.slice/cri-containerd-{also_ours}.scope"
    assert member_of(by_systemd, BOB).listed() == [dump]
    for stranger in bare_host.user(), member_of(f"kubepods/pod56/{theirs}/kubepods/{ours}"):
        assert stranger.listed() == []
        stranger.error(MISSING, "restore", dump)
    unnamed = member_of(f"kubepods/pod78/{unknown}")
    assert "namespace" in unnamed.error(RETRY, "restore", dump, "--timeout=0.1")
    delegated = member_of(f"user.slice/kubepods/{ours}")
    os.chown(cgroups / f"user.slice/kubepods/{ours}", ALICE, ALICE)
    assert "cgroup" in delegated.error(REFUSED, "restore", dump)
    os.chown(cgroups / f"user.slice/kubepods/{ours}", 0, 0)
    os.chown(cgroups / "user.slice", ALICE, ALICE)
    assert "cgroup" in delegated.error(REFUSED, "restore", dump)


def test_a_server_whose_agent_is_down_starts_cold_and_passes_its_probe(bare_host):
    alice, [port] = bare_host.user(), free_ports(1)
    options = "--restore=it", f"--when-ready={port}", "--timeout=0.2"
    lines = "start()", f"listener = listen({port})"
    program = alice.spawn_snapctl("run", *options, *alice.holder, *lines)
    program.read_reply()
    assert alice.state(program) == "running"
    program.await_message("without a dump: cannot reach the agent")
