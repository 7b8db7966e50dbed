"""Rewrites inside one graph: equal calls become one, and a gradient that is mostly zeros is added where it is not."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from hopcompat._ir.editing import call
from hopcompat._ir.passes import extract
from hopcompat._ir.records import inputs, is_random, outputs, spec

aten = torch.ops.aten

# The gradient of a part -> how to take that part, and how to put it back
_PARTS = {
    aten.select_backward.default: (aten.select.int, aten.select_scatter.default),
    aten.slice_backward.default: (aten.slice.Tensor, aten.slice_scatter.default),
}
_ADDS_AT = (aten.index_add.default, aten.scatter_add.default)
_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)
# Each gives its first argument with a part replaced.
UPDATES = {
    aten._unsafe_index_put,
    aten.index_add,
    aten.index_copy,
    aten.index_fill,
    aten.index_put,
    aten.scatter,
    aten.scatter_add,
    aten.select_scatter,
    aten.slice_scatter,
}
READS = {aten.gather, aten.index, aten.index_select, aten.select, aten.slice}


def simplified(graph: Graph) -> Graph:
    """Changes `graph`, and returns a copy without dead code."""
    seen: dict[str, Node] = {}
    for node in list(graph.nodes):
        if not is_pure(node):
            continue
        with graph.inserting_before(node):
            new = _rewritten(graph, node) or seen.setdefault(_key(node), node)
        if new is not node:
            node.replace_all_uses_with(new)
            graph.erase_node(node)
    for node in list(graph.nodes):
        if getattr(node.target, "overloadpacket", None) in UPDATES:
            _read_first(node)
    return extract(graph, inputs(graph), outputs(graph))


def _read_first(update: Any) -> None:
    """Take parts of the old value before the update, which can then be made in place."""
    for user in [user for user in update.args[0].users if user > update]:
        is_ready = all(source < update for source in user.all_input_nodes)
        if is_ready and getattr(user.target, "overloadpacket", None) in READS:
            update.prepend(user)


def is_pure(node: Node) -> bool:
    """Whether a call may be moved, or be made once for several. A user's operator may do more than it declares."""
    is_ours = node.target is operator.getitem or str(node.target).startswith(("aten.", "prims."))
    return node.op == "call_function" and is_ours and not is_random(node)


def is_plain_sum(node: Node) -> bool:
    """Whether this adds two tensors that have its own shape and dtype."""
    if node.target is not aten.add.Tensor or node.kwargs or len(node.args) != 2:
        return False
    return all(isinstance(term, Node) and str(spec(term)) == str(spec(node)) for term in node.args)


def transpose(graph: Graph, matrix: Any) -> Node:
    if matrix.target is aten.t.default:
        return matrix.args[0]
    return call(graph, spec(matrix)._replace(shape=spec(matrix).shape[::-1]), aten.t.default, matrix)


def _key(node: Node) -> str:
    return f"{node.target} {map_aggregate((node.args, node.kwargs), lambda a: f'%{a}' if isinstance(a, Node) else a)}"


def _rewritten(graph: Graph, node: Any) -> Node | None:
    if node.target in (aten.alias.default, aten.detach.default):
        return node.args[0]
    if node.target is aten.t.default and node.args[0].target is aten.t.default:
        return node.args[0].args[0]
    if node.target in (aten.view.default, aten.expand.default) and str(spec(node)) == str(spec(node.args[0])):
        return node.args[0]
    if node.target is aten.copy.default and isinstance(new := node.args[1], Node) and str(spec(new)) == str(spec(node)):
        return new
    if is_plain_sum(node) and node.args[0] is not node.args[1]:
        return _added_in_part(graph, *node.args) or _added_in_part(graph, *reversed(node.args))
    return None


def _added_in_part(graph: Graph, total: Any, term: Any) -> Node | None:
    """`total + term` where `term` is zeros but for a part."""
    if len(term.users) > 1 or term.kwargs:
        return None
    if term.target in _PARTS:
        (take, put), (gradient, _, *where) = _PARTS[term.target], term.args
        part = call(graph, spec(gradient), take, total, *where)
        return call(graph, spec(total), put, total, call(graph, spec(part), aten.add.Tensor, part, gradient), *where)
    if spec(total).dtype in (torch.bfloat16, torch.float16):
        return None  # Torch rounds after each addition, and small ones to a large total would be lost.
    if term.target in _ADDS_AT or (term.target in _PUTS and term.args[3:] == (True,)):
        start = total if _is_zeros(term.args[0]) else None
        return start and call(graph, spec(total), term.target, start, *term.args[1:])
    return None


def _is_zeros(node: Node) -> bool:
    return node.target is aten.zeros.default or (node.target is aten.full.default and bool(node.args[1] == 0))


def are_equal(a: object, b: object, depth: int = 8) -> bool:
    """Whether two nodes are the same calls on the same values, as `~done` is each time that it is written."""
    a, b = _behind_copies(a), _behind_copies(b)
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(are_equal(x, y, depth) for x, y in zip(a, b))
    if not isinstance(a, Node) or not isinstance(b, Node):
        return type(a) is type(b) and repr(a) == repr(b)
    is_alike = is_pure(a) and depth > 0 and (a.target, a.kwargs) == (b.target, b.kwargs)
    return a is b or (is_alike and are_equal(a.args, b.args, depth - 1))


def _behind_copies(node: object) -> object:
    while isinstance(node, Node) and node.target is aten.clone.default:
        node = node.args[0]
    return node
