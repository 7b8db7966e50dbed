"""`states += (h,)` in a loop fills a list instead, whose items the tuple gets after the loop."""

from __future__ import annotations

import ast
import copy

from hopcompat._roll.convert import syntax


def defer(function: ast.FunctionDef) -> None:
    nodes = list(syntax.own_nodes(function.body))
    # A closure, or a handler, may read the variable while the loop runs.
    late = [node for node in nodes if isinstance(node, (*syntax.SCOPES, ast.GeneratorExp))]
    seen = (
        syntax.names(*late) | syntax.declared(function.body, ast.Global) | syntax.declared(function.body, ast.Nonlocal)
    )
    _defer_in(function.body, seen)


def _defer_in(block: list[ast.stmt], seen: set[str]) -> None:
    new: list[ast.stmt] = []
    for node in block:
        names = sorted(_only_grown(node) - seen) if isinstance(node, syntax.LOOPS) else []
        lists = {name: syntax.fresh(name) for name in names}
        for inner in syntax.blocks(node):
            syntax.rewrite_blocks(inner, lambda statement, lists=lists: _into_list(statement, lists))  # type: ignore[misc]
        for inner in () if hasattr(node, "handlers") else syntax.blocks(node):
            _defer_in(inner, seen | set(names))
        new += [*(syntax.assign(items, ast.List([], ast.Load()), node) for items in lists.values()), node]
        for name, items in lists.items():
            grown = syntax.assign(name, syntax.runtime_call("with_items", syntax.load(name), syntax.load(items)), node)
            new.append(syntax.placed(ast.If(syntax.runtime_call("plain", syntax.load(items)), [grown], []), node))
    block[:] = new


def _addition(node: ast.AST) -> tuple[list[ast.Name], ast.Tuple] | None:
    """The mentions of `t` in `t += (...)` or `t = t + (...)`, and what is added."""
    if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add):
        mentions, added = [node.target], node.value
    elif isinstance(node, ast.Assign) and isinstance(node.value, ast.BinOp) and isinstance(node.value.op, ast.Add):
        mentions, added = [*node.targets, node.value.left], node.value.right  # type: ignore[list-item]
    else:
        return None
    names = [mention for mention in mentions if isinstance(mention, ast.Name)]
    is_plain = len(names) == len(mentions) and len(syntax.names(*names)) == 1
    return (names, added) if is_plain and isinstance(added, ast.Tuple) else None


def _only_grown(loop: ast.stmt) -> set[str]:
    """The variables that the loop only adds tuples to, and compares with None."""
    nodes = list(ast.walk(loop))
    grown = [name for node in nodes if (addition := _addition(node)) for name in addition[0]]
    tests = [node for node in nodes if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Is, ast.IsNot))]
    allowed = {*grown, *(test.left for test in tests if getattr(test.comparators[0], "value", 0) is None)}
    return syntax.names(*grown) - {node.id for node in nodes if isinstance(node, ast.Name) and node not in allowed}


def _into_list(node: ast.stmt, lists: dict[str, str]) -> list[ast.stmt]:
    """An array or a list takes a tuple in another way, so any other value keeps the statement."""
    if (addition := _addition(node)) is None or (name := addition[0][0].id) not in lists:
        return [node]
    items = ast.List(copy.deepcopy(addition[1]).elts, ast.Load())
    instead = syntax.placed(ast.AugAssign(ast.Name(lists[name], ast.Store()), ast.Add(), items), node)
    return [syntax.placed(ast.If(syntax.runtime_call("is_tuple", syntax.load(name)), [instead], [node]), node)]
