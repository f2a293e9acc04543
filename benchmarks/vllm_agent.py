"""vLLM as an ordinary user, dumped and restored through the agent, beside root's own restore."""

import shutil
import subprocess
from contextlib import closing
from pathlib import Path

from benchmarks import engines, vllm_restore
from benchmarks.bench import Bench, say_json
from benchmarks.gpusnap import Gpusnap
from benchmarks.processes import Job, Json

UID = 61000
RESTORES = 5


def make_user(bench: Bench) -> Gpusnap:
    """It has copies of gpusnap and of the compilers' caches. Python and vLLM must be readable."""
    home = bench.disk / "home"
    for folder in bench.disk, bench.tmpfs:
        folder.chmod(0o755)
    for name in "tools/snapctl/snapctl", "shim/libgpusnap.so":
        (home / name).parent.mkdir(parents=True)
        shutil.copy(bench.build / name, home / name)
    for name in vllm_restore.CACHE_VARIABLES:
        if (bench.disk / name).exists():
            shutil.copytree(bench.disk / name, home / name)
    subprocess.run(["chown", "-R", f"{UID}:{UID}", home], check=True)

    variables = [f"{name}={home / name}" for name in vllm_restore.CACHE_VARIABLES]
    variables += f"HOME={home}", "USER=user", f"GPUSNAP_AGENT={socket_of(bench)}"
    become = "setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"
    return Gpusnap(home, home / "store", [*become, "env", "-C", home, *variables])


def socket_of(bench: Bench) -> Path:
    return bench.tmpfs / "agent/socket"


def measure(bench: Bench, result: Json) -> None:
    """Both dump the same server, and their restores take turns."""
    user = make_user(bench)
    run = *user.through, user.program, "run", "--store", user.store
    with bench.empty_store() as root:
        options = "--socket", socket_of(bench), "--store", root.store.with_name("owners")
        with closing(Job([root.program, "agent", *options], bench.log("agent"), {})) as agent:
            bench.adopt(agent).await_output("Listening")
            with closing(vllm_restore.start(bench, "user", run, can_sleep=False)) as server:
                server.await_health()
                expected = server.answers()
                dump = user.snapctl("dump", server.pid, "--leave-running")
                result["user"] = {"dump": dump, "restores": []}
                result["root"] = {"dump": root.dump(server), "restores": []}
            for _ in range(RESTORES):
                for name, gpusnap in ("user", user), ("root", root):
                    copy = engines.try_copy(gpusnap.restored("latest"), server, expected)
                    result[name]["restores"].append(copy)
    say_json("through the agent", result)
