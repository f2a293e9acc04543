"""The corpus's results, a line for each program."""

from textwrap import shorten

from benchmarks.processes import Json
from benchmarks.table import format_table

NOTE_WIDTH = 160


def trouble_of(column: Json) -> str:
    trouble: str = column.get("error") or column.get("refusal") or column.get("step") or ""
    if column.get("plain_runs_agree") is False:
        return f"two plain runs differ too; {trouble}"
    return trouble.strip()


def notes_on(trial: Json) -> str:
    """A stored address is found only by a suspend, so its reasons count too."""
    ours = trial["ours"]
    found = [why for cycle in ours.get("cycles", []) for why in cycle["suspend"].get("reasons", [])]
    notes = [trouble_of(ours), *dict.fromkeys([*ours.get("reasons", []), *found])]
    notes += [f"{side}: {why}" for side in ("dump", "peer") if (why := trouble_of(trial[side]))]
    return "; ".join(shorten(note, NOTE_WIDTH) for note in notes if note)


def format_programs(trials: Json) -> str:
    return format_table(
        [
            {
                "program": name,
                "suspend": trial["ours"]["verdict"],
                "engine": "+".join(trial["ours"]["engines"]) or "-",
                "dump": trial["dump"]["verdict"],
                "peer": trial["peer"]["verdict"],
                "reasons and errors": notes_on(trial),
            }
            for name, trial in trials.items()
        ]
    )
