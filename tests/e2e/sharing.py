"""Helpers for the tests of push and pull."""

import json
import os
import shlex
import shutil
import subprocess

from . import tree
from .tree import MIB
from .weights import contents, start_with

_PLACES = os.pathsep.join([str(tree.SOURCE / ".tools/storage"), os.environ.get("PATH", "")])
RCLONE = shutil.which(os.environ.get("GPUSNAP_TEST_RCLONE") or "rclone", path=_PLACES)
WEED = shutil.which("weed", path=_PLACES)

# Small packs go first, and the largest then takes long enough to be interrupted.
SLOWLY = {"RCLONE_BWLIMIT": "2M", "RCLONE_ORDER_BY": "size", "RCLONE_CHECK_FIRST": "true"}
SMALL, LARGE = MIB, 16 * MIB


def isolate(rig):
    """Keeps rclone from the user's own storage, keys and proxies."""
    rig.environment = {
        name: value
        for name, value in rig.environment.items()
        if not name.startswith(("RCLONE_", "AWS_")) and not name.lower().endswith("_proxy")
    } | {
        "GPUSNAP_RCLONE": RCLONE,
        "HOME": str(rig.folder),
        "TMPDIR": str(rig.folder),
        "RCLONE_CONFIG": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


# What snapctl asks of rclone for a folder. Its words end with the list, a count, "--", FROM and TO.
_IMITATION = r"""verb=$1
if [ "$verb" = lsf ]; then
    for folder; do :; done
    [ -d "$folder" ] || exit 3
    exec find "$folder" -maxdepth 2 -type f -printf '%s;%P\n'
fi
shift $(($# - 5))
[ "$verb" = check ] || { mkdir -p "$5" && cd "$4" && xargs cp --parents -t "$5" <"${1#*=}"; }"""


def _script(rig, text):
    script = rig.folder / "wrapper"
    script.write_text(f"#!/usr/bin/env -S -u LD_PRELOAD sh\n{text}\n")
    script.chmod(0o700)
    return {"GPUSNAP_RCLONE": str(script), "LD_PRELOAD": ""}


def wrapping(rig, before):
    """Settings for an rclone that runs shell commands before its work."""
    return _script(rig, f'{before}\nexec {shlex.quote(RCLONE)} "$@"')


def imitating(rig, before=""):
    """The same for a stand-in, where the transport is not the point: rclone is slow to start."""
    return _script(rig, f"{before}\n{_IMITATION}")


def rclone(rig, *words):
    command = [RCLONE, *map(str, words)]
    return subprocess.check_output(command, env=rig.environment, cwd=rig.folder, text=True).strip()


def flip_bit(path, place=0.5):
    """The file's size and time stay."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[int(len(content) * place)] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def all_of(folder):
    """Every name and every byte in it."""
    paths = list(folder.rglob("*"))
    assert paths
    return b"".join(bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in paths)


def save_blocks(rig, *sizes, tag="weights", **variables):
    """Gives a snapshot's id, and the bytes at each of its addresses."""
    program = start_with(rig, **variables)
    for size in sizes:
        program.ask("add", "noise", size)
    saved = rig.snapshot(program, "--tag", tag)["id"], contents(rig, program)
    program.finish()
    return saved


def arrived_sizes(folder):
    return [path.stat().st_size for path in folder.glob("**/packs/*.chunks")]


def report_of(snapctl):
    assert snapctl.wait() == 0, snapctl.errors.whole()
    return json.loads("".join(iter(snapctl.read_line, None)))
