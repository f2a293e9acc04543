"""The targets, each with the way that its figure follows from the parts' results."""

from contextlib import suppress

from benchmarks.processes import Json
from benchmarks.targets import (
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
from benchmarks.targets.rows import Row

SUBJECTS = suspends, snapshots, costs, dumps, ranks, proxies, pools, scale, programs, vllm
ROWS = [row for subject in SUBJECTS for row in subject.ROWS]
VERDICTS = {True: "met", False: "MISSED", None: "NOT SHOWN"}
FAILING = VERDICTS[False], VERDICTS[None]

# What a figure raises if its part was not chosen, or failed before it had the samples.
UNMEASURED = LookupError, ValueError, ZeroDivisionError


def fill_in(row: Row, parts: Json) -> dict[str, str]:
    measured, limit, verdict = "-", "-", "not measured"
    with suppress(*UNMEASURED):
        measured, met = row.find(parts)
        verdict = "for information" if met and not row.target else VERDICTS[met]
        limit = row.limit(parts) if row.limit else "-"
    return {
        "what": row.what,
        "target": row.target or "-",
        "verdict": verdict,
        "measured": measured,
        "hardware limit": limit,
    }


def judge(parts: Json) -> list[dict[str, str]]:
    return [fill_in(row, parts) for row in ROWS]
