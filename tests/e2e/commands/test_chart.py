"""The chart that the benchmarks draw."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from e2e.tree import SOURCE

pytestmark = pytest.mark.driver_agnostic


def replies(*times):
    return [{"first_reply_s": each} for each in times]


PARTS = {
    "vllm": {
        "first": {"dump": {"wall_s": 3}, "restores": replies(2, 1, 1)},
        "replay": replies(9, 0.4, 0.5, 0.9),
    },
    "vllm-peer": {"dump": {"wall_s": 12}, "restores": replies(20), "sleep": replies(1, 1, 7)},
}


def chart(folder, parts):
    path = folder / "results.json"
    path.write_text(json.dumps({"machine": {"gpu": "A <GPU>"}, "shape": "8b", "parts": parts}))
    command = [sys.executable, "-m", "benchmarks.chart", path]
    return subprocess.run(command, cwd=SOURCE, capture_output=True, text=True)


def test_each_pair_of_bars_is_to_scale(tmp_path):
    picture = ElementTree.fromstring(chart(tmp_path, PARTS).stdout)
    title, *labels = (each.text for each in picture.findall("{*}text"))
    assert "A <GPU>" in title
    seconds = [float(label.split()[0]) for label in labels if label[0].isdigit()]
    assert seconds == [2, 20, 0.5, 1, 3, 12]
    widths = [float(bar.get("width")) for bar in picture.findall("{*}rect")[1:]]
    assert [widths[i] / widths[i + 1] for i in (0, 2, 4)] == [0.1, 0.5, 0.25]


def test_a_missing_part_is_named(tmp_path):
    result = chart(tmp_path, {"vllm": PARTS["vllm"]})
    assert result.returncode == 2 and "lacks 'vllm-peer'" in result.stderr
