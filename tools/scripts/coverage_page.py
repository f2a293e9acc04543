"""Prints docs/reference/coverage.md, from the tables that the shim is built from."""

import json
import re
import textwrap
from collections import defaultdict
from pathlib import Path

SHIM = Path(__file__).resolve().parents[2] / "shim"
FEATURE = ["REPLAY", "DRIVER", "MEMORY", "SNAPSHOT"]
STRING = r'((?:"[^"]*"\s*)+)'

INTRODUCTION = """\
# What each engine carries

`tools/scripts/coverage_page.py` prints this page from the library's tables.
[limits.md](limits.md#what-rules-an-engine-out) adds what is judged from a program's code, memory
and graphs, and not from the calls that it makes.

## What stands in the way

A dump needs `replay` or `driver`. The `memory` engine leaves each of these on the GPU. Where no
call is named, the library raises it by itself, or from a call's arguments.

| The program has | `replay` | `driver` | `memory` | `snapshot` | The way round | From |
|---|---|---|---|---|---|---|"""


def read_sections() -> dict[str, set[str]]:
    """The entry points under each heading."""
    sections: dict[str, set[str]] = defaultdict(set)
    heading = ""
    for line in (SHIM / "intercept/entry_points.txt").read_text().splitlines():
        if line.startswith("["):
            heading = line.strip("[]")
        elif not line.startswith("#"):
            sections[heading].update(line.split())
    return sections


def read_blocked() -> dict[str, set[str]]:
    blocked: dict[str, set[str]] = {}
    header = (SHIM / "core/blockers.h").read_text()
    for name, value in re.findall(r"^ +(BLOCKS_\w+) =([^,]+),", header, re.MULTILINE):
        parts = (blocked[part] for part in re.findall(r"BLOCKS_\w+", value))
        blocked[name] = set(re.findall(r"FEATURE_(\w+)", value)).union(*parts)
    return blocked


def text_of(literals: str) -> str:
    return "".join(json.loads(literal) for literal in re.findall(r'"[^"]*"', literals))


def listed(names: set[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def main() -> None:
    sections, blocked = read_sections(), read_blocked()
    pattern = rf"^BLOCKER\(\s*(\w+),\s*(\w+),\s*\w+,\s*{STRING},\s*{STRING}\)"
    table = (SHIM / "core/blocker_list.h").read_text()
    carried = set().union(*sections.values())
    print(INTRODUCTION)
    for name, blocks, text, remedy in re.findall(pattern, table, re.MULTILINE):
        calls = sections[f"creates {name}"] | sections[f"uses {name}"]
        carried -= calls
        verdicts = ["no" if feature in blocked[blocks] else "yes" for feature in FEATURE]
        print("|", " | ".join([text_of(text), *verdicts, text_of(remedy), listed(calls)]), "|")

    families = {re.sub(r"_v\d$", "", name) for name in carried}
    print("\n## What every engine carries\n")
    print("The other calls of CUDA 13.5, in all versions, unless they act on one of the above.\n")
    print(textwrap.fill(listed(families), 100))


if __name__ == "__main__":
    main()
