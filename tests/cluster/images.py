"""Makes container images out of this machine's files, as there is no registry."""

import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path

from e2e import tree

from .daemons import run

HERE = Path(__file__).parent
LAYERS = Path("/var/tmp/layers")
PYTHON = Path("/usr/bin/python3")


def add_libraries(root, binary):
    for library in *tree.libraries_of(binary).values(), "/lib64/ld-linux-x86-64.so.2":
        add(root, library)


def add(root, source, path=None):
    target = root / str(path or source).lstrip("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    if Path(source).is_dir():
        left_out = shutil.ignore_patterns("test", "config-*", "ensurepip", "lib2to3")
        shutil.copytree(source, target, symlinks=True, ignore=left_out)
    else:
        shutil.copy2(source, target)


def new_root():
    return Path(tempfile.mkdtemp(dir="/var/tmp"))


def pack(root):
    """Turns the folder into a layer, and gives its digest."""
    root.chmod(0o755)
    LAYERS.mkdir(exist_ok=True)
    run("tar", "-C", root, "-cf", LAYERS / "new", ".")
    shutil.rmtree(root)
    digest = hashlib.sha256((LAYERS / "new").read_bytes()).hexdigest()
    (LAYERS / "new").rename(LAYERS / digest)
    return digest


def base_layer():
    root = new_root()
    add(root, Path(os.environ["GPUSNAP_TEST_CONTAINED"]) / "bin/busybox", "/bin/busybox")
    for name in run(root / "bin/busybox", "--list").split():
        if name != "busybox":
            (root / "bin" / name).symlink_to("busybox")
    add_libraries(root, tree.SIMULATOR / "libcuda.so.1")
    for folder in root / "tmp", root / "var/tmp":
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    return pack(root)


def python_layer():
    root = new_root()
    modules = Path("/usr/lib") / PYTHON.resolve().name
    add(root, PYTHON)
    add(root, modules)
    for binary in PYTHON, *modules.glob("lib-dynload/_[ch][ta][ys]*"):
        add_libraries(root, binary)
    return pack(root)


def layer_of(files):
    """`files` maps each path in the image to its source."""
    root = new_root()
    for path, source in files.items():
        add(root, source, path)
    return pack(root)


def load(name, layers, **config):
    """Gives containerd an image."""
    description = {
        "architecture": "amd64",
        "os": "linux",
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{layer}" for layer in layers]},
    }
    (LAYERS / "config").write_text(json.dumps(description))
    manifest = [{"Config": "config", "RepoTags": [name], "Layers": layers}]
    (LAYERS / "manifest.json").write_text(json.dumps(manifest))
    run("tar", "-C", LAYERS, "-cf", LAYERS / "image", "config", "manifest.json", *layers)
    run("ctr", "-n", "k8s.io", "images", "import", LAYERS / "image")
    (LAYERS / "image").unlink()
