"""Getting CRIU, and finding it. tools/scripts/check-install does so with the real one."""

import hashlib
import os
import shutil
import subprocess

import pytest

from e2e import tree
from e2e.rig import FAILED

pytestmark = pytest.mark.driver_agnostic


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def path_with_curl(folder, text):
    """A PATH whose curl runs the text in place of any download, with $out and $url."""
    parse = 'while [ "$1" != --output ]; do shift; done; out=$2 url=$3'
    write_script(folder / "bin/curl", f"{parse}\n{text}")
    return f"{folder}/bin:{os.environ['PATH']}"


def test_a_download_with_another_hash_is_not_installed(rig):
    path = path_with_curl(rig.folder, 'echo other >"$out"')
    result = rig.run_snapctl("get-criu", "a folder", PATH=path, LD_PRELOAD="")
    assert result.returncode == FAILED
    assert b"does not have the pinned SHA-256" in result.stderr
    assert not (rig.folder / "a folder").exists()


@pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="there is no dpkg-deb")
@pytest.mark.parametrize("mirror", ["exit 22", 'echo other >"$out"'])
def test_what_the_mirror_has_dropped_comes_from_the_archive_and_is_kept(tmp_path, mirror):
    root, package, tools = tmp_path / "root", tmp_path / "criu_9.9-1_amd64.deb", tmp_path / "tools"
    write_script(root / "usr/sbin/criu", "echo Version: 9.9")
    write_script(root / "usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2", 'shift 2; exec "$@"')
    (root / "DEBIAN").mkdir()
    (root / "DEBIAN/control").write_text("Package: criu\nVersion: 9.9-1\nArchitecture: amd64\n")
    subprocess.run(["dpkg-deb", "--nocheck", "-Zxz", "--build", root, package], check=True)
    digest = hashlib.sha256(package.read_bytes()).hexdigest()
    (tools / "requirements").mkdir(parents=True)
    (tools / "requirements/criu.txt").write_text(
        f"# Archived at: THEN\n{digest} pool/{package.name} criu ld-linux-x86-64.so.2\n"
    )
    script = shutil.copy(tree.SOURCE / "tools/get-criu", tools)

    def version_in(folder, curl):
        settings = {"PATH": path_with_curl(tmp_path, curl), "GPUSNAP_PACKAGES": tmp_path / "kept"}
        subprocess.run([script, folder], env=settings, check=True)
        return subprocess.check_output([folder / "criu", "--version"])

    archive = f'*/archive/debian/THEN/pool/{package.name}) cp {package} "$out"'
    both = f"case $url in {archive} ;; *) {mirror} ;; esac"
    assert version_in(tmp_path / "it's one", both) == b"Version: 9.9\n"
    assert version_in(tmp_path / "offline", "exit 6") == b"Version: 9.9\n"
    (tmp_path / "kept" / package.name).write_text("damaged")
    assert version_in(tmp_path / "again", both) == b"Version: 9.9\n"


def test_a_criu_that_a_user_could_replace_is_run_only_if_it_is_named(rig):
    ran, folder = rig.folder / "ran", rig.folder / "bin"
    write_script(folder / "criu", f"touch {ran}; echo Version: 4.2")
    folder.chmod(0o777)
    path = f"{folder}:{os.environ['PATH']}"
    rig.output("doctor", PATH=path, GPUSNAP_CRIU="")
    assert not ran.exists()
    rig.output("doctor", "--criu", "criu", PATH=path)
    assert ran.exists()


def test_doctor_gives_the_command_for_rclone(rig):
    def finding():
        checks = rig.json("doctor", PATH=rig.folder / "bin", GPUSNAP_RCLONE="")["checks"]
        return next(check for check in checks if check["check"] == "rclone")

    assert "apt-get install rclone" in finding()["remedy"]
    write_script(rig.folder / "bin/rclone", "")
    assert finding()["verdict"] == "ok"
