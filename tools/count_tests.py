"""Prints how many tests passed, failed and were skipped, from pytest's XML or meson's JSON log."""

import json
import re
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

CRITERION_SUMMARY = re.compile(r"Tested: (\d+) \| Passing: (\d+) \| Failing: (\d+)")
MESON_VERDICTS = {"OK": "passed", "SKIP": "skipped"}


def count_pytest(report: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        tags = {child.tag for child in case}
        if tags & {"failure", "error"}:
            counts["failed"] += 1
        else:
            counts["skipped" if "skipped" in tags else "passed"] += 1
    return counts


def count_meson(report: Path) -> Counter[str]:
    """To meson a Criterion program is one test; its own summary has the tests inside."""
    counts: Counter[str] = Counter()
    for test in map(json.loads, report.read_text().splitlines()):
        verdict = MESON_VERDICTS.get(test["result"], "failed")
        summary = CRITERION_SUMMARY.search(test["stdout"] + test.get("stderr", ""))
        if summary:
            tested, passed, failed = map(int, summary.groups())
            counts.update(passed=passed, skipped=tested - passed - failed)
            counts["failed"] += max(failed, verdict == "failed")
        else:
            counts[verdict] += 1
    return counts


def main() -> None:
    report = Path(sys.argv[1])
    if not report.exists():
        sys.exit(f"the tests did not write {report}")
    counts = count_pytest(report) if report.suffix == ".xml" else count_meson(report)
    print(counts["passed"], counts["failed"], counts["skipped"])


if __name__ == "__main__":
    main()
