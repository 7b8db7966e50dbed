"""Writes the tables of docs/support.md from test results.

bash ci/cpu.sh tests/test_cases.py --full --junitxml cpu.xml
python ci/support_table.py cpu=cpu.xml xla=xla.xml cuda=cuda.xml
"""

import re
import sys
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

PAGE = Path(__file__).parent.parent / "docs" / "support.md"
MARK = "<!-- Written by ci/support_table.py from here on. -->"
LETTERS = {"while_loop": "w", "scan": "s", "fori_loop": "f", "map": "m", "cond": "c", "switch": "x", "scan_layers": "l"}


def table(title: str, results: dict[str, dict[str, dict[str, dict[bool, bool]]]]) -> str:
    """`results[kind][target][operator][grad]` says whether that test passed."""
    targets = list(dict.fromkeys(target for row in results.values() for target in row))
    lines = [f"| State | {' | '.join(targets)} |", "| --- " * (len(targets) + 1) + "|"]
    for kind, row in sorted(results.items()):
        cells = []
        for target in targets:
            runs = [(letter, row[target].get(operator, {})) for operator, letter in LETTERS.items()]
            marks = [
                "." if not run else "!" if not all(run.values()) else letter.upper() if True in run else letter
                for letter, run in runs
            ]
            cells.append(f"`{''.join(marks)}`")
        lines.append(f"| {kind.replace('_', ' ')} | {' | '.join(cells)} |")
    return f"## {title}\n\n" + "\n".join(lines)


def main(arguments: list[str]) -> None:
    devices: dict = defaultdict(lambda: defaultdict(lambda: defaultdict(lambda: defaultdict(dict))))
    for device, _, path in (argument.partition("=") for argument in arguments):
        for case in ElementTree.parse(path).iter("testcase"):
            if match := re.fullmatch(r"test_state\[(\w+)-(\w+)-(\w+)-(True|False)\]", case.get("name", "")):
                kind, operator, target, grad = match.groups()
                passed = not any(child.tag in ("failure", "error", "skipped") for child in case)
                devices[device][kind][target][operator][grad == "True"] = passed
    tables = [table(device.upper(), results) for device, results in devices.items()]
    PAGE.write_text("\n\n".join([PAGE.read_text().partition(MARK)[0] + MARK, *tables]) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
