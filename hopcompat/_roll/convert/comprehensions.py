"""A list comprehension becomes a function with a `for` loop, which is defined just before its statement."""

from __future__ import annotations

import ast

from hopcompat._roll.convert import syntax

PREFIX = "__comprehension"


def hoist(function: ast.FunctionDef) -> None:
    syntax.rewrite_blocks(function.body, _with_definitions)


def is_hoisted(node: ast.AST) -> bool:
    """Whether this is the call, or the definition, that a comprehension became."""
    name = getattr(node.func, "id", "") if isinstance(node, ast.Call) else getattr(node, "name", None)
    return isinstance(name, str) and name.startswith(PREFIX)


def _with_definitions(statement: ast.stmt) -> list[ast.stmt]:
    if isinstance(statement, syntax.SCOPES):
        return [statement]
    hoister = _Hoister()
    hoister.generic_visit(statement)
    return [*hoister.definitions, statement]


class _Hoister(ast.NodeTransformer):
    def __init__(self) -> None:
        self.definitions: list[ast.stmt] = []

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.Call) and _is_summed(node) and isinstance(summed := node.args[0], ast.GeneratorExp):
            node.args[0] = ast.copy_location(ast.ListComp(summed.elt, summed.generators), summed)
        if isinstance(node, ast.ListComp) and _can_move(node):
            return self._comprehension(node)
        if isinstance(node, ast.Call) and syntax.is_runtime_call(node, "variables"):
            return node
        if isinstance(node, ast.Lambda) and not syntax.read([node.args]) and any(map(_is_loop, ast.walk(node))):
            self.definitions.append(syntax.as_function(node, name := syntax.fresh("lambda")))
            return syntax.placed(syntax.load(name), node)
        if isinstance(node, (ast.stmt, ast.Lambda, *syntax.COMPREHENSIONS)):
            return node
        return self.generic_visit(node)

    def _comprehension(self, node: ast.ListComp) -> ast.expr:
        name, items, iterable = syntax.fresh(PREFIX), syntax.fresh("items"), syntax.fresh("iterable")
        body: ast.stmt = syntax.placed(ast.Expr(syntax.method_call(items, "append", node.elt)), node.elt)
        for part in reversed(node.generators):
            for condition in reversed(part.ifs):
                body = syntax.placed(ast.If(condition, [body], []), condition)
            over = syntax.load(iterable) if part is node.generators[0] else part.iter
            body = syntax.placed(ast.For(part.target, over, [body], []), node)
        start = syntax.assign(items, ast.List([], ast.Load()), node)
        first = self.visit(node.generators[0].iter)
        self.definitions.append(syntax.function(name, [iterable], [start, body, ast.Return(syntax.load(items))], node))
        return syntax.placed(ast.Call(syntax.load(name), [first], []), node)  # type: ignore[list-item]


def _is_summed(node: ast.AST) -> bool:
    """These take all of a generator at once, as a list does."""
    is_sum = isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("sum", "tuple", "list")
    return is_sum and bool(node.args) and isinstance(node.args[0], ast.GeneratorExp)  # type: ignore[attr-defined]


def _is_loop(node: ast.AST) -> bool:
    return isinstance(node, ast.ListComp) or _is_summed(node)


def _can_move(node: ast.ListComp) -> bool:
    return not any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node))
