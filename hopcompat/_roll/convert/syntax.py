"""Small questions about syntax trees, and small trees."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from hopcompat._roll.sites import RUNTIME

N = TypeVar("N", bound=ast.AST)

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.While)

_PLACED = (ast.stmt, ast.expr, ast.arg, ast.keyword)
_numbers = itertools.count()


def fresh(stem: str) -> str:
    """A name that no user writes, and that no class mangles."""
    return f"__{stem.strip('_')}_{next(_numbers)}__"


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """All that is not inside a nested function or class."""
    for node in nodes:
        yield node
        if not isinstance(node, SCOPES):
            yield from own_nodes(ast.iter_child_nodes(node))


def inner_functions(function: ast.FunctionDef) -> list[ast.FunctionDef]:
    return [node for node in own_nodes(function.body) if isinstance(node, ast.FunctionDef)]


def is_generator(function: ast.FunctionDef) -> bool:
    return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in own_nodes(function.body))


def names(*nodes: ast.AST) -> set[str]:
    return {inner.id for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def parameters(arguments: ast.arguments) -> list[str]:
    every = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    return [argument.arg for argument in every if argument is not None]


def bound(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables that these nodes assign or delete in their own scope."""
    found: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            found.add(name)  # of a definition, a handler or a pattern
        if isinstance(node, ast.comprehension):
            found |= bound([node.iter, *node.ifs])
        elif not isinstance(node, SCOPES):
            found |= bound(ast.iter_child_nodes(node))
    return found


def read(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables of their own scope that these nodes, or functions in them, may read."""
    found: set[str] = set()
    for node in nodes:
        inner = read(ast.iter_child_nodes(node))
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            inner.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            inner.add(node.target.id)
        elif isinstance(node, ast.Nonlocal):
            inner.update(node.names)
        elif isinstance(node, COMPREHENSIONS):
            inner = (inner - bound(part.target for part in node.generators)) | read([node.generators[0].iter])
        elif isinstance(node, ast.Lambda):
            inner = (inner - set(parameters(node.args))) | read([node.args])
        elif isinstance(node, ast.FunctionDef):
            own = {*parameters(node.args), *bound(node.body)} - declared(node.body, ast.Nonlocal)
            inner = (inner - own) | read([node.args, *node.decorator_list])
        found |= inner
    return found


def declared(body: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for node in own_nodes(body) if isinstance(node, kind) for name in node.names}


def blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    """The lists of statements directly inside a statement."""
    for holder in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        for name in ("body", "orelse", "finalbody"):
            if not isinstance(node, SCOPES) and (block := getattr(holder, name, None)):
                yield block


def rewrite_blocks(block: list[ast.stmt], rewrite: Callable[[ast.stmt], Sequence[ast.stmt]]) -> None:
    """Replace each statement of this scope, the inner ones first."""
    for statement in block:
        for inner in blocks(statement):
            rewrite_blocks(inner, rewrite)
    block[:] = [new for statement in block for new in rewrite(statement)]


def integer(node: ast.AST) -> int | None:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return None if (value := integer(node.operand)) is None else -value
    return node.value if isinstance(node, ast.Constant) and type(node.value) is int else None


def placed(node: N, like: ast.AST) -> N:
    """`node`, with what is new in it on the first line of `like`."""
    line, column = like.lineno, like.col_offset  # type: ignore[attr-defined]
    end = like.end_col_offset if like.end_lineno == line else column  # type: ignore[attr-defined]
    for inner in ast.walk(node):
        if isinstance(inner, _PLACED) and not hasattr(inner, "lineno"):
            vars(inner).update(lineno=line, end_lineno=line, col_offset=column, end_col_offset=end)
    return node


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(name: str, value: ast.expr | bool, like: ast.AST) -> ast.Assign:
    expression = ast.Constant(value) if isinstance(value, bool) else value
    return placed(ast.Assign([ast.Name(name, ast.Store())], expression), like)


def method_call(holder: str, name: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(load(holder), name, ast.Load()), list(arguments), [])


def runtime_call(name: str, *arguments: ast.expr) -> ast.Call:
    return method_call(RUNTIME, name, *arguments)


def is_runtime_call(node: ast.AST, name: str | None = None) -> bool:
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return False
    return getattr(node.func.value, "id", None) == RUNTIME and name in (None, node.func.attr)


def signature(names: Sequence[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def function(
    name: str, arguments: Sequence[str] | ast.arguments, body: list[ast.stmt], like: ast.AST
) -> ast.FunctionDef:
    node = ast.parse("def f(): pass").body[0]  # Its fields differ between releases of Python.
    assert isinstance(node, ast.FunctionDef)
    del node.lineno
    node.name, node.body = name, body or [ast.Pass()]
    node.args = arguments if isinstance(arguments, ast.arguments) else signature(arguments)
    return placed(node, like)


def as_function(node: ast.FunctionDef | ast.Lambda, name: str) -> ast.FunctionDef:
    body: list[ast.stmt] = node.body if isinstance(node, ast.FunctionDef) else [ast.Return(node.body)]
    return function(name, node.args, body, node)
