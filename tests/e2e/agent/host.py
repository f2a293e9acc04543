"""A host with an agent on a socket of its own, and users who are not root."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from e2e import tree
from e2e.holding import PYTHON
from e2e.program import PATIENCE_S
from e2e.rig import Rig

SYSTEM_PYTHON = "/usr/bin/python3"  # the tests' own may lie where only root can read
# A user sees all of its processes, so each of pytest's workers has users of its own.
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
ALICE, BOB, STAFF = (61001 + 3 * WORKER + i for i in range(3))


def install(prefix: Path) -> None:
    """Puts gpusnap, the driver and the test programs where any user can run them."""
    prefix.chmod(0o755)
    for folder in "bin", "lib":
        (prefix / folder).mkdir(0o755)
    shutil.copy(tree.RUNNER, prefix / "bin")
    shutil.copy(tree.SHIM, prefix / "lib")
    if tree.DRIVER == "simulated":
        for library in tree.SIMULATOR.glob("libcuda.so.*"):
            if library.is_file():
                shutil.copy(library, prefix / "lib", follow_symlinks=False)
    for program in "holder.py", "model_server.py":
        shutil.copy(tree.SOURCE / "tests/programs" / program, prefix)
    shutil.copy(Path(__file__).with_name("raw_caller.py"), prefix)


class User(Rig):
    """Runs everything as that user. `within` is what root runs first, such as `unshare`."""

    def __init__(self, host: "Host", uid: int, groups=(), within=()):
        folder = host.folder / f"home-{uid}"
        folder.mkdir(0o700, exist_ok=True)
        os.chown(folder, uid, uid)
        super().__init__(folder)
        self.prefix = host.prefix
        self.snapctl = host.prefix / "bin/snapctl"
        self.holder = [SYSTEM_PYTHON, "-S", str(host.prefix / "holder.py")]
        grouping = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
        self.through = [*map(str, within), "setpriv", f"--reuid={uid}", f"--regid={uid}", grouping]
        self.environment |= PYTHON | host.variables | {"HOME": str(folder), "PATH": os.defpath}
        self.environment["PATH"] += ":/usr/sbin"
        del self.environment["GPUSNAP_STORE"]
        self.environment.pop("GPUSNAP_CRIU", None)

    def spawn(self, name, *words, through=(), **options):
        options.setdefault("preload", [self.prefix / "lib" / tree.SHIM.name])
        return super().spawn(name, *words, through=[*self.through, *through], **options)

    def spawn_snapctl(self, *words, **options):
        return self.spawn(self.snapctl, *words, preload=(), **options)

    def run(self, *command, **variables):
        return subprocess.run(
            [*self.through, *map(str, command)],
            env=self.environment_with((), **variables),
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PATIENCE_S,
        )

    def run_snapctl(self, *words, **variables):
        return self.run(self.snapctl, *words, **variables)

    def hold(self, *lines, **options):
        return self.start(*self.holder, "start()", *lines, **options)

    def dump_of(self, *lines, tag="warm"):
        """Dumps a new holder, which has counted to 1."""
        program = self.hold("count()", *lines)
        report = self.dump(program, "--tag", tag)
        program.wait()
        return report["id"]

    def resumed(self, *words, **options):
        """A copy in the foreground, whose `pid` is the one to use outside."""
        copy = self.spawn_snapctl(*words, **options)
        copy.pid = int(copy.await_message(r"as process (\d+)")[1])
        return copy

    def copy(self, name="warm", *words, **options):
        return self.resumed("restore", name, "--foreground", *words, **options)

    def ask_agent(self, request, *how, through=()):
        """Sends what snapctl would not, and gives the answer."""
        text = request if isinstance(request, str) else json.dumps({"protocol": 1} | request)
        result = self.run(*through, SYSTEM_PYTHON, "-S", self.prefix / "raw_caller.py", text, *how)
        assert result.returncode == 0, result.stderr.decode()
        return json.loads(result.stdout)


class Host:
    def __init__(self, root: Rig, prefix: Path, folder: Path):
        folder.chmod(0o755)
        self.root, self.prefix, self.folder = root, prefix, folder
        self.stores = folder / "stores"
        self.variables = {"GPUSNAP_AGENT": str(folder / "run/socket")}
        if tree.DRIVER == "simulated":
            self.variables["LD_LIBRARY_PATH"] = str(prefix / "lib")
        self.users: list[User] = []

    def start_agent(self, *words, **options):
        self.agent = self.root.spawn_snapctl(
            "agent", "--store", self.stores, *words, **self.variables, **options
        )
        assert "Listening" in (self.agent.read_line() or self.agent.errors.whole())
        return self.agent

    def user(self, uid=ALICE, **options):
        self.users.append(User(self, uid, **options))
        return self.users[-1]

    def store_of(self, uid=ALICE):
        return self.stores / f"user-{uid}/store"

    def workers(self):
        pid = self.agent.pid
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
