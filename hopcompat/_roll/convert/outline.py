"""The two jobs that malt does: replacing `break` and `continue`, and finding which variables are read later.

It is given an outline, which has a function's control flow and a placeholder for all else. So it never meets syntax
that it does not know, and the user's nodes keep their places in the file.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from malt.converters import break_statements, continue_statements
from malt.pyct import anno, cfg, qual_names, transformer
from malt.pyct.static_analysis import activity, liveness, reaching_fndefs

from hopcompat._roll.convert import syntax
from hopcompat._roll.sites import FLAG

# torch's context managers, by the names under which they are called
_NEVER_SWALLOW = ("no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "autocast", "record_function")


class _Namer:
    def new_symbol(self, stem: str, reserved: object) -> str:
        return syntax.fresh(f"{FLAG}_{stem}")


def _context() -> transformer.Context:
    return transformer.Context(transformer.EntityInfo("outline", None, None, (), {}), _Namer(), None)


def jumps_in(nodes: Iterable[ast.stmt]) -> list[ast.stmt]:
    """The `break` and `continue` statements that leave these statements."""
    found: list[ast.stmt] = []
    for node in nodes:
        if isinstance(node, (ast.Break, ast.Continue)):
            found.append(node)
        for block in [node.orelse] if isinstance(node, syntax.LOOPS) else syntax.blocks(node):
            found += jumps_in(block)
    return found


@dataclass
class _Held:
    """malt copies trees, but not what a constant holds."""

    node: ast.stmt


def without_jumps(body: list[ast.stmt], like: ast.AST) -> tuple[list[ast.stmt], str | None]:
    """A loop's body with flags and `if`s for its jumps, and the flag that `break` sets, if there is one."""
    if not jumps_in(body):
        return body, None
    tree = syntax.function("outline", [], [ast.While(ast.Constant(True), _jump_outline(body), [])], like)
    tree = continue_statements.transform(break_statements.transform(tree, _context()), _context())
    *start, loop = tree.body
    return _filled(loop.body, like), start[0].targets[0].id if start else None


def _jump_outline(block: list[ast.stmt]) -> list[ast.stmt]:
    def outline(node: ast.stmt) -> ast.stmt:
        held = ast.Constant(_Held(node))  # type: ignore[arg-type]
        if not jumps_in([node]):
            return ast.Expr(held)
        if isinstance(node, (ast.If, ast.With)):
            return ast.If(held, _jump_outline(node.body), _jump_outline(getattr(node, "orelse", [])))
        return node

    return [outline(node) for node in block]


def _filled(block: list[ast.stmt], like: ast.AST) -> list[ast.stmt]:
    def fill(node: ast.stmt) -> ast.stmt:
        if isinstance(node, ast.Expr):
            return node.value.value.node  # type: ignore[attr-defined]
        if isinstance(node, ast.Assign):
            return syntax.assign(node.targets[0].id, node.value.value, like)  # type: ignore[attr-defined]
        assert isinstance(node, ast.If)
        if isinstance(node.test, ast.UnaryOp):
            flag = syntax.load(node.test.operand.id)  # type: ignore[attr-defined]
            return syntax.placed(ast.If(ast.UnaryOp(ast.Not(), flag), _filled(node.body, like), []), like)
        original = node.test.value.node  # type: ignore[attr-defined]
        for inner, new in zip(list(syntax.blocks(original)), (node.body, node.orelse)):
            inner[:] = _filled(new, original)
        return original

    return [fill(node) for node in block]


class Live(NamedTuple):
    before: frozenset[str]  # for a loop, before any of its trips
    after: frozenset[str]


def live_variables(function: ast.FunctionDef) -> dict[ast.stmt, Live]:
    """For each loop and `if`, the variables that may be read before they are next assigned."""
    twins: dict[ast.stmt, ast.stmt] = {}
    tree = syntax.function("outline", [], [*_flow_outline(function.body, twins), ast.Return(None)], function)
    context = _context()
    graphs = cfg.build(tree)
    tree = activity.resolve(qual_names.resolve(tree), context, None)
    liveness.resolve(reaching_fndefs.resolve(tree, context, graphs), context, graphs)
    keys = anno.Static.LIVE_VARS_IN, anno.Static.LIVE_VARS_OUT
    live = {node: Live(*(frozenset(map(str, anno.getanno(twin, key))) for key in keys)) for node, twin in twins.items()}
    # An error may leave a `with` or a `try` at any point, so what is read from there on is live all through it.
    for node in [node for node in live if not isinstance(node, (ast.If, *syntax.LOOPS))]:
        always = live[node].after if isinstance(node, ast.With) else live[node].before
        for inner in live.keys() & set(ast.walk(node)) - {node}:
            live[inner] = Live(live[inner].before | always, live[inner].after | always)
    return live


def _may_swallow(node: ast.With) -> bool:
    """Whether the code after it may run although its block has not run to the end."""
    calls = [item.context_expr.func if isinstance(item.context_expr, ast.Call) else None for item in node.items]
    return not all(getattr(call, "attr", getattr(call, "id", None)) in _NEVER_SWALLOW for call in calls)


def _reading(nodes: Iterable[ast.AST]) -> ast.expr:
    return ast.Tuple([syntax.load(name) for name in syntax.read(nodes)], ast.Load())


def _flow_outline(block: list[ast.stmt], twins: dict[ast.stmt, ast.stmt]) -> list[ast.stmt]:
    def outline(node: ast.stmt) -> list[ast.stmt]:
        inner = [_flow_outline(part, twins) for part in syntax.blocks(node)]
        is_statement = (ast.stmt, ast.ExceptHandler, ast.match_case)
        heads = [child for child in ast.iter_child_nodes(node) if not isinstance(child, is_statement)]
        if isinstance(node, ast.If):
            twins[node] = ast.If(_reading(heads), inner[0], inner[1] if node.orelse else [])
            return [twins[node]]
        if isinstance(node, syntax.LOOPS):
            twins[node] = ast.While(_reading(heads), inner[0], inner[1] if node.orelse else [])
            return [twins[node]]
        if isinstance(node, ast.With) and _may_swallow(node):
            twins[node] = ast.If(_reading([]), inner[0], [])
            return [_assignment(heads), twins[node]]
        if isinstance(node, ast.With):
            return [_assignment(heads), *inner[0]]
        if isinstance(node, (ast.Break, ast.Continue)):
            return [type(node)()]
        if not inner:
            return [_assignment([node])]
        # The parts of a `try` or a `match` may each run or not, and hand over to another at any point.
        anything: list[ast.stmt] = [ast.If(_reading([node]), [*part, ast.Expr(_reading([node]))], []) for part in inner]
        anything = anything if jumps_in([node]) else [ast.While(_reading([node]), anything, [])]
        twins[node] = anything[0]
        return anything

    return [new for node in block for new in outline(node)]


def _assignment(nodes: list[ast.AST]) -> ast.stmt:
    """An assignment in an expression may not happen."""
    unsure = [inner.target for inner in syntax.own_nodes(nodes) if isinstance(inner, ast.NamedExpr)]
    targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in syntax.bound(nodes) - syntax.bound(unsure)]
    return ast.Assign([ast.Tuple(targets, ast.Store())], _reading(nodes))
