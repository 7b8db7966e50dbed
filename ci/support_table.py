"""Writes the tables of docs/support.md from test results.

bash ci/cpu.sh tests/test_cases.py tests/transforms/test_crossed.py --full --junitxml cpu.xml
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
ABOUT_TRANSFORMS = """\
From `tests/transforms/test_crossed.py`, in float64, against the same transform over the Python loop. Lowered, each
transform meets each operator, with and without `checkpoints`, and eight kinds of body: stateless, a buffer, an assigned
attribute, BatchNorm, `detach`, `no_grad`, a custom `Function` and nested loops. `gradcheck` includes `gradgradcheck`,
both with forward mode."""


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


def transforms_table(results: dict[str, dict[str, dict[str, bool]]]) -> str:
    """`results[transform][column][operator]` says whether all those tests passed."""
    columns = list(dict.fromkeys(column for row in results.values() for column in row))
    lines = [f"| Transform | {' | '.join(columns)} |", "| --- " * (len(columns) + 1) + "|"]
    for transform, row in sorted(results.items()):
        marks = [
            [{None: ".", False: "!", True: letter.upper()}[row[column].get(name)] for name, letter in LETTERS.items()]
            for column in columns
        ]
        cells = [f"`{''.join(cell)}`" for cell in marks]
        lines.append(f"| {transform.replace('_of_', ' of ')} | {' | '.join(cells)} |")
    return f"## Transforms\n\n{ABOUT_TRANSFORMS}\n\n" + "\n".join(lines)


def main(arguments: list[str]) -> None:
    devices: dict = defaultdict(lambda: defaultdict(lambda: defaultdict(lambda: defaultdict(dict))))
    transforms: dict = defaultdict(lambda: defaultdict(dict))
    for device, _, path in (argument.partition("=") for argument in arguments):
        for case in ElementTree.parse(path).iter("testcase"):
            name = case.get("name", "")
            passed = not any(child.tag in ("failure", "error", "skipped") for child in case)
            name = re.sub(r"test_gradcheck\[(.*)\]", r"test_transform[gradcheck-\1-lowered]", name)
            if match := re.fullmatch(r"test_transform\[(\w+)-(\w+?)(?:_checkpoints)?-\w+-(\w+)\]", name):
                transform, operator, target = match.groups()
                cell = transforms[transform][f"{device} {target}".replace("xla xla", "xla lowered")]
                cell[operator] = cell.get(operator, True) and passed
            if match := re.fullmatch(r"test_state\[(\w+)-(\w+)-(\w+)-(True|False)\]", name):
                kind, operator, target, grad = match.groups()
                devices[device][kind][target][operator][grad == "True"] = passed
    tables = [table(device.upper(), results) for device, results in devices.items()]
    tables += [transforms_table(transforms)] if transforms else []
    PAGE.write_text("\n\n".join([PAGE.read_text().partition(MARK)[0] + MARK, *tables]) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
