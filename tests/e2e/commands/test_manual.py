"""The reference pages that tools/manual makes."""

import re

import pytest

from e2e.tree import BUILD, SOURCE

MADE = BUILD / "tools/manual"
INTERNAL = {"GPUSNAP_CONFINED"}  # snapctl sets it for its own CRIU plugin


@pytest.mark.parametrize("page", ["commands.md", "settings.md"])
def test_the_committed_page_is_current(page):
    is_current = (SOURCE / "docs/reference" / page).read_text() == (MADE / page).read_text()
    assert is_current, f"docs/reference/{page} is stale: run `ninja -C {BUILD} manual`"


def test_the_settings_page_has_the_variables_that_the_code_reads():
    in_code = {
        name
        for folder in ("common", "shim", "tools")
        for pattern in ("*.[ch]", "gpusnap/*.py")
        for path in (SOURCE / folder).rglob(pattern)
        for name in re.findall(r'"(GPUSNAP_[A-Z_]+)"', path.read_text())
    }
    on_page = set(re.findall(r"(?m)^\| `(GPUSNAP_\w+)`", (MADE / "settings.md").read_text()))
    assert on_page == in_code - INTERNAL, "describe each in tools/manual/settings.md.in"


def test_the_man_page_has_the_same_terms_and_no_markdown():
    man = (MADE / "snapctl.1").read_text().replace("\\-", "-").replace(r"\(ti", "~")
    for page in "commands.md", "settings.md":
        text = re.sub(r"(?s)<!--.*?-->|```.*?```", "", (MADE / page).read_text())
        assert [term for term in re.findall("`(.*?)`", text) if term not in man] == []
    assert not re.search(r"(?m)`|\]\(|\*\*|^\|", man)
