"""Writes the pages on snapctl's commands and settings, and the man page that holds both.

Usage: make_manual.py TABLE COMMANDS_TEMPLATE SETTINGS_TEMPLATE MAN_TEMPLATE COMMANDS SETTINGS MAN

A Markdown template is a page with marks such as @COMMANDS@, followed by notes. Each note starts
with `### NAME`, and is added to what the table says of that command or variable.
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Notes = dict[str, str]

BANNER = "<!-- Made from tools/manual/{} by `ninja -C build manual`. Do not edit. -->\n"


def split_notes(template: Path) -> tuple[str, Notes]:
    page, *notes = re.split(r"(?m)^### (.+)$", template.read_text())
    return page, {name: note.strip() for name, note in zip(notes[::2], notes[1::2], strict=True)}


def fill(page: str, **parts: str) -> str:
    return re.sub(r"@([A-Z_]+)@", lambda mark: parts[mark[1]], page).rstrip() + "\n"


def quote_flags(text: str) -> str:
    return re.sub(r"`(.*?)`|(--[a-z-]+)", lambda match: f"`{match[1] or match[2]}`", text)


def sentence(option: Row) -> str:
    """Its help. A list of values keeps its small first letter."""
    text = quote_flags(option["help"])
    is_list = re.match(r"\w+(,| \((the )?default\))", text)
    return f"One of {text}." if is_list else f"{text[0].upper()}{text[1:]}."


def flag(option: Row) -> str:
    return f"`--{option['name']} {option['value']}`" if option["value"] else f"`--{option['name']}`"


def grid(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def options_grid(options: list[Row]) -> str:
    return grid(["Option", "Meaning"], ([flag(row), sentence(row)] for row in options))


def command_blocks(table: Row, notes: Notes) -> Iterator[str]:
    for command in table["commands"]:
        name = command["name"]
        forms = [f"snapctl {name} [OPTIONS] {form}".rstrip() for form in command["forms"] or [""]]
        yield from (f"### {name}", "\n".join(["```", *forms, "```"]))
        yield quote_flags(f"{command['summary']}.\n{command['description']}")
        if own := [row for row in command["options"] if row not in table["options"]]:
            yield options_grid(own)
        examples = [f"# {meaning}\nsnapctl {line}" for line, meaning in command["examples"]]
        yield "\n".join(["```sh", *examples, "```"])
        if name in notes:
            yield notes.pop(name)
    if notes:
        sys.exit(f"make_manual.py: there are notes on {', '.join(notes)}, but no such command")


def commands_page(table: Row, template: Path) -> str:
    page, notes = split_notes(template)
    index = ([f"[`{row['name']}`](#{row['name']})", row["summary"]] for row in table["commands"])
    codes = ([str(code), text.capitalize()] for code, text in enumerate(table["exit_codes"]))
    return fill(
        page,
        INDEX=grid(["Command", "Purpose"], index),
        OPTIONS=options_grid(table["options"]),
        EXIT_CODES=grid(["Code", "Meaning"], codes),
        COMMANDS="\n\n".join(command_blocks(table, notes)),
    )


def settings_page(table: Row, template: Path) -> str:
    page, notes = split_notes(template)
    options = (row for command in table["commands"] for row in command["options"])
    flags = {row["variable"]: row for row in options if row["variable"]}
    rows = []
    for name in sorted({*flags, *notes}):
        option = flags.get(name)
        meaning = f"{sentence(option) if option else ''} {notes.get(name, '')}"
        rows.append([f"`{name}`", flag(option) if option else "", " ".join(meaning.split())])
    return fill(page, VARIABLES=grid(["Variable", "Flag", "Meaning"], rows))


def roff(text: str) -> str:
    """One line. A link to another page names that page, and what is in backquotes is bold."""
    text = re.sub(r"\[([^]]+)\]\((?:\.\./)?([\w/-]+\.md)[^)]*\)", r"\1 (\2)", text)
    text = re.sub(r"\[([^]]+)\]\(#[^)]*\)", r"\1", text)
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq").replace("~", r"\(ti")
    text = re.sub(r"(`|\*\*)(.*?)\1", r"\\fB\2\\fR", text)
    return rf"\&{text}" if text.startswith(".") else text


def man_lines(page: str) -> Iterator[str]:
    """Knows headings, code, tables, lists and paragraphs, with a blank line after each."""
    for block in page.strip().split("\n\n")[1:]:
        lines = block.splitlines()
        if block.startswith("#"):
            level, title = block.split(" ", 1)
            yield f".SH {title.upper()}" if level == "##" else f".SS {roff(title)}"
        elif block.startswith("```"):
            yield from (".PP", ".EX", *map(roff, lines[1:-1]), ".EE")
        elif block.startswith("|"):
            header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
            for tag, *cells in rows:
                if len(cells) > 1:
                    cells = [f"{a}: {b}" for a, b in zip(header[1:], cells, strict=True) if b]
                yield from (".TP", roff(tag), "\n.br\n".join(map(roff, cells)))
        elif block.startswith("- "):
            for item in block[2:].split("\n- "):
                yield from (r".IP \(bu 2", roff(" ".join(item.split())))
        else:
            yield from (".PP", roff(" ".join(lines)))


def main() -> None:
    table_path, commands_in, settings_in, man_in, commands_out, settings_out, man_out = map(
        Path, sys.argv[1:]
    )
    table = json.loads(table_path.read_text())
    commands, settings = commands_page(table, commands_in), settings_page(table, settings_in)
    commands_out.write_text(BANNER.format(commands_in.name) + commands)
    settings_out.write_text(BANNER.format(settings_in.name) + settings)
    man = fill(
        man_in.read_text(),
        VERSION=table["version"],
        COMMANDS="\n".join(man_lines(commands)),
        SETTINGS="\n".join(man_lines(settings)),
    )
    man_out.write_text(re.sub(r"(?m)^(\.S[HS] .*\n)\.PP\n", r"\1", man))  # mandoc warns of those


if __name__ == "__main__":
    main()
