"""`f(x)` becomes `reach(f)(x)`, which is how conversion gets to submodules and helpers."""

from __future__ import annotations

import ast

from hopcompat._roll.convert import syntax


def name_super(function: ast.FunctionDef, has_class: bool) -> None:
    """A bare `super()` looks at its frame, which a loop's body no longer shares with the method."""
    arguments = [*function.args.posonlyargs, *function.args.args]
    for node in syntax.own_nodes(function.body) if has_class and arguments else ():
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super" and not node.args:
            node.args = [syntax.placed(syntax.load(name), node) for name in ("__class__", arguments[0].arg)]


def reach(function: ast.FunctionDef, is_untraced: bool) -> None:
    """`is_untraced` holds for the function's own calls, and not for those of the functions in it."""
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    dropped = {node.value for node in nodes if isinstance(node, ast.Expr)}
    own = set(syntax.own_nodes(function.body)) if is_untraced else set()
    own -= {inner for node in own if isinstance(node, ast.GeneratorExp) for inner in ast.walk(node)}
    for node in nodes:
        if isinstance(node, ast.Call) and not syntax.is_runtime_call(node) and not syntax.is_runtime_call(node.func):
            name = "reach_untraced" if node in own else "statement" if node in dropped else "reach"
            node.func = syntax.placed(syntax.runtime_call(name, node.func), node)
