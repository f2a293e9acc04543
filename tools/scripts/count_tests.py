"""Prints how many tests passed, failed and were skipped, then a line for each failure.

It reads pytest's XML or meson's JSON log.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

CRITERION_SUMMARY = re.compile(r"Tested: (\d+) \| Passing: (\d+) \| Failing: (\d+)")
MESON_VERDICTS = {"OK": "passed", "SKIP": "skipped"}


def count_pytest(report: Path, failures: list[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        if problems := case.findall("failure") + case.findall("error"):
            counts["failed"] += 1
            reason = problems[0].get("message", "").partition("\n")[0]
            failures.append(f"{case.get('classname')}.{case.get('name')}: {reason:.200}")
        else:
            counts["skipped" if case.findall("skipped") else "passed"] += 1
    return counts


def count_meson(report: Path, failures: list[str]) -> Counter[str]:
    """To meson a Criterion program is one test; its own summary has the tests inside."""
    counts: Counter[str] = Counter()
    for test in map(json.loads, report.read_text().splitlines()):
        verdict = MESON_VERDICTS.get(test["result"], "failed")
        if verdict == "failed":
            failures.append(f"{test['name']}: {test['result']}")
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
    failures: list[str] = []
    counts = (count_pytest if report.suffix == ".xml" else count_meson)(report, failures)
    print(counts["passed"], counts["failed"], counts["skipped"])
    for failure in failures:
        print(failure)


if __name__ == "__main__":
    main()
