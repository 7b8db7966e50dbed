"""Collectives in a graph.

Every process must make the same collective calls, also one that has no use for the result. A graph keeps only what its
outputs depend on, so a *tie*, `where(flag, value, value)`, makes a value depend on a flag without changing it.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from hopcompat._compat.distributed import FUNCTIONAL_NAMESPACE
from hopcompat._ir.editing import call
from hopcompat._ir.records import Record, all_nodes, spec

aten = torch.ops.aten


def is_collective(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == FUNCTIONAL_NAMESPACE


def communicates(record: Record) -> bool:
    return any(map(is_collective, all_nodes(record)))


def is_tie(node: Node) -> bool:
    return node.target is aten.where.self and node.args[1] is node.args[2]


def tied(graph: Graph, value: Node, cause: Node) -> Node:
    """`value`, which now cannot be computed without `cause`."""
    flag = call(graph, spec(cause)._replace(shape=(), dtype=torch.bool), aten.any.default, cause)
    if spec(flag).device != spec(value).device:
        flag = call(graph, spec(flag)._replace(device=spec(value).device), aten._to_copy.default, flag)
        flag.kwargs = {"device": spec(value).device}
    return call(graph, spec(value), aten.where.self, flag, value, value)
