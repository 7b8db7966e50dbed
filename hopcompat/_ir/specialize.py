"""A graph for given values of its symbolic sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

from torch import Tensor
from torch.fx import Graph
from torch.fx.node import Argument, map_aggregate

from hopcompat._ir.marks import Custom
from hopcompat._ir.records import Record, Size, Sized, with_graphs
from hopcompat._ir.sizes import Symbols, require, resolve, resolved
from hopcompat._state.local_sizes import SYMBOLIC


def specialized(graph: Graph, values: Symbols) -> Graph:
    new = Graph()
    new.output(new.graph_copy(graph, {}))
    for node in new.nodes:
        arguments: Any = map_aggregate((node.args, node.kwargs), partial(_argument, values))
        node.args, node.kwargs = arguments
        if "spec" in node.meta:
            node.meta["spec"] = resolved(values, node.meta["spec"])
        if "record" in node.meta:
            node.meta["record"] = specialized_record(node.meta["record"], values)
        if isinstance(rule := node.meta.get("rule"), Custom):
            node.meta["rule"] = _rule(rule, values)
    return new


def _argument(values: Symbols, argument: Argument) -> Argument:
    value = resolve(values, argument)
    return cast(Argument, Size(value)) if isinstance(value, SYMBOLIC) else value


def _rule(rule: Custom, values: Symbols) -> Custom:
    def method(graph: Callable[[], Graph]) -> Callable[[], Graph]:
        return cache(lambda: specialized(graph(), values))

    return dataclasses.replace(rule, backward=rule.backward and method(rule.backward), jvp=method(rule.jvp))


def specialized_scope(scope: Sized, sizes: Tensor) -> Graph:
    """Its graph for these values, which must meet its requirements."""
    values = dict(zip(scope.symbols, sizes.tolist()))
    require(scope, values)
    return specialized(scope.graphs[0], values)


def specialized_record(record: Record, values: Symbols) -> Record:
    if isinstance(record, Sized):
        requires = [old._replace(condition=_argument(values, old.condition)) for old in record.requires]  # type: ignore[arg-type]
        record = dataclasses.replace(record, requires=tuple(requires))
    return with_graphs(record, [specialized(graph, values) for graph in record.graphs])
