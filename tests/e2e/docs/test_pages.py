"""What can be checked of the documents without running anything."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

import pytest

from e2e import tree

pytestmark = [pytest.mark.unsanitized, pytest.mark.driver_agnostic]

DOCS = tree.SOURCE / "docs"
GENERATED = "commands.md", "settings.md", "coverage.md"
WORDS_MAX = 15_000

CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
C_STRING = r'"((?:[^"\\\n]|\\.)*)"'


def project_pages():
    """Leaves out hidden folders and build trees."""
    for folder, folders, files in os.walk(tree.SOURCE):
        is_build = "meson-info" in folders
        folders[:] = [name for name in folders if not is_build and not name.startswith(".")]
        yield from (Path(folder, name) for name in files if name.endswith(".md"))


def prose_of(page):
    return CODE_BLOCK.sub("", page.read_text())


def links_of(page):
    text = re.sub(r"`[^`\n]*`", "code", prose_of(page))
    targets = re.findall(r"\]\(([^)\s]+)", text) + re.findall(r"^\[.+\]: +(\S+)", text, re.M)
    return [unquote(target) for target in targets if not re.match(r"\w+:", target)]


def anchors_of(page):
    """As GitHub makes them."""
    anchors, names = set(), []
    for heading in re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE):
        name = re.sub(r"\]\(.*?\)|[^\w -]", "", heading.strip().lower()).replace(" ", "-")
        anchors.add(f"{name}-{names.count(name)}" if name in names else name)
        names.append(name)
    return anchors


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (
        not anchor or target.suffix != ".md" or anchor in anchors_of(target)
    )


def test_every_link_resolves():
    links = [(page, link) for page in project_pages() for link in links_of(page)]
    assert links
    broken = [f"{page}: {link}" for page, link in links if not resolves(page, link)]
    assert not broken, "\n".join(broken)


def product_messages():
    """The strings in the product's source, with adjacent ones joined and … for each conversion."""
    for folder in "common", "shim", "tools/snapctl":
        for source in (tree.SOURCE / folder).rglob("*.[ch]"):
            code = re.sub(r"""'\\?"'""", "", source.read_text())
            for strings in re.finditer(rf"(?:{C_STRING}[\s\\]*)+", code):
                text = "".join(re.findall(C_STRING, strings[0]))
                yield re.sub(r"%[\d.*]*[lz]*[a-z]", "…", text)


def test_troubleshooting_quotes_messages_that_the_product_has():
    quotes = re.findall(r"^### `(.*)`$", prose_of(DOCS / "guide/troubleshooting.md"), re.MULTILINE)
    assert quotes
    messages = "\n".join(product_messages())
    assert [quote for quote in quotes if quote not in messages] == []


def test_the_guide_and_the_reference_are_short():
    pages = [*DOCS.glob("guide/*.md"), *DOCS.glob("reference/*.md")]
    words = {page.name: len(page.read_text().split()) for page in pages}
    assert sum(words[name] for name in words if name not in GENERATED) < WORDS_MAX, words


def test_the_guide_shows_the_gateway_that_is_tested():
    comment, _, settings = (tree.SOURCE / "deploy/gateway/litellm.yaml").read_text().split("\n", 2)
    page = (DOCS / "guide/many-models.md").read_text()
    assert comment.removeprefix("# ") in page
    assert settings in page


def test_the_files_that_the_guide_names_exist():
    text = "".join(page.read_text() for page in DOCS.glob("guide/*.md"))
    names = re.findall(r"\b(?:deploy|examples)/[\w/.]*\w", text)
    assert names
    assert [name for name in names if not (tree.SOURCE / name).exists()] == []
