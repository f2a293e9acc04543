"""The chart that the benchmarks draw."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from e2e.tree import SOURCE

pytestmark = pytest.mark.driver_agnostic


def cycles(*times):
    idle = [{"suspend": {"wall_s": suspend}, "first_reply_s": reply} for suspend, reply in times]
    return {"cycles": [*idle, {"suspend": {"wall_s": 99}}]}


def restores(*times):
    return {"restores": [{"first_reply_s": each} for each in times]}


PARTS = {
    "cycles": cycles((1, 0.9), (0.2, 0.7), (0.4, 0.6)),
    "peer": cycles((9, 3), (8, 4), (8, 5)),
    "dump": {"wall_s": 3},
    "restore": restores(1.5, 0.8, 0.7),
    "peer-criu": {**restores(15, 14), "dump": {"wall_s": 16}},
    "cold": {"first_reply_s": 20},
}


def chart(folder, parts):
    path = folder / "results.json"
    path.write_text(json.dumps({"machine": {"gpu": "A <GPU>"}, "shape": "8b", "parts": parts}))
    command = [sys.executable, "-m", "benchmarks.chart", path]
    return subprocess.run(command, cwd=SOURCE, capture_output=True, text=True)


def test_bars_are_in_proportion_to_the_times_beside_them(tmp_path):
    picture = ElementTree.fromstring(chart(tmp_path, PARTS).stdout)
    widths = [float(bar.get("width")) for bar in picture.findall("{*}rect[@x]")]
    texts = [text.text for text in picture.findall("{*}text")]
    seconds = [float(text.split()[0]) for text in texts if text[0].isdigit()]
    assert seconds == [0.8, 14, 20, 3, 16, 1, 9, 0.3, 8, 0.7, 4]
    assert widths == pytest.approx([each * widths[2] / 20 for each in seconds], abs=0.1)
    assert "A <GPU>" in texts[0]


def test_the_ram_tier_and_safetensors_join_the_resumes(tmp_path):
    loads = {"loads": [{"first_reply_s": each} for each in (5, 2, 3)]}
    parts = {**PARTS, "ram": cycles((1, 0.6), (1, 0.5), (1, 0.4)), "safetensors": loads}
    texts = ElementTree.fromstring(chart(tmp_path, parts).stdout).findall("{*}text")
    assert [text.text for text in texts[-4:]] == [
        "0.50  gpusnap, from its RAM tier",
        "0.70  gpusnap",
        "4.00  NVIDIA's checkpoint",
        "2.00  Safetensors into a live process, at best",
    ]


def test_parts_that_it_can_do_without_may_have_failed(tmp_path):
    failed = {"ram": {"cycles": [], "error": "no"}, "safetensors": {"error": "no"}}
    result = chart(tmp_path, PARTS | failed)
    assert (result.returncode, result.stdout) == (0, chart(tmp_path, PARTS).stdout)


@pytest.mark.parametrize("failed", [{}, {"peer-criu": {"error": "no"}}])
def test_without_the_peers_dump_it_draws_suspends_and_resumes(tmp_path, failed):
    picture = chart(tmp_path, {name: PARTS[name] for name in ("cycles", "peer")} | failed).stdout
    assert len(ElementTree.fromstring(picture).findall("{*}rect[@x]")) == 6


def test_without_a_cold_start_it_draws_the_other_bars(tmp_path):
    picture = chart(tmp_path, {name: part for name, part in PARTS.items() if name != "cold"}).stdout
    assert len(ElementTree.fromstring(picture).findall("{*}rect[@x]")) == 10
    assert "cold start" not in picture


def test_a_missing_part_is_named(tmp_path):
    result = chart(tmp_path, {name: part for name, part in PARTS.items() if name != "dump"})
    assert (result.returncode, result.stdout) == (2, "")
    assert "'dump'" in result.stderr
