"""deploy/kubernetes, under a real kubelet. The tests run in order, on one Deployment.

GPUSNAP_TEST_SCALINGS says how often it is scaled up and down.
"""

import contextlib
import functools
import hashlib
import http.client
import json
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from e2e import sharing, tree
from e2e.rig import MISSING

from . import images, kubernetes, toolkit
from .daemons import PATIENCE_S, Daemons, await_value, run, write
from .kubernetes import KUBECTL, get, kubectl

pytestmark = pytest.mark.timeout(1200)

ROUNDS = int(os.environ.get("GPUSNAP_TEST_SCALINGS") or 10)
ENGINE, TOOLS = "docker.io/vllm/vllm-openai", "registry.example.com/gpusnap:0.2.0"
STORES, REMOTE = Path("/var/lib/gpusnap/agent"), Path("/var/lib/remote")
MODELS, OTHERS = "models", "others"


@functools.cache
def engine_layers():
    files = {"/bin/vllm": images.HERE / "engine.py", "/opt/model": tree.SOURCE / "examples"}
    return [images.base_layer(), images.python_layer(), images.layer_of(files)]


def load_engine(tag, *layers):
    variables = "PATH=/bin", "NVIDIA_VISIBLE_DEVICES=one", *toolkit.VARIABLES
    images.load(f"{ENGINE}:{tag}", [*engine_layers(), *layers], Env=variables)


def load_tools(installed):
    files = {"/opt/gpusnap": installed, "/usr/local/bin/rclone": sharing.RCLONE}
    variables = (
        "PATH=/opt/gpusnap/bin:/usr/local/bin:/bin",
        "GPUSNAP_CRIU=/opt/gpusnap/criu/criu",
        *toolkit.VARIABLES,
    )
    images.load(TOOLS, [engine_layers()[0], images.layer_of(files)], Env=variables)


def admit(namespace):
    """Does what an administrator does for a new namespace."""
    kubectl("create", "namespace", namespace)
    kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(tree.SOURCE / "deploy/kubernetes/access", folder, dirs_exist_ok=True)
        run(
            "sed", "-i", f"s/^namespace: .*/namespace: {namespace}/", f"{folder}/kustomization.yaml"
        )
        kubectl("apply", "-k", folder)


def await_agent():
    kubectl("rollout", "status", "-n", "gpusnap", "daemonset/agent", "--timeout=2m")


def agent_pods():
    return get("pods", "-n", "gpusnap")["items"]


def listens(folder):
    with contextlib.suppress(OSError):
        return any(each.is_socket() for each in (folder / "fd").iterdir())


def replace_agent():
    old = agent_process()
    kubectl("rollout", "restart", "-n", "gpusnap", "daemonset/agent")
    await_value(lambda: not listens(old), "the old agent has been stopped")


def kill_agent():
    socket = Path("/run/gpusnap-agent/socket")
    old = socket.stat().st_ino
    os.kill(int(agent_process().name), signal.SIGKILL)
    await_value(lambda: socket.stat().st_ino != old, "the agent is back")


@pytest.fixture(scope="module", autouse=True)
def cluster(installed):
    daemons = Daemons()
    try:
        kubernetes.start(daemons, engine_layers()[0])
        load_engine("v0.26.0")
        load_tools(installed)
        REMOTE.mkdir()
        daemons.start(sharing.RCLONE, "serve", "webdav", REMOTE, f"--addr={kubernetes.ADDRESS}:80")
        kubectl("create", "namespace", "gpusnap")
        kubectl(
            *("create", "secret", "generic", "remote", "-n", "gpusnap"),
            "--from-literal=REMOTE=dav:dumps",
            "--from-literal=RCLONE_CONFIG_DAV_TYPE=webdav",
            f"--from-literal=RCLONE_CONFIG_DAV_URL=http://{kubernetes.ADDRESS}",
        )
        kubectl("apply", "-k", tree.SOURCE / "deploy/kubernetes/agent")
        admit(MODELS)
        await_agent()
        yield
    finally:
        print(kubectl("get", "pods", "-A"))
        for log in Path("/var/log/containers").iterdir():
            print(log.name, *log.read_text().splitlines()[-20:], sep="\n  ")
        daemons.close()


class Pod:
    def __init__(self, description):
        self.name, self.namespace = (description["metadata"][key] for key in ("name", "namespace"))
        self.address = description["status"]["podIP"]
        [self.status] = description["status"]["containerStatuses"]

    def ask(self, prompt):
        with contextlib.closing(http.client.HTTPConnection(self.address, 8000, 60)) as connection:
            connection.request("GET", f"/{prompt}")
            reply = json.load(connection.getresponse())
        assert reply["digest"] == right_digest(prompt)
        return reply

    def log(self):
        return kubectl("logs", "-n", self.namespace, self.name)

    def snapctl(self, *words):
        command = "exec", "-n", self.namespace, self.name, "--", "/gpusnap/bin/snapctl", *words
        return subprocess.run([*KUBECTL, *command], capture_output=True, text=True)

    def dumps(self):
        return [dump["id"] for dump in json.loads(self.snapctl("list", "--json").stdout)]

    def is_copy(self):
        log = self.log()
        assert ("Restored snapshot" in log) != ("loading" in log), log
        return "loading" not in log


def right_digest(prompt):
    """What the model of examples/serve_driver_api.py must say, worked out with no GPU."""
    digest = hashlib.sha256(prompt.encode())
    for _ in range(16):
        row = int(digest.hexdigest(), 16) % 2048
        digest.update(weights()[row * 4096 : (row + 1) * 4096])
    return digest.hexdigest()


@functools.cache
def weights():
    source = random.Random(0)
    return b"".join(source.randbytes(1 << 20) for _ in range(8))


def await_pods(count, namespace=MODELS):
    def ready():
        pods = get("pods", "-n", namespace)["items"]
        states = [each for pod in pods for each in pod["status"].get("containerStatuses", [])]
        assert not any(state["restartCount"] for state in states)
        stay = not any("deletionTimestamp" in pod["metadata"] for pod in pods)
        is_done = stay and len(pods) == count == sum(state["ready"] for state in states)
        return is_done and [[Pod(pod) for pod in pods]]

    return await_value(ready, f"{count} pods are ready")[0]


def scale(count, namespace=MODELS):
    kubectl("scale", "-n", namespace, "deployment/vllm", f"--replicas={count}")
    return await_pods(count, namespace)


def deploy(namespace):
    kubectl("apply", "-n", namespace, "-k", tree.SOURCE / "deploy/kubernetes/vllm")
    return await_pods(1, namespace)[0]


def processes():
    """Maps each live process's folder in /proc to its command line."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found[folder] = (folder / "cmdline").read_text().replace("\0", " ")
    return found


def agent_process():
    return min(
        (folder for folder, command in processes().items() if command.startswith("snapctl agent")),
        key=lambda folder: int(folder.name),
    )


def leftovers():
    """What there is on the node, and in the agent's container, that a pod could leave behind."""
    agent = agent_process()
    temporary = (
        "/dev/shm",
        "/var/tmp",
        f"{agent}/root/tmp",
        f"{agent}/root/var/tmp",
        f"{agent}/root/dev/shm",
    )
    return {
        "processes": sorted(command.split(" ")[0] for command in processes().values()),
        "mounts": [
            len((of / "mountinfo").read_text().splitlines()) for of in (Path("/proc/1"), agent)
        ],
        "cgroups": sum(1 for _ in os.walk("/sys/fs/cgroup")),
        "descriptors": len(os.listdir(agent / "fd")),
        "files": [sorted(os.listdir(folder)) for folder in temporary],
        "stores": sorted(str(path) for path in STORES.glob("*/*/**/*")),
    }


@contextlib.contextmanager
def leaving_nothing():
    scale(0)
    before = None
    while before != (now := leftovers()):  # until the last pod's parts have gone
        before = now
        time.sleep(2)
    yield
    scale(0)
    with contextlib.suppress(AssertionError):
        await_value(lambda: leftovers() == before, "the node is as it was")
    assert leftovers() == before


def await_push(namespace):
    await_value(lambda: list(REMOTE.glob(f"dumps/*{namespace}/snapshots/*")), "a dump is pushed")


@pytest.fixture(scope="module")
def first(cluster):
    """The first pod's reply."""
    pod = deploy(MODELS)
    assert not pod.is_copy()
    assert len(pod.dumps()) == 1
    await_push(MODELS)
    return pod.ask("first")


def assert_is_copy_of(first, pod):
    assert pod.is_copy()
    reply = pod.ask(pod.name)
    assert reply["start"] == first["start"]
    assert reply["host"] == pod.name
    assert f"asked {pod.name}" in pod.log()
    return reply


def test_a_deployment_scales_from_nothing_by_restores(first):
    with leaving_nothing():
        for round_ in range(ROUNDS):
            write(toolkit.HOST / "mode", "cdi" if round_ % 2 else "legacy")
            for pod in scale(3):
                reply = assert_is_copy_of(first, pod)
                assert reply["answered"] == 1
                assert reply["params"] == "ModifyDeviceFiles: 0\n"
                assert len(reply["gpus"]) == (0 if round_ % 2 else 1)
            scale(0)


def confinement(folder):
    names = "Uid", "Gid", "Groups", "Cap", "NoNewPrivs", "Seccomp:"
    status = [
        line for line in (folder / "status").read_text().splitlines() if line.startswith(names)
    ]
    namespaces = [os.readlink(folder / "ns" / kind) for kind in ("net", "uts", "ipc", "cgroup")]
    return status, namespaces, (folder / "cgroup").read_text(), (folder / "limits").read_text()


def test_a_copy_is_confined_as_its_pod_is(first):
    [pod] = scale(1)
    assert_is_copy_of(first, pod)
    [restorer] = [each for each, command in processes().items() if "/snapctl run" in command]
    copies = [
        each for each, command in processes().items() if command.startswith("/usr/bin/python3")
    ]
    assert pod.status["containerID"].split("/")[-1] in confinement(restorer)[2]
    assert [confinement(copy) for copy in copies] == [confinement(restorer)] * 2


def test_a_pod_cannot_have_more_of_the_node_than_the_socket(first):
    template = get("-n", MODELS, "deployment/vllm")["spec"]["template"]["spec"]
    claim = {"persistentVolumeClaim": {"claimName": "gpusnap-agent"}}
    for volume, complaint in (
        (claim, "needs readOnly"),
        ({"hostPath": {"path": "/run"}}, "hostPath"),
    ):
        volumes = [{"name": "agent", **volume}, *template["volumes"][1:]]
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "it"}}
        pod["spec"] = template | {"volumes": volumes}
        with pytest.raises(AssertionError, match=complaint):
            kubectl("create", "-n", MODELS, "--dry-run=server", "-f-", input=json.dumps(pod))


def hold_a_restore():
    """Starts a pod, and stops the CRIU that restores it. Gives the pod's name and that pid."""
    kubectl("scale", "-n", MODELS, "deployment/vllm", "--replicas=1")
    deadline = time.monotonic() + PATIENCE_S
    while not (criu := [each for each, command in processes().items() if " swrk " in command]):
        assert time.monotonic() < deadline, "no restore began"
    os.kill(int(criu[0].name), signal.SIGSTOP)
    [name] = [pod["metadata"]["name"] for pod in get("pods", "-n", MODELS)["items"]]
    assert "Restored" not in next(Path("/var/log/containers").glob(f"{name}_*_vllm-*")).read_text()
    return name, int(criu[0].name)


def test_a_pod_is_killed_in_the_middle_of_its_restore(first):
    with leaving_nothing():
        name, _ = hold_a_restore()
        kubectl("delete", "pod", "-n", MODELS, name, "--grace-period=1")
        assert_is_copy_of(first, *await_pods(1))


def test_a_pod_that_is_deleted_in_the_middle_of_its_restore_ends_by_itself(first):
    with leaving_nothing():
        name, criu = hold_a_restore()
        [restorer] = [each for each, command in processes().items() if "/snapctl run" in command]
        kubectl("delete", "pod", "-n", MODELS, name, "--grace-period=600", "--wait=false")
        term = f"ShdPnd:\t{1 << signal.SIGTERM - 1:016x}"
        await_value(lambda: term in (restorer / "status").read_text(), "it is signalled")
        os.kill(criu, signal.SIGCONT)
        assert_is_copy_of(first, *await_pods(1))


@pytest.mark.parametrize("end_agent", [replace_agent, kill_agent])
def test_copies_and_restores_outlast_the_agent(first, end_agent):
    scale(0)
    _, criu = hold_a_restore()
    end_agent()
    os.kill(criu, signal.SIGCONT)
    [pod] = await_pods(1)
    assert_is_copy_of(first, pod)
    await_value(lambda: len(agent_pods()) == 1, "only the new agent is left")
    end_agent()
    assert_is_copy_of(first, pod)
    for pod in scale(2):
        assert_is_copy_of(first, pod)


def test_a_node_with_an_empty_store_restores_from_the_remote(first):
    scale(0)
    [store] = STORES.glob(f"*{MODELS}")
    shutil.rmtree(store)
    for pod in scale(2):
        assert_is_copy_of(first, pod)


def test_another_namespace_sees_nothing(first):
    [own] = scale(1)
    [dump] = own.dumps()
    admit(OTHERS)
    stranger = deploy(OTHERS)
    assert not stranger.is_copy()
    assert stranger.ask("stranger")["start"] != first["start"]
    assert dump not in stranger.dumps()
    for command in "restore", "show", "forget":
        assert stranger.snapctl(command, dump).returncode == MISSING
    assert own.dumps() == [dump]
    await_push(OTHERS)
    scale(0, OTHERS)


def test_a_changed_image_starts_cold(first):
    scale(1)
    write("/var/tmp/notes", "which nothing names or reads")
    load_engine("next", images.layer_of({"/notes": "/var/tmp/notes"}))
    kubectl("set", "image", "-n", MODELS, "deployment/vllm", f"vllm={ENGINE}:next")
    kubectl("rollout", "status", "-n", MODELS, "deployment/vllm", "--timeout=2m")
    [pod] = await_pods(1)
    assert not pod.is_copy()
    second = pod.ask("second")
    assert second["start"] != first["start"]
    scale(0)
    assert_is_copy_of(second, *scale(1))

    # And so does one that keeps its name, if the program differs.
    scale(0)
    write("/var/tmp/notes", (images.HERE / "engine.py").read_text() + "# newer\n")
    os.chmod("/var/tmp/notes", 0o755)
    load_engine("next", images.layer_of({"/bin/vllm": "/var/tmp/notes"}))
    assert not scale(1)[0].is_copy()


def test_a_job_goes_on_from_where_its_pod_was_deleted(first):
    scale(0)
    pod = get("-n", MODELS, "deployment/vllm")["spec"]["template"]["spec"]
    [container] = pod["containers"]
    for key in "args", "startupProbe", "readinessProbe", "livenessProbe":
        del container[key]
    job = "--restore=job", "--on-signal=dump-exit", "--signal=TERM"
    container["command"] = ["/gpusnap/bin/snapctl", "run", *job, "vllm"]
    container["image"] = f"{ENGINE}:v0.26.0"
    container["readinessProbe"] = {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1}
    template = {"spec": pod | {"restartPolicy": "Never"}}
    manifest = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}}
    manifest["spec"] = {"template": template, "podReplacementPolicy": "Failed"}
    kubectl("create", "-n", MODELS, "-f-", input=json.dumps(manifest))
    for count in 1, 2:
        [pod] = await_pods(1)
        assert pod.ask("step")["answered"] == count
        kubectl("delete", "pod", "-n", MODELS, pod.name)
    assert await_pods(1)[0].ask("step")["answered"] == 3
    kubectl("delete", "job", "-n", MODELS, "job")
