"""Fails if a file includes one from a layer above its own, or beside it."""

import re
import sys
from pathlib import Path

# From the bottom up. Folders in one layer may not include each other. A folder's subfolders count
# as part of it, unless they are listed.
COMMON = "base < codec < store < module, object_log < gpu, settings < protocol < pool"
LAYERS = {
    "shim": "core < objects < engine < control < intercept",
    "tools/snapctl": "base < snapshot < gpu < client < criu < process < doctor, remote < agent"
    " < serve < cli < commands",
}
# These lie on top of the other's layers, as the files at the top of its folder do.
PROGRAMS = {"tools/cuda-checkpoint": "tools/snapctl", "tools/manual": "tools/snapctl"}
PUBLIC_HEADER = "shim/gpusnap.h"


def stack_of(top: str) -> list[list[str]]:
    """The layers that a file in `top` may reach, each as its folders."""
    stacks = [("common", COMMON), *((name, LAYERS[name]) for name in LAYERS if name == top)]
    return [
        [f"{name}/{folder}/" for folder in layer.split(", ")]
        for name, layers in stacks
        for layer in layers.split(" < ")
    ]


def may_include(top: str, source: Path) -> list[str]:
    allowed = [PUBLIC_HEADER] if top == "shim" else []
    for layer in stack_of(PROGRAMS.get(top, top)):
        if own := [folder for folder in layer if str(source).startswith(folder)]:
            return allowed + own
        allowed += layer
    if source.parent != Path(top):
        sys.exit(f"{source.parent} is in no layer; add it to {__file__}")
    return [*allowed, f"{top}/"]


def main() -> int:
    violations = [
        f"{source}: includes {header}, which is not below it"
        for top in ["common", *LAYERS, *PROGRAMS]
        for source in sorted(Path(top).rglob("*"))
        if source.suffix in (".c", ".h", ".cu", ".S")
        for header in re.findall(r'^#include "(.*/.*)"', source.read_text(), re.MULTILINE)
        if not header.startswith(tuple(may_include(top, source)))
    ]
    print(*violations, sep="\n", end="\n" * bool(violations))
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main())
