"""Small changes to graphs, made without tracing."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, Node

from hopcompat._ir.records import Record, Spec, inputs, nested, outputs, with_graphs


def placeholder(graph: Graph, like: Spec) -> Node:
    node = graph.placeholder("input")
    node.meta["spec"] = like
    return node


def call(graph: Graph, like: Spec, target: Any, *args: Any) -> Node:
    node = graph.call_function(target, args)
    node.meta["spec"] = like
    return node


def call_record(
    graph: Graph, record: Record, operands: Sequence[Node], results: Sequence[Spec], **meta: Any
) -> list[Node]:
    node = graph.call_function(nested, tuple(operands))
    node.meta.update(meta, record=record)
    return [call(graph, like, operator.getitem, node, position) for position, like in enumerate(results)]


def inline(graph: Graph, other: Graph, arguments: Sequence[Node]) -> list[Node]:
    """Copy the calls of `other` to where `graph` inserts. Returns the copies of its outputs."""
    copies = dict(zip(inputs(other), arguments, strict=True))
    graph.graph_copy(other, copies)
    return [copies.get(node) for node in outputs(other)]  # type: ignore[misc]


def results_of(node: Node) -> dict[Node, int | None]:
    """The nodes that hold a call's tensors, with their positions. A call that gives one tensor holds it itself."""
    if "spec" in node.meta:
        return {node: None}
    return {user: user.args[1] for user in node.users if user.target is operator.getitem}  # type: ignore[misc]


def with_records(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """A copy of `graph`, with `change` applied to each graph of the records directly in it."""
    copy = Graph()
    copy.output(inline(copy, graph, [placeholder(copy, node.meta["spec"]) for node in inputs(graph)]))
    for node in copy.nodes:
        if (record := node.meta.get("record")) is not None:
            node.meta["record"] = with_graphs(record, map(change, record.graphs))
    return copy
