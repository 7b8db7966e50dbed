"""`return torch.stack(ys)` in the loop that fills `ys` moves behind that loop, where the list is whole."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from hopcompat._roll.convert import lists, syntax


def postpone(block: list[ast.stmt]) -> None:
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
