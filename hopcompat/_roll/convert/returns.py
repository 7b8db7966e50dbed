"""Moves a `return` to where the code before it can be traced: behind a loop, or behind both sides of an `if`."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator

from hopcompat._roll.convert import lists, syntax

_MOST_EARLY_RETURNS = 6  # Each nests the rest of its function more deeply.


def postpone(block: list[ast.stmt]) -> None:
    """`return torch.stack(ys)` in the loop that fills `ys` moves behind that loop, where the list is whole."""
    for statement in block:
        for inner in syntax.blocks(statement):
            postpone(inner)
    following = [*block[1:], None]
    block[:] = [new for node, after in zip(block, following) for new in _with_returns_after(node, after)]


def _with_returns_after(loop: ast.stmt, after: ast.stmt | None) -> list[ast.stmt]:
    if not isinstance(loop, syntax.LOOPS):
        return [loop]
    grown = lists.grown_in([loop])
    statements: list[ast.stmt] = [loop]
    for block in _plain_blocks(loop.body):
        if not isinstance(node := block[-1], ast.Return) or grown.isdisjoint(syntax.names(node)):
            continue
        block[-1] = syntax.placed(ast.Break(), node)
        if loop.orelse or after is None or ast.dump(after) != ast.dump(node):
            flag = syntax.fresh("returns")
            block.insert(-1, syntax.assign(flag, True, node))
            test = syntax.placed(ast.If(syntax.load(flag), [node], []), node)
            statements = [syntax.assign(flag, False, loop), *statements, test]
    return statements


def _plain_blocks(block: list[ast.stmt]) -> Iterator[list[ast.stmt]]:
    """Those that only `if`s lead to. On the way out of any other statement, more code may run."""
    yield block
    for statement in block:
        for inner in syntax.blocks(statement) if isinstance(statement, ast.If) else ():
            yield from _plain_blocks(inner)


def join(function: ast.FunctionDef) -> None:
    """The code after `if c: return a` becomes the other side of that `if`, and one `return` follows both."""
    body, result = function.body, syntax.fresh("result")
    early = [i for i, node in enumerate(body) if isinstance(node, ast.If) and _has_return([node])]
    early = [i for i in early if _may_be_a_tensor(body[i].test)][-_MOST_EARLY_RETURNS:]  # type: ignore[attr-defined]
    for start in early:
        if (joined := _assigning(copy.deepcopy(body[start:]), result, body[-1])) is not None:
            body[start:] = [*joined, syntax.placed(ast.Return(syntax.load(result)), body[-1])]
            return


def _has_return(block: list[ast.stmt]) -> bool:
    return any(isinstance(node, ast.Return) for node in syntax.own_nodes(block))


def _always_leaves(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _always_leaves(last.body) and _always_leaves(last.orelse)
    return isinstance(last, (ast.Return, ast.Raise))


def _assigning(block: list[ast.stmt], result: str, like: ast.stmt) -> list[ast.stmt] | None:
    """The end of a function, with assignments to `result` for its returns. None if code would have to be repeated."""
    position = next((i for i, node in enumerate(block) if _has_return([node])), None)
    if position is None:
        return block if _always_leaves(block) else [*block, syntax.assign(result, ast.Constant(None), like)]
    node, rest = block[position], block[position + 1 :]
    if isinstance(node, ast.Return):
        return None if rest else [*block[:position], syntax.assign(result, node.value or ast.Constant(None), node)]
    if not isinstance(node, ast.If) or (rest and _always_leaves(node.body) == _always_leaves(node.orelse)):
        return None
    whole = [side if _always_leaves(side) else [*side, *rest] for side in (node.body, node.orelse)]
    sides = [_assigning(side, result, like) for side in whole]
    if sides[0] is None or sides[1] is None:
        return None
    return [*block[:position], syntax.placed(ast.If(node.test, sides[0], sides[1]), node)]


def _may_be_a_tensor(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp):
        return any(map(_may_be_a_tensor, test.values))
    if isinstance(test, ast.UnaryOp):
        return _may_be_a_tensor(test.operand)
    if isinstance(test, ast.Compare):
        is_text = any(isinstance(getattr(other, "value", None), str) for other in test.comparators)
        return not is_text and not isinstance(test.ops[0], (ast.Is, ast.IsNot, ast.In, ast.NotIn))
    return getattr(getattr(test, "func", None), "id", None) not in ("isinstance", "hasattr", "callable")
