"""A graph for given values of its symbolic sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch.fx import Graph
from torch.fx.node import map_aggregate

from hopcompat._ir.marks import Custom
from hopcompat._ir.records import Branch, Record
from hopcompat._ir.sizes import Symbols, resolve, resolved


def specialized(graph: Graph, values: Symbols) -> Graph:
    new = Graph()
    new.output(new.graph_copy(graph, {}))
    for node in new.nodes:
        arguments: Any = map_aggregate((node.args, node.kwargs), partial(resolve, values))
        node.args, node.kwargs = arguments
        if "spec" in node.meta:
            node.meta["spec"] = resolved(values, node.meta["spec"])
        if "record" in node.meta:
            node.meta["record"] = specialized_record(node.meta["record"], values)
        if isinstance(rule := node.meta.get("rule"), Custom):
            node.meta["rule"] = _rule(rule, values)
    return new


def _rule(rule: Custom, values: Symbols) -> Custom:
    def method(graph: Callable[[], Graph]) -> Callable[[], Graph]:
        return cache(lambda: specialized(graph(), values))

    return dataclasses.replace(rule, backward=rule.backward and method(rule.backward), jvp=method(rule.jvp))


def specialized_record(record: Record, values: Symbols) -> Record:
    graphs = tuple(specialized(graph, values) for graph in record.graphs)
    return Branch(graphs) if isinstance(record, Branch) else dataclasses.replace(record, step=graphs[0])
