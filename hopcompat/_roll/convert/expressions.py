"""The expressions that Python would evaluate wrongly, or not at all, on the stand-ins of a trace become calls."""

from __future__ import annotations

import ast
import sys

from hopcompat._roll.convert import syntax


def divert(function: ast.FunctionDef) -> None:
    function.body = [_Expressions().visit(statement) for statement in function.body]


def split_asserts(function: ast.FunctionDef) -> None:
    """`assert a or b` becomes `if not a: assert b`, which can branch on a tensor."""

    def split(node: ast.stmt) -> list[ast.stmt]:
        if isinstance(node, ast.Assert) and isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.Or):
            *others, node.test = node.test.values
            for value in reversed(others):
                node = syntax.placed(ast.If(ast.UnaryOp(ast.Not(), value), [node], []), node)
        return [node]

    if not sys.flags.optimize:
        syntax.rewrite_blocks(function.body, split)


def _call(name: str, like: ast.AST, *arguments: ast.expr) -> ast.expr:
    return syntax.placed(syntax.runtime_call(name, *arguments), like)


class _Expressions(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        """`a is b`. None has no stand-in."""
        self.generic_visit(node)
        operands = [node.left, *node.comparators]
        is_none = any(isinstance(operand, ast.Constant) and operand.value is None for operand in operands)
        if len(node.ops) > 1 or not isinstance(node.ops[0], (ast.Is, ast.IsNot)) or is_none:
            return node
        return _call("identical" if isinstance(node.ops[0], ast.Is) else "distinct", node, *operands)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        if all(isinstance(part, ast.Constant) for part in node.values):
            return node
        return _call("joined", node, *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.expr:
        spec = ast.Constant("") if node.format_spec is None else self.visit(node.format_spec)
        return _call("formatted", node, self.visit(node.value), ast.Constant(node.conversion), spec)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        is_arithmetic = not isinstance(node.op, ast.Mod) or isinstance(node.right, ast.Constant)
        return node if is_arithmetic else _call("modulo", node, node.left, node.right)

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        """A trace shows a value in an error's message by its name."""
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        is_plain = isinstance(node.msg, ast.Constant) and isinstance(node.msg.value, str)
        message = node.msg.value if is_plain else f"`assert {ast.unparse(node.test)}` fails at line {node.lineno}."  # type: ignore[union-attr]
        is_all = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
        parts = [self._check(part, message) for part in (node.test.values if is_all else [node.test])]  # type: ignore[attr-defined]
        node.test = syntax.placed(ast.BoolOp(ast.And(), parts), node.test) if is_all else parts[0]
        return node

    def _check(self, test: ast.expr, message: object) -> ast.expr:
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            value = _call("negated", test, _call("truth", test, self.visit(test.operand)))
        else:
            value = self.visit(test)
        return _call("holds", test, ast.Constant(str(message)), value)
