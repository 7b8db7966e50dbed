"""Writes the tables of docs/support.md from test results.

bash ci/cpu.sh --full --junitxml cpu.xml
bash ci/xla.sh --junitxml xla.xml
python ci/support_table.py cpu=cpu.xml xla=xla.xml
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

PAGE = Path(__file__).parent.parent / "docs" / "support.md"
MARK = "<!-- Written by ci/support_table.py from here on. -->"
WAYS = {
    "eager": "plain eager mode",
    "xla": "plain eager mode",
    "lowered": "`hopcompat.lowered()`",
    "tuned": "`hopcompat.compile`",
    "export": "`hopcompat.export`",
    **{backend: f"`torch.compile` with `{backend}`" for backend in ("inductor", "aot_eager", "openxla")},
}


class Case(NamedTuple):
    way: str  # the device, and what ran the operator there
    subject: str  # a kind of state, or a transform
    operator: str
    has_gradients: bool
    has_passed: bool


def read(arguments: Iterable[str]) -> tuple[list[Case], list[Case]]:
    """The cases of state, and those of transforms."""
    states, transforms = [], []
    for device, _, path in (argument.partition("=") for argument in arguments):
        for case in ElementTree.parse(path).iter("testcase"):
            passed = not any(child.tag in ("failure", "error", "skipped") for child in case)
            name = re.sub(r"test_gradcheck\[(.*)\]", r"test_transform[gradcheck-\1-lowered]", case.get("name", ""))
            if match := re.fullmatch(r"test_transform\[(\w+)-(\w+?)(?:_checkpoints)?-\w+-(\w+)\]", name):
                transform, operator, target = match.groups()
                transforms.append(Case(f"{device.upper()}, {WAYS[target]}", transform, operator, True, passed))
            if match := re.fullmatch(r"test_state\[(\w+)-(\w+)-(\w+)-(True|False)\]", name):
                kind, operator, target, grad = match.groups()
                states.append(Case(f"{device.upper()}, {WAYS[target]}", kind, operator, grad == "True", passed))
    return states, transforms


def listed(names: Iterable[str], form: str = "{}") -> str:
    return ", ".join(map(form.format, sorted(set(names))))


def rows(cases: list[Case]) -> Iterator[list[str]]:
    pairs = len({case.subject for case in cases}) * len({case.operator for case in cases})
    for way in sorted({case.way for case in cases}):
        own, failed = [case for case in cases if case.way == way], defaultdict(list)
        for case in own:
            if not case.has_passed:
                failed[case.subject.replace("_", " ")].append(case.operator)
        run = len({(case.subject, case.operator) for case in own})
        extent = "all" if run == pairs else f"{run} of {pairs}"
        extent += "" if any(case.has_gradients for case in own) else ", without gradients"
        failures = "; ".join(f"{subject} in {listed(names, '`{}`')}" for subject, names in sorted(failed.items()))
        yield [way, extent, failures or "none"]


def section(title: str, cases: list[Case]) -> str:
    table = [["Where", "Pairs tested", "Pairs that fail"], ["---"] * 3, *rows(cases)]
    subjects = listed(case.subject.replace("_", " ") for case in cases)
    return f"## {title}\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in table) + f"\n\nTested are: {subjects}."


def main(arguments: list[str]) -> None:
    sections = map(section, ("Kinds of state", "Transforms"), read(arguments))
    PAGE.write_text("\n\n".join([PAGE.read_text().partition(MARK)[0] + MARK, *sections]) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
