"""Finds the variables that the code after a loop may write in place, and those that may be second names.

A rolled loop's results are copies. Where a trace cannot tell which tensor a result is, only such a write shows that.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Iterator

from torch import Tensor

from hopcompat._roll.convert import syntax

# The methods whose result may have the memory of their tensor, or be an item of their container
_VIEWS = (
    *("as_strided", "chunk", "contiguous", "cpu", "cuda", "detach", "diagonal", "double", "expand", "expand_as"),
    *("flatten", "float", "get", "half", "items", "movedim", "narrow", "permute", "reshape", "reshape_as", "select"),
    *("split", "squeeze", "t", "to", "transpose", "unbind", "unflatten", "unfold", "unsqueeze", "values", "view"),
    *("view_as", "swapaxes"),
)
_TORCH = frozenset({"torch", "nn", "F", "init"})
_CHANGING = frozenset({"append", "clear", "extend", "insert", "pop", "setdefault", "update"})


def _roots(node: ast.AST | None) -> set[str]:
    """The variables whose memory this expression may have."""
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, (ast.Attribute, ast.Subscript, ast.Starred, ast.NamedExpr)):
        return set() if getattr(node, "attr", None) == "shape" else _roots(node.value)
    if isinstance(node, (ast.Tuple, ast.List, ast.IfExp, ast.BoolOp, ast.Dict)):
        return _all_roots(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call) and (syntax.is_runtime_call(node) or syntax.is_runtime_call(node.func)):
        return set() if syntax.is_runtime_call(node, "consume") else _all_roots(node.args)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return _roots(node.func.value) if node.func.attr in _VIEWS or _is_in_place(node.func.attr) else set()
    return set()


def _all_roots(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in nodes for name in _roots(node)}


def _is_in_place(method: str) -> bool:
    return method.endswith("_") and not method.endswith("__") and method != "requires_grad_"


def _is_opaque(node: ast.AST) -> bool:
    """Whether it calls something other than torch, which may keep its arguments or return a tensor that it has."""
    if not isinstance(node, ast.Call) or syntax.is_runtime_call(node):
        return False
    if isinstance(node.func, ast.Attribute):
        return not hasattr(Tensor, node.func.attr) and _roots(node.func).isdisjoint(_TORCH)
    return getattr(node.func, "id", "") not in ("len", "range", "isinstance", "print")


def _assignments(nodes: Iterable[ast.AST]) -> Iterator[tuple[ast.expr, ast.expr]]:
    def pairs(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            yield from itertools.chain.from_iterable(map(pairs, target.elts, value.elts))
        else:
            yield target, value

    for node in nodes:
        if isinstance(node, ast.Assign):
            yield from itertools.chain.from_iterable(pairs(target, node.value) for target in node.targets)
            yield from zip(node.targets, node.targets[1:])
        elif isinstance(node, ast.For):
            yield node.target, node.iter


def _kept(node: ast.AST) -> set[str]:
    """The variables that this call may keep, as a constructor does."""
    if not isinstance(node, ast.Call) or not _is_opaque(node):
        return set()
    return _all_roots([*node.args, *(keyword.value for keyword in node.keywords)])


def _escaping(node: ast.AST) -> set[str]:
    """The variables that this node gives to other code."""
    is_stored = isinstance(node, ast.Assign) and not all(isinstance(target, ast.Name) for target in node.targets)
    return _roots(getattr(node, "value", None)) if is_stored or isinstance(node, ast.Return) else _kept(node)


def _written(node: ast.AST) -> set[str]:
    """The variables through which this node writes to a tensor."""
    if isinstance(node, ast.AugAssign):
        return _roots(node.target)
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        return set() if isinstance(getattr(node.slice, "value", None), str) else _roots(node)
    if not isinstance(node, ast.Call):
        return set()
    found = _all_roots(keyword.value for keyword in node.keywords if keyword.arg == "out")
    if _is_in_place(getattr(node.func, "attr", "")):
        found |= _roots(node.func)
    if _is_in_place(getattr(node.func, "attr", "")) or any(keyword.arg == "inplace" for keyword in node.keywords):
        is_method = isinstance(node.func, ast.Attribute) and _roots(node.func).isdisjoint(_TORCH)
        found |= set() if is_method else _all_roots(node.args[:1])
    return found


def _numbers(function: ast.FunctionDef) -> set[str]:
    """The variables that only ever get arithmetic of literals and of each other. For them, `+=` writes to no tensor."""
    nodes = list(syntax.own_nodes(function.body))
    values = dict(_assignments(node for node in nodes if isinstance(node, ast.Assign) and len(node.targets) == 1))
    values |= {node.target: node.value for node in nodes if isinstance(node, ast.AugAssign)}
    stores = [node for node in ast.walk(function) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    shared = [node.names for node in ast.walk(function) if isinstance(node, (ast.Global, ast.Nonlocal))]
    otherwise_bound = syntax.bound(node for node in nodes if isinstance(node, (ast.alias, ast.pattern)))
    names = {store.id for store in stores}.difference(syntax.parameters(function.args), otherwise_bound, *shared)

    def is_number(node: ast.AST | None) -> bool:
        if isinstance(node, (ast.BinOp, ast.UnaryOp)):
            return all(is_number(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
        return isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and node.id in names)

    while others := {store.id for store in stores if not is_number(values.get(store))} & names:
        names -= others
    return names


def _changed(node: ast.AST) -> set[str]:
    """The variables through which this node changes a list, a dict or another object."""
    is_store = isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load)
    return _roots(node) if is_store or (isinstance(node, ast.Attribute) and node.attr in _CHANGING) else set()


class Afterwards:
    """What the rest of a function does to the variables of one of its loops."""

    def __init__(self, function: ast.FunctionDef, loop: ast.stmt) -> None:
        nodes, inside = list(syntax.own_nodes(function.body)), set(syntax.own_nodes([loop]))
        around = [node for node in nodes if isinstance(node, syntax.LOOPS) and loop in ast.walk(node)]
        before = [node for node in nodes[: nodes.index(loop)] if node not in inside]
        later = [node for node in nodes[nodes.index(around[0]) :] if node not in inside]
        self._links = [(_roots(target), _roots(value)) for target, value in _assignments(later)]
        self.changed = self._through_links({name for node in later for name in _changed(node)})
        self.escaping = self._through_links({name for node in later for name in _escaping(node)})
        starts = [(_roots(target), _roots(value) | _kept(value)) for target, value in _assignments(before)]
        second_names = [name for target, value in starts if value for name in target | value]
        second_names += _all_roots(target for target, value in _assignments(before) if _is_opaque(value))
        second_names += [name for node in before for name in _kept(node)]
        self.with_other_names = frozenset([*second_names, *syntax.parameters(function.args)])
        # A write to `x` after the loop reaches what the loop knows as a view that was taken before it.
        self._links += [*starts, *(link[::-1] for link in starts)]
        self.written = self._through_links({name for node in later for name in _written(node)} - _numbers(function))
        self.writes_others = not self.written.isdisjoint(syntax.names(loop) - syntax.bound([loop]))

    def _through_links(self, names: set[str]) -> frozenset[str]:
        """With the variables that these were assigned from."""
        while more := {name for target, value in self._links if target & names for name in value} - names:
            names |= more
        return frozenset(names)
