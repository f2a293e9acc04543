"""A Kubernetes of one node."""

import json
import shutil
import socket
from pathlib import Path

from e2e import tree

from . import images, toolkit
from .daemons import Daemons, run, succeeds, write

ADDRESS = "10.88.0.1"
ETC = Path("/etc/kubernetes")
KUBECTL = "kubectl", f"--kubeconfig={ETC}/config", "--cache-dir=/run/kubectl"

CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "test.invalid/pause:1"
  restrict_oom_score_adj = true
  disable_apparmor = true
  cni = {bin_dir = "/usr/lib/cni", conf_dir = "/etc/cni/net.d"}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
  runc = {runtime_type = "io.containerd.runc.v2"}
  nvidia = {runtime_type = "io.containerd.runc.v2", base_runtime_spec = "/etc/nvidia.json"}
"""
NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "type": "bridge",
    "bridge": "pods",
    "ipMasq": False,
    "ipam": {"type": "host-local", "subnet": "10.88.0.0/16", "gateway": ADDRESS},
}
KUBECONFIG = {
    "apiVersion": "v1",
    "kind": "Config",
    "clusters": [
        {
            "name": "it",
            "cluster": {"server": f"https://{ADDRESS}:6443", "insecure-skip-tls-verify": True},
        }
    ],
    "users": [{"name": "it", "user": {"token": "test"}}],
    "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
    "current-context": "it",
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "failSwapOn": False,
    "evictionHard": {"memory.available": "1Mi"},
    # These keep it from what is not its own.
    "featureGates": {"KubeletInUserNamespace": True},
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "volumePluginDir": "/var/lib/kubelet/volume-plugins",
}
RUNTIME_CLASS = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "nvidia"},
    "handler": "nvidia",
}


def kubectl(*words, **options):
    return run(*KUBECTL, *words, **options)


def get(*words):
    return json.loads(kubectl("get", "-o", "json", *words))


def install_toolkit():
    toolkit.HOST.mkdir()
    shutil.copy((tree.SIMULATOR / "libcuda.so.1").resolve(), toolkit.HOST)
    write(toolkit.HOST / "firmware", "firmware")
    for gpu in range(toolkit.GPU_COUNT):
        run("mknod", "-m666", toolkit.HOST / f"nvidia{gpu}", "c", toolkit.MAJOR, gpu)
    write(toolkit.HOST / "mode", "legacy")
    with socket.socket(socket.AF_UNIX) as persistenced:
        persistenced.bind(str(toolkit.HOST / "socket"))
    spec = json.loads(run("ctr", "oci", "spec"))
    spec["hooks"] = {"createContainer": [{"path": toolkit.__file__, "env": ["PATH=/usr/bin"]}]}
    spec["mounts"] = [mount for mount in spec["mounts"] if mount["destination"] != "/run"]
    del spec["process"]["rlimits"]
    write("/etc/nvidia.json", json.dumps(spec))


def start_control_plane(daemons):
    write(ETC / "tokens", "test,admin,admin,system:masters\n")
    write(ETC / "config", json.dumps(KUBECONFIG))
    run("openssl", "genrsa", "-out", ETC / "key")
    daemons.start("etcd", "--data-dir=/var/lib/etcd")
    daemons.start(
        "kube-apiserver",
        *("--etcd-servers=http://127.0.0.1:2379", f"--advertise-address={ADDRESS}"),
        *(f"--token-auth-file={ETC}/tokens", "--authorization-mode=RBAC", "--allow-privileged"),
        *(f"--service-account-{name}-file={ETC}/key" for name in ("key", "signing-key")),
        *(
            "--service-account-issuer=https://test.invalid",
            "--service-cluster-ip-range=10.96.0.0/24",
        ),
        "--kubelet-preferred-address-types=InternalIP",
    )
    daemons.await_value(
        lambda: succeeds(*KUBECTL, "get", "--raw=/readyz"), "the API server is ready"
    )
    for name in "kube-controller-manager", "kube-scheduler":
        daemons.start(name, f"--kubeconfig={ETC}/config", "--leader-elect=false", "--secure-port=0")


def start(daemons: Daemons, base_layer):
    write("/etc/cni/net.d/pods.conf", json.dumps(NETWORK))
    write("/etc/containerd/config.toml", CONTAINERD)
    write(ETC / "kubelet", json.dumps(KUBELET))
    install_toolkit()
    daemons.start("containerd")
    start_control_plane(daemons)
    images.load("test.invalid/pause:1", [base_layer], Entrypoint=["/bin/sleep", "inf"])
    daemons.start(
        "kubelet",
        *(f"--config={ETC}/kubelet", f"--kubeconfig={ETC}/config", f"--node-ip={ADDRESS}"),
        "--node-labels=nvidia.com/gpu.present=true",
    )
    kubectl("create", "-f-", input=json.dumps(RUNTIME_CLASS))
    daemons.await_value(lambda: " Ready" in kubectl("get", "nodes"), "the node is ready")
    gpus = json.dumps({"status": {"capacity": {"nvidia.com/gpu": toolkit.GPU_COUNT}}})
    kubectl("patch", "node", "node", "--subresource=status", "-p", gpus)
