"""Finds `x[:, t]` and `out[:, t] = y` in a loop's body, and sends them through the trip's `Rows`."""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from hopcompat._roll.convert import syntax
from hopcompat._roll.sites import Subscript

_AFFINE = (ast.Name, ast.Constant, ast.BinOp, ast.UnaryOp, ast.Add, ast.Sub, ast.Mult, ast.USub, ast.Load)


@dataclass
class Found:
    rows: str = field(default_factory=lambda: syntax.fresh("rows"))  # the trip's parameter
    subscripts: list[Subscript] = field(default_factory=list)
    finders: list[ast.expr] = field(default_factory=list)  # for each, `lambda t: (x, t)`

    @property
    def collectors(self) -> list[str]:
        return [subscript.collector for subscript in self.subscripts if subscript.collector is not None]


def redirect(body: list[ast.stmt], changing: Collection[str], may_break: bool) -> Found:
    """`body` begins with the assignment to the loop's target. `changing` has all that the rest may assign."""
    target, found = body[0].targets[0], Found()  # type: ignore[attr-defined]
    paths = {name: path for name, path in _paths(target, ()) if name not in changing}
    changing = {*changing, *syntax.names(target)}
    nodes = list(_subscripts(body[1:]))
    written = {ast.dump(node.value) for node in nodes if not isinstance(node.ctx, ast.Load)}
    certain = [] if may_break else [part for node in body if isinstance(node, ast.Assign) for part in node.targets]
    mentions = [node.id for statement in body for node in ast.walk(statement) if isinstance(node, ast.Name)]
    numbers: dict[object, int] = {}
    for node in nodes:
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        positions = [i for i, part in enumerate(parts) if _index_in(part, paths, changing)]
        base = node.value
        if not positions or not _is_fixed(base, changing) or any(isinstance(part, ast.Starred) for part in parts):
            continue
        position = positions[0]
        others = parts[:position] + parts[position + 1 :]
        if isinstance(node.ctx, ast.Load) and ast.dump(base) not in written:
            collector = None
        elif node in certain and mentions.count(getattr(base, "id", "")) == 1 and all(map(_takes_all, others)):
            collector = syntax.fresh("written")
        else:
            continue
        (index,) = syntax.names(parts[position]) & paths.keys()
        subscript = Subscript(_dim(parts, position), position, paths[index], collector)
        key = subscript, ast.dump(base), ast.dump(parts[position])
        if key not in numbers:
            numbers[key] = len(found.subscripts)
            found.subscripts.append(subscript)
            pair = ast.Tuple(copy.deepcopy([base, parts[position]]), ast.Load())
            found.finders.append(ast.Lambda(syntax.signature([index]), pair))
        arguments = [syntax.load(found.rows), ast.Constant(numbers[key]), base]
        call = syntax.runtime_call("indexed", *arguments, *([syntax.load(collector)] if collector else []))
        node.value = syntax.placed(call, node)
    return found


def _subscripts(nodes: Iterable[ast.AST]) -> Iterator[ast.Subscript]:
    """Those in which the loop's index cannot be shadowed."""
    for node in nodes:
        if isinstance(node, ast.Subscript):
            yield node
        if not isinstance(node, (*syntax.SCOPES, *syntax.COMPREHENSIONS)):
            yield from _subscripts(ast.iter_child_nodes(node))


def _paths(target: ast.expr, path: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
    if isinstance(target, ast.Name):
        yield target.id, path
    elif isinstance(target, ast.Tuple) and not any(isinstance(part, ast.Starred) for part in target.elts):
        for position, part in enumerate(target.elts):
            yield from _paths(part, (*path, position))


def _index_in(part: ast.expr, indices: Collection[str], changing: Collection[str]) -> bool:
    """Whether it is a multiple of one index, plus something that stays the same."""
    varying = [node.id for node in ast.walk(part) if isinstance(node, ast.Name) and node.id in changing]
    return len(varying) == 1 and varying[0] in indices and all(isinstance(node, _AFFINE) for node in ast.walk(part))


def _is_fixed(node: ast.expr, changing: Collection[str]) -> bool:
    """Whether it is like `x`, `self.table` or `batch["x"]`."""
    while isinstance(node, ast.Attribute) or (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)):
        node = node.value
    return isinstance(node, ast.Name) and node.id not in changing


def _is_constant(node: ast.expr, value: object) -> bool:
    return isinstance(node, ast.Constant) and node.value is value


def _takes_all(part: ast.expr) -> bool:
    return _is_constant(part, ...) or (isinstance(part, ast.Slice) and not (part.lower or part.upper or part.step))


def _dim(parts: list[ast.expr], position: int) -> int:
    """It takes each other index for one dimension. `Rows` checks that."""
    if any(_is_constant(part, ...) for part in parts[:position]):
        return -sum(not _is_constant(part, None) for part in parts[position:])
    return sum(not _is_constant(part, None) for part in parts[:position])
