"""Draws the README's chart, as SVG, from the JSON of a run."""

import argparse
import json
from html import escape
from pathlib import Path
from statistics import median

from benchmarks.processes import Json

WIDTH, BARS_X, LONGEST_BAR = 840, 260, 300
TOP, BAR_HEIGHT, GROUP_GAP = 44, 18, 12
COLOURS = "#1a7f37", "#8c959f"
NVIDIA = "NVIDIA's checkpoint with CRIU"


def reply_time(samples: list[Json]) -> float:
    return median(float(each["first_reply_s"]) for each in samples)


def groups_of(parts: Json) -> dict[str, dict[str, float]]:
    ours, peer = parts["vllm"], parts["vllm-peer"]
    return {
        "From no process to the first token": {
            "snapctl restore": reply_time(ours["first"]["restores"][:1]),
            NVIDIA: reply_time(peer["restores"]),
        },
        "From a freed GPU to the first token": {
            "snapctl resume": reply_time(ours["replay"][1:]),
            "vLLM's sleep mode": reply_time(peer["sleep"]),
        },
        "Saving the server": {
            "snapctl dump": ours["first"]["dump"]["wall_s"],
            NVIDIA: peer["dump"]["wall_s"],
        },
    }


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words, quote=False)}</text>'


def draw(report: Json) -> str:
    model, gpu = report["shape"].upper(), report["machine"]["gpu"]
    title = f"vLLM with the {model} Llama on an {gpu}. Each pair has its own scale."
    shapes, y = [text(12, 24, title, ' font-weight="bold"')], TOP
    for name, bars in groups_of(report["parts"]).items():
        shapes.append(text(12, y + 13, name))
        for (label, seconds), colour in zip(bars.items(), COLOURS, strict=True):
            width = LONGEST_BAR * seconds / max(bars.values())
            shapes += [
                f'<rect x="{BARS_X}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT - 2}" '
                f'fill="{colour}"/>',
                text(BARS_X + width + 6, y + 13, f"{seconds:.2f} s, {label}"),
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
        parser.error(f"{path} lacks {error}: run the parts `vllm-peer` and `vllm`")
    except (OSError, TypeError, ValueError) as error:
        parser.error(f"cannot read results from {path}: {error}")


if __name__ == "__main__":
    main()
