"""Writes snapctl's completions, from its command table.

Usage: make_completions.py TABLE BASH_TEMPLATE ZSH_TEMPLATE BASH ZSH
"""

import json
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]

# What completes an operand or a value, by the name that help gives it.
KINDS = {
    "ID": "snapshot",
    "TAG": "tag",
    "PID": "pid",
    "COMMAND": "command",
    "DIR": "folder",
    "REMOTE": "folder",
    "PATH": "file",
    "PROGRAM": "file",
}


def kind_of(name: str) -> str:
    return KINDS.get(name.split()[-1].rstrip("."), "other")


def choices_of(option: Row) -> list[str]:
    """The values, if its help is nothing but a list of them: "a (the default), b or c"."""
    words = re.split(", | or ", re.sub(r" \(.*?\)", "", option["help"]))
    return words if len(words) > 1 and not any(" " in word for word in words) else []


def repeats_last_operand(command: Row) -> bool:
    return any(f"{name}..." in form for name in command["operands"] for form in command["forms"])


def all_options(table: Row) -> list[Row]:
    found = {row["name"]: row for command in table["commands"] for row in command["options"]}
    return [found[name] for name in sorted(found)]


def bash_commands(table: Row) -> Iterator[str]:
    def flags(row: Row) -> str:
        return " ".join(f"--{option['name']}" for option in row["options"])

    yield f"commands='{' '.join(command['name'] for command in table['commands'])}'"
    yield "case $1 in"
    for command in table["commands"]:
        kinds = [kind_of(name) for name in command["operands"]]
        rest = kinds[-1] if repeats_last_operand(command) else "other"
        yield f"{command['name']}) options='{flags(command)}'"
        yield f"    operands=({' '.join(kinds)}) rest={rest} program={command['program']} ;;"
    yield f"*) options='{flags(table)}' operands=() rest=other program=none ;;"
    yield "esac"


def bash_values(table: Row) -> Iterator[str]:
    yield "case $1 in"
    for option in all_options(table):
        if choices := choices_of(option):
            yield f"--{option['name']}) kind=choice choices='{' '.join(choices)}' ;;"
        elif option["value"]:
            yield f"--{option['name']}) kind={kind_of(option['value'])} ;;"
    yield "*) return 1 ;;"
    yield "esac"


def zsh_option(option: Row) -> str:
    meaning = re.sub(r"([][\\])", r"\\\1", option["help"])
    name = f"{'*' if 'may be repeated' in meaning else ''}--{option['name']}"
    if not option["value"]:
        return f"{name}[{meaning}]"
    choices = choices_of(option)
    action = f"({' '.join(choices)})" if choices else f"_snapctl_{kind_of(option['value'])}"
    return f"{name}=[{meaning}]:{option['value']}:{action}"


def zsh_operands(command: Row) -> list[str]:
    specs = [f":{name}:_snapctl_{kind_of(name)}" for name in command["operands"]]
    if repeats_last_operand(command):
        specs[-1] = f"*{specs[-1]}"
    return specs


def zsh_table(table: Row) -> Iterator[str]:
    def array(name: str, words: list[str], indent: str = "") -> Iterator[str]:
        yield f"{indent}{name}=("
        yield from (f"{indent}    {shlex.quote(word)}" for word in words)
        yield f"{indent})"

    yield from array("summaries", [f"{row['name']}:{row['summary']}" for row in table["commands"]])
    yield "case $1 in"
    for command in table["commands"]:
        yield f"{command['name']})"
        specs = [*map(zsh_option, command["options"]), *zsh_operands(command)]
        yield from array("specs", specs, "    ")
        yield f"    program={command['program']} ;;"
    yield "*)"
    yield from array("specs", [*map(zsh_option, table["options"])], "    ")
    yield "esac"


def fill(template: str, table: Row) -> str:
    """A line such as `: @NAME@` or `@NAME@` gives way to that part, at the same indentation."""
    parts = {
        "BASH_COMMANDS": bash_commands(table),
        "BASH_VALUES": bash_values(table),
        "ZSH_TABLE": zsh_table(table),
    }
    return re.sub(
        r"(?m)^( *)(?:: )?@(\w+)@$",
        lambda mark: "\n".join(mark[1] + line for line in parts[mark[2]]),
        template,
    )


def main() -> None:
    table_path, *paths = map(Path, sys.argv[1:])
    table = json.loads(table_path.read_text())
    for template, output in zip(paths[:2], paths[2:], strict=True):
        output.write_text(fill(template.read_text(), table))


if __name__ == "__main__":
    main()
