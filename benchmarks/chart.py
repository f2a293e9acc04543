"""Draws the README's chart, as SVG, from the JSON of a run."""

import argparse
import json
from dataclasses import dataclass
from html import escape
from pathlib import Path

from benchmarks import times
from benchmarks.processes import Json

WIDTH, BARS_X, LONGEST_BAR = 820, 210, 440
TOP, BAR_HEIGHT, GROUP_GAP = 44, 18, 12
OURS, PEER, PLAIN = "#1a7f37", "#8c959f", "#d0d7de"
WITH_CRIU = "NVIDIA's, with CRIU"


@dataclass(frozen=True)
class Bar:
    name: str
    seconds: float
    colour: str


def pair(seconds: times.Pair, peer_name: str = "NVIDIA's checkpoint") -> list[Bar]:
    return [Bar("gpusnap", seconds[0], OURS), Bar(peer_name, seconds[1], PEER)]


def resume_bars(parts: Json) -> list[Bar]:
    """The first and the last are left out if the run has no figure for them."""
    bars = pair(times.resume(parts))
    if parts.get("ram", {}).get("cycles"):
        bars.insert(0, Bar("gpusnap, from its RAM tier", times.resume_of(parts["ram"]), OURS))
    if parts.get("safetensors", {}).get("loads"):
        best_s = times.best_load(parts["safetensors"])
        bars.append(Bar("Safetensors into a live process, at best", best_s, PLAIN))
    return bars


def dump_groups(parts: Json) -> dict[str, list[Bar]]:
    """None, for a run in which the peer's dump was left out or failed."""
    if not parts.get("peer-criu", {}).get("restores"):
        return {}
    restores = pair(times.restore(parts), WITH_CRIU)
    if "first_reply_s" in parts.get("cold", {}):
        restores.append(Bar("A cold start", parts["cold"]["first_reply_s"], PLAIN))
    return {
        "Restore to a reply, median": restores,
        "First dump": pair(times.first_dump(parts), WITH_CRIU),
    }


def groups_of(parts: Json) -> dict[str, list[Bar]]:
    return dump_groups(parts) | {
        "First suspend": pair(times.first_suspend(parts)),
        "Later suspend": pair(times.later_suspend(parts)),
        "Resume to a reply, median": resume_bars(parts),
    }


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words, quote=False)}</text>'


def draw(report: Json) -> str:
    groups = groups_of(report["parts"])
    scale = LONGEST_BAR / max(bar.seconds for bars in groups.values() for bar in bars)
    title = f"Seconds for the {report['shape']} server on an {report['machine']['gpu']}"
    shapes, y = [text(12, 24, title, ' font-weight="bold"')], TOP
    for name, bars in groups.items():
        shapes.append(text(12, y + 13, name))
        for bar in bars:
            width = bar.seconds * scale
            shapes += [
                f'<rect x="{BARS_X}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT - 2}" '
                f'fill="{bar.colour}"/>',
                text(BARS_X + width + 6, y + 13, f"{bar.seconds:.2f}  {bar.name}"),
            ]
            y += BAR_HEIGHT
        y += GROUP_GAP
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" '
        f'viewBox="0 0 {WIDTH} {y}" font-family="sans-serif" font-size="13" fill="#1f2328">'
    )
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, background, *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="what `python3 -m benchmarks` wrote")
    path = parser.parse_args().results
    try:
        print(draw(json.loads(path.read_bytes())), end="")
    except LookupError as error:
        parser.error(f"{path} lacks {error}: run the stages `suspending` and `dumping`")
    except (OSError, TypeError, ValueError) as error:
        parser.error(f"cannot read results from {path}: {error}")


if __name__ == "__main__":
    main()
