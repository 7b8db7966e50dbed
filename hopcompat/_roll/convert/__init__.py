"""Rewrites a function, so that its loops, its `if`s and its calls go through `runtime.py`.

    for t in range(n):                 def trip(item, rows):
        h = cell(x[:, t], h)     ->        nonlocal t, h
                                           t = item
                                           h = reach(cell)(indexed(rows, 0, x)[:, t], h)
                                       iterate(site, source(range)(n), trip, [lambda t: (x, t)])

Every node keeps its place in the user's file, so tracebacks and debuggers show the code as it was written.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from types import CodeType

from hopcompat._roll.convert import (
    calls,
    comprehensions,
    expressions,
    iterables,
    lists,
    reflection,
    returns,
    source,
    statements,
    syntax,
    tuples,
)

# Loops, and code that may run later, in a trace
_NOT_STRAIGHT = (*syntax.LOOPS, *syntax.SCOPES, ast.comprehension, ast.Yield, ast.YieldFrom)


def convert(code: CodeType, namespace: dict[str, object], with_loops: bool, is_untraced: bool = False) -> CodeType:
    """The result has `sites.RUNTIME` among its free variables. Raises `source.NoSource`.

    With `is_untraced` it is for a call that no tracer sees. Outside its loops, only its calls then change.
    """
    function, class_name = source.definition(code, namespace)
    _mangle(function, class_name)
    calls.name_super(function, has_class="__class__" in code.co_freevars)
    if with_loops and not (is_untraced and _is_straight(function)):
        _convert_loops(function, code.co_filename, code.co_freevars, is_untraced)
        expressions.divert(function)
    calls.reach(function, is_untraced and not syntax.is_generator(function))
    return source.compiled(function, class_name, code)


def _is_straight(function: ast.FunctionDef) -> bool:
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    return not any(isinstance(node, _NOT_STRAIGHT) for node in nodes)


def _mangle(function: ast.FunctionDef, class_name: str | None) -> None:
    """The runtime finds a variable by the name that the compiler gives it."""
    for node in ast.walk(function) if (prefix := (class_name or "").lstrip("_")) else ():
        if isinstance(node, ast.Name) and node.id.startswith("__") and not node.id.endswith("__"):
            node.id = f"_{prefix}{node.id}"


def _convert_loops(
    function: ast.FunctionDef, filename: str, free: Sequence[str] = (), is_untraced: bool = False
) -> None:
    if syntax.is_generator(function):
        statements.leave(function, filename, "It is in a generator. Fill a list instead, and return that.")
        return
    if not reflection.name_variables(function, free):
        statements.leave(function, filename, "Its function uses `exec`, or hands `locals` on. Move that elsewhere.")
        return
    expressions.split_asserts(function)
    tuples.defer(function)
    returns.postpone(function.body)
    returns.join(function)
    comprehensions.hoist(function)
    inner = syntax.inner_functions(function)
    iterables.defer_variables(function)
    list_names = lists.stand_in(function)
    iterables.defer(function)
    if any(isinstance(node, (*syntax.LOOPS, ast.If, ast.IfExp)) for node in syntax.own_nodes(function.body)):
        statements.convert(function, filename, list_names, is_untraced)
    for other in inner:
        _convert_loops(other, filename)
