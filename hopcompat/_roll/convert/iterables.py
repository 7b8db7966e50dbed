"""`range(n)` and `x.unbind()` would fix a dynamic length. Where only a loop sees them, they go through `source`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from hopcompat._roll.convert import comprehensions, syntax

_MAKERS = ("range", "unbind", "split", "chunk", "count")
_WRAPPERS = ("enumerate", "zip", "reversed", "list", "tuple")


def defer(function: ast.FunctionDef) -> None:
    nodes = list(syntax.own_nodes(function.body))
    for node in nodes:
        if isinstance(node, ast.For):
            node.iter = _deferred(node.iter)
        elif isinstance(node, ast.Call) and comprehensions.is_hoisted(node):
            node.args[0] = _deferred(node.args[0])


def defer_variables(function: ast.FunctionDef) -> None:
    """`steps = range(n)`, if nothing but loops reads `steps`."""
    nodes = list(syntax.own_nodes(function.body))
    heads = [node.iter for node in nodes if isinstance(node, ast.For)]
    heads += [node.args[0] for node in nodes if isinstance(node, ast.Call) and comprehensions.is_hoisted(node)]
    looped = {leaf for head in heads for leaf in _leaves(head)}
    reads = [node for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    others = {node.id for node in reads if node not in looped}
    others |= {
        node.target.id for node in nodes if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name)
    }
    others |= syntax.declared(function.body, ast.Global) | syntax.declared(function.body, ast.Nonlocal)
    for node in nodes:
        if not isinstance(node, ast.Assign) or _callee(node.value) not in ("range", "unbind", "split", "chunk"):
            continue
        if all(isinstance(target, ast.Name) and target.id not in others for target in node.targets):
            node.value = _deferred(node.value)


def _callee(node: ast.expr) -> str | None:
    if not isinstance(node, ast.Call) or syntax.is_runtime_call(node):
        return None
    return getattr(node.func, "attr", getattr(node.func, "id", None))


def _leaves(node: ast.expr) -> Iterator[ast.expr]:
    if isinstance(node, ast.Call) and _callee(node) in _WRAPPERS:
        for argument in node.args:
            yield from _leaves(argument)
    else:
        yield node


def _deferred(node: ast.expr) -> ast.expr:
    if syntax.is_runtime_call(node, "plain"):
        return node.args[0]  # type: ignore[attr-defined]
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice) and node.slice.step is None:
        bounds = [bound or ast.Constant(None) for bound in (node.slice.lower, node.slice.upper)]
        return syntax.placed(syntax.runtime_call("sliced", node.value, *bounds), node)
    if isinstance(node, ast.Call) and _callee(node) in (*_MAKERS, *_WRAPPERS):
        if _callee(node) in _WRAPPERS:
            node.args = [_deferred(argument) for argument in node.args]
        node.func = syntax.placed(syntax.runtime_call("source", node.func), node)
    return node
