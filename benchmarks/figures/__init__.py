"""The table of figures, each with the way that it follows from the parts' results."""

from collections.abc import Callable
from contextlib import suppress

from benchmarks.figures import (
    costs,
    dumps,
    pools,
    programs,
    proxies,
    ranks,
    scale,
    snapshots,
    suspends,
    vllm,
)
from benchmarks.processes import Json

SUBJECTS = suspends, snapshots, costs, dumps, ranks, proxies, pools, scale, programs, vllm
ROWS = [row for subject in SUBJECTS for row in subject.ROWS]

# What a figure raises if its part was not chosen, or failed before it had the samples.
UNMEASURED = LookupError, ValueError, ZeroDivisionError


def fill_in(find: Callable[[Json], str] | None, parts: Json) -> str:
    with suppress(*UNMEASURED):
        return find(parts) if find else ""
    return ""


def summarise(parts: Json) -> list[dict[str, str]]:
    """The rows that were measured."""
    return [
        {"what": row.what, "measured": measured, "hardware limit": fill_in(row.limit, parts)}
        for row in ROWS
        if (measured := fill_in(row.find, parts))
    ]
