"""`f(x)` becomes `reach(f)(x)`, which is how conversion gets to submodules and helpers."""

from __future__ import annotations

import ast

from hopcompat._roll.convert import syntax


def name_super(function: ast.FunctionDef, has_class: bool) -> None:
    """A bare `super()` looks at its frame, which a loop's body no longer shares with the method."""
    arguments = [*function.args.posonlyargs, *function.args.args]
    for node in syntax.own_nodes(function.body) if has_class and arguments else ():
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super" and not node.args:
            node.args = [syntax.placed(syntax.load(name), node) for name in ("__class__", arguments[0].arg)]


class _Identities(ast.NodeTransformer):
    """`a is b` becomes a call, since a traced trip has stand-ins in the place of both. None needs none."""

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        operands = [node.left, *node.comparators]
        is_none = any(isinstance(operand, ast.Constant) and operand.value is None for operand in operands)
        if len(node.ops) > 1 or not isinstance(node.ops[0], (ast.Is, ast.IsNot)) or is_none:
            return node
        name = "identical" if isinstance(node.ops[0], ast.Is) else "distinct"
        return syntax.placed(syntax.runtime_call(name, *operands), node)


def divert_identities(function: ast.FunctionDef) -> None:
    function.body = [_Identities().visit(statement) for statement in function.body]


def reach(function: ast.FunctionDef) -> None:
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    for node in nodes:
        if isinstance(node, ast.Call) and not syntax.is_runtime_call(node) and not syntax.is_runtime_call(node.func):
            node.func = syntax.placed(syntax.runtime_call("reach", node.func), node)
