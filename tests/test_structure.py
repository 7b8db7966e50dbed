"""The shape of the package: who may import whom, also inside functions."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest
from harness import DEVICE

import hopcompat

ROOT = Path(hopcompat.__file__).parent
FILES = {
    ".".join(("hopcompat", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}
# A folder imports only those after it.
STAGES = ["_tools", "_roll", "_fx", "_interop", "_operators", "_program", "_staging", "_trace"]
STAGES += ["_transforms", "_backends", "_ir", "_state", "_compat"]
# These files of `_interop/` are what a body needs under Dynamo or export. Each stands where the named folder does.
SERVING = {"dynamo": "_operators", "dynamo_effects": "_operators", "export_buffers": "_staging"}


def imports(module):
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.module in FILES:
            yield from (name if (name := f"{node.module}.{a.name}") in FILES else node.module for a in node.names)


def test_imports_have_no_cycle():
    order = list(graphlib.TopologicalSorter({module: set(imports(module)) for module in FILES}).static_order())
    assert order.index("hopcompat._ir.records") < order.index("hopcompat._program.stage")


def test_data_flows_one_way():
    def rank(module):
        folder, _, file = module.partition(".")[2].partition(".")
        folder = SERVING.get(file, folder) if folder == "_interop" else folder
        return STAGES.index(folder) if folder in STAGES else None

    pairs = [
        (module, other) for module in FILES for other in imports(module) if None not in (rank(module), rank(other))
    ]
    assert pairs and not [(module, other) for module, other in pairs if rank(other) < rank(module)]


def private_names(tree):
    """Imports from, and attributes of, torch's private parts. ATen's operators are named by their schemas."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            paths = [f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".") for alias in node.names]
            yield from (path for path in paths if path.startswith("torch") and "._" in path)
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__"):
            owner = ast.unparse(node.value)
            is_ours = owner in ("self", "other", "sys") or owner[0].isupper() or node.attr == "_replace"
            if not is_ours and not owner.endswith("aten") and not owner.startswith("replace(self"):
                yield f"{owner}.{node.attr}"


def test_private_torch_names_are_in_one_folder():
    found = {module: list(private_names(ast.parse(path.read_text()))) for module, path in FILES.items()}
    assert found["hopcompat._compat.modes"]
    assert not {module: names for module, names in found.items() if names and "._compat" not in module}


def test_the_layout():
    folders = {path.name for path in ROOT.iterdir() if (path / "__init__.py").exists()}
    assert folders == set(STAGES)
    assert not [module for module, path in FILES.items() if "unittest" in path.read_text()]


USER = """
import torch
import hopcompat as hc

State = tuple[torch.Tensor, dict[str, torch.Tensor]]
x = torch.ones(2)
state: State = x, {"a": x}

def step(carry: State, row: torch.Tensor) -> tuple[State, list[torch.Tensor]]:
    return carry, [row]

def trip(i: torch.Tensor, carry: State) -> State:
    return carry

def both(i: torch.Tensor, carry: State) -> tuple[torch.Tensor, State]:
    return i, carry

def more(i: torch.Tensor, carry: State) -> torch.Tensor:
    return i > 0

def count(i: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    return total + i

assert_type(hc.scan(step, state, x), tuple[State, list[torch.Tensor]])
assert_type(hc.fori_loop(0, 2, trip, state), State)
assert_type(hc.fori_loop(0, 2, count, 0), torch.Tensor)
assert_type(hc.while_loop(more, both, (x, state)), tuple[torch.Tensor, State])
assert_type(hc.cond(x[0] > 0, trip, trip, (x, state)), State)
assert_type(hc.switch(0, [trip], (x, state)), State)
assert_type(hc.map(trip, x, state), State)
assert_type(hc.scan_layers([torch.nn.Identity()], state), State)
assert_type(hc.compile(trip)(x, state), State)
hc.fori_loop(0, 2, trip, "no carry")  # type: ignore
"""


@pytest.mark.skipif(DEVICE != "cpu", reason="types are the same on every device")
def test_a_user_s_type_checker_keeps_the_carry_s_type(tmp_path):
    (tmp_path / "user.py").write_text(f"from typing_extensions import assert_type{USER}")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--warn-unused-ignores", tmp_path / "user.py"]
    result = subprocess.run(command, cwd=ROOT.parent, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
