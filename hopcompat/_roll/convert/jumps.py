"""Gives each loop one way out: `return`, `break`, `continue`, `else` and its test all become flags."""

from __future__ import annotations

import ast
import copy
from dataclasses import dataclass, field

from hopcompat._roll.convert import outline, syntax
from hopcompat._roll.sites import FLAG

_TRIES = (ast.Try, getattr(ast, "TryStar", ast.Try))


@dataclass
class LoopShape:
    item: str | None = None  # a `for` loop's new target. Its body assigns that to the user's.
    going: str | None = None
    broke: str | None = None
    obstacle: str = ""


@dataclass
class Lowered:
    loops: dict[ast.stmt, LoopShape] = field(default_factory=dict)
    ifs: set[ast.stmt] = field(default_factory=set)  # those that test one flag, and may become a branch


def lower(function: ast.FunctionDef) -> Lowered:
    lowered = Lowered()
    for node in syntax.own_nodes(function.body):
        if isinstance(node, syntax.LOOPS):
            lowered.loops[node] = LoopShape(obstacle=_obstacle(node.body))
    syntax.rewrite_blocks(function.body, _as_if_statement)
    lowering = _Lowering(function, lowered)
    lowering.run()
    syntax.rewrite_blocks(function.body, lowering.on_flag)
    return lowered


def _as_if_statement(node: ast.stmt) -> list[ast.stmt]:
    """For `x = a if c else b`."""
    if not isinstance(node, ast.Assign) or not isinstance(node.value, ast.IfExp):
        return [node]
    values = node.value.body, node.value.orelse
    sides = [_as_if_statement(syntax.placed(ast.Assign(copy.deepcopy(node.targets), value), value)) for value in values]
    return [syntax.placed(ast.If(node.value.test, sides[0], sides[1]), node)]


def leaves(block: list[ast.stmt]) -> bool:
    return bool(outline.jumps_in(block)) or _returns(block)


def _returns(block: list[ast.stmt]) -> bool:
    return any(isinstance(node, ast.Return) for node in syntax.own_nodes(block))


def _obstacle(block: list[ast.stmt]) -> str:
    for node in syntax.own_nodes(block):
        if isinstance(node, _TRIES) and node.handlers:
            return (
                f"It has a `try` at line {node.lineno}, and a graph cannot catch an error. Move that out of the loop."
            )
        if isinstance(node, (*_TRIES, ast.Match)) and leaves([node]):
            return f"It has a `break`, `continue` or `return` in a `try` or `match` at line {node.lineno}. Use an `if`."
    return ""


class _Lowering:
    def __init__(self, function: ast.FunctionDef, lowered: Lowered) -> None:
        self._function, self._lowered = function, lowered
        self._result, self._returned = syntax.fresh("result"), syntax.fresh(f"{FLAG}_returned")

    def run(self) -> None:
        body = self._function.body
        start = next((i for i, node in enumerate(body) if any(map(self._is_returning, syntax.own_nodes([node])))), None)
        if start is None:
            body[:] = self._block(body, in_loop=False)
            return
        head, tail = self._block(body[:start], in_loop=False), body[start:]
        head.append(syntax.assign(self._returned, False, tail[0]))
        if _obstacle(tail):
            body[:] = [*head, *self._block(tail, in_loop=False)]
            return
        # Whether the rest of the function runs may depend on a tensor, so it is treated like the body of a loop.
        end = syntax.placed(ast.Return(None), tail[-1])
        tail = self._body(tail if isinstance(tail[-1], (ast.Return, ast.Raise)) else [*tail, end], end)[0]
        body[:] = [*head, *tail, syntax.placed(ast.Return(syntax.load(self._result)), end)]

    def _is_converted(self, node: ast.AST) -> bool:
        return isinstance(node, syntax.LOOPS) and not self._lowered.loops[node].obstacle

    def _is_returning(self, node: ast.AST) -> bool:
        return self._is_converted(node) and _returns(node.body)  # type: ignore[attr-defined]

    def _block(self, block: list[ast.stmt], in_loop: bool) -> list[ast.stmt]:
        return [new for node in block for new in self._statement(node, in_loop)]

    def _statement(self, node: ast.stmt, in_loop: bool) -> list[ast.stmt]:
        if isinstance(node, ast.Return) and in_loop:
            result = syntax.assign(self._result, node.value or ast.Constant(None), node)
            return [result, syntax.assign(self._returned, True, node), syntax.placed(ast.Break(), node)]
        if isinstance(node, syntax.LOOPS) and self._is_converted(node):
            return self._loop(node, in_loop)
        for block in syntax.blocks(node):
            block[:] = self._block(block, in_loop)
        return [node]

    def _body(self, body: list[ast.stmt], like: ast.stmt) -> tuple[list[ast.stmt], str | None]:
        return outline.without_jumps(self._block(body, in_loop=True), like)

    def _loop(self, node: ast.For | ast.While, in_loop: bool) -> list[ast.stmt]:
        shape, returns = self._lowered.loops[node], _returns(node.body)
        node.body, shape.broke = self._body(node.body, node)
        before: list[ast.stmt] = [syntax.assign(shape.broke, False, node)] if shape.broke else []
        if isinstance(node, ast.For):
            before += self._for(node, shape)
        else:
            before += self._while(node, shape)
        after, node.orelse = self._block(node.orelse, in_loop), []
        if after and shape.broke:
            after = [self._if(shape.broke, [], after, node)]
        if returns:
            leave = ast.Break() if in_loop else ast.Return(syntax.load(self._result))
            after.insert(0, self._if(self._returned, [leave], [], node))
        return [*before, node, *after]

    def _for(self, node: ast.For, shape: LoopShape) -> list[ast.stmt]:
        shape.item = syntax.fresh("item")
        node.body.insert(0, syntax.placed(ast.Assign([node.target], syntax.load(shape.item)), node))
        node.target = syntax.placed(ast.Name(shape.item, ast.Store()), node)
        if shape.broke is None:
            return []
        shape.going = syntax.fresh(f"{FLAG}_going")
        node.body.append(syntax.assign(shape.going, syntax.runtime_call("negated", syntax.load(shape.broke)), node))
        return [syntax.assign(shape.going, True, node)]

    def _while(self, node: ast.While, shape: LoopShape) -> list[ast.stmt]:
        shape.going = going = syntax.fresh(f"{FLAG}_going")
        again = self._decide(copy.deepcopy(node.test), going)
        if shape.broke and isinstance(node.test, ast.Constant):
            again = [syntax.assign(going, syntax.runtime_call("negated", syntax.load(shape.broke)), node)]
        elif shape.broke:
            again = [self._if(shape.broke, [syntax.assign(going, False, node)], again, node)]
        node.body += again
        first, node.test = self._decide(node.test, going), syntax.placed(syntax.load(going), node)
        return first

    def _if(self, flag: str, body: list[ast.stmt], orelse: list[ast.stmt], like: ast.AST) -> ast.If:
        node = syntax.placed(ast.If(syntax.load(flag), body or [ast.Pass()], orelse), like)
        self._lowered.ifs.add(node)
        return node

    def on_flag(self, node: ast.stmt) -> list[ast.stmt]:
        if not isinstance(node, ast.If) or node in self._lowered.ifs or leaves([node]):
            return [node]
        flag = syntax.fresh(FLAG)
        return [*self._decide(node.test, flag), self._if(flag, node.body, node.orelse, node)]

    def _decide(self, test: ast.expr, flag: str) -> list[ast.stmt]:
        """Statements that set `flag` to the truth of `test`, and evaluate no more of it than Python does."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            negation = syntax.assign(flag, syntax.runtime_call("negated", syntax.load(flag)), test)
            return [*self._decide(test.operand, flag), negation]
        if not isinstance(test, ast.BoolOp):
            return [syntax.assign(flag, syntax.runtime_call("truth", test), test)]
        steps = self._decide(test.values[0], flag)
        for value in test.values[1:]:
            further = self._decide(value, flag)
            sides: tuple[list[ast.stmt], ...] = (further, []) if isinstance(test.op, ast.And) else ([], further)
            steps.append(self._if(flag, sides[0], sides[1], value))
        return steps
