"""`locals()` would show the variables that conversion adds, and only those of a block. So it names what it reads."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from hopcompat._roll.convert import syntax

_READERS = frozenset({"locals", "vars", "eval", "exec"})


def name_variables(function: ast.FunctionDef, free: Sequence[str]) -> bool:
    """Returns whether that has worked for all that may look at them. `free` has those of the functions around."""
    nodes = [node for node in ast.walk(function) if isinstance(node, ast.Name) and node.id in _READERS]
    own = {*syntax.parameters(function.args), *syntax.bound(function.body), *free}
    nodes = [node for node in nodes if node.id not in own]
    calls = {node.func: node for node in syntax.own_nodes(function.body) if isinstance(node, ast.Call)}
    inner = {part for node in ast.walk(function) if isinstance(node, syntax.COMPREHENSIONS) for part in ast.walk(node)}
    nodes = [node for node in nodes if node.id != "vars" or (node in calls and not calls[node].args)]
    if any(node not in calls or node in inner or node.id == "exec" for node in nodes):
        return False
    assigned = sorted(syntax.bound(function.body) - syntax.declared(function.body, ast.Global))
    names = list(dict.fromkeys([*syntax.parameters(function.args), *assigned, *free]))
    for call in (calls[node] for node in nodes):
        reader = ast.Lambda(syntax.signature([]), ast.Tuple([*map(syntax.load, names)], ast.Load()))
        found = syntax.placed(syntax.runtime_call("variables", reader, ast.Constant(tuple(names))), call)  # type: ignore[arg-type]
        if call.func.id != "eval":  # type: ignore[attr-defined]
            call.func, call.args = found.func, found.args
        elif len(call.args) == 1 and not call.keywords:
            call.args += [syntax.placed(ast.Call(syntax.load("globals"), [], []), call), found]
    return True


def readers(nodes: Sequence[ast.AST]) -> set[ast.AST]:
    """The lambdas that `name_variables` has made. Each is used where it stands, and never later."""
    return {node.args[0] for node in nodes if isinstance(node, ast.Call) and syntax.is_runtime_call(node, "variables")}
