"""A loop's step as a trip that is handed its rows, so that it knows neither the loop's length nor its own number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat._backends import copies
from hopcompat._ir.editing import call, with_records
from hopcompat._ir.passes import extract
from hopcompat._ir.records import Loop, inputs, outputs, spec

aten = torch.ops.aten


class Source(NamedTuple):
    """Where a row comes from, by positions among the loop's operands: an `xs`, or a table at the indices in one."""

    table: int
    at: int | None = None

    def rows(self, operands: Sequence[Tensor], start: int, stop: int) -> Tensor:
        if self.at is None:
            return operands[self.table][start:stop]
        return operands[self.table].index_select(0, operands[self.at][start:stop].flatten()).unsqueeze(1)


class Step(NamedTuple):
    """`graph` maps `(*carries, *rows of the outputs, *rows of the sources, *constants)` to the first two groups."""

    graph: Graph
    sources: list[Source]
    constants: list[int]  # positions among the loop's operands


def filled(row: Tensor, value: Tensor) -> Tensor:
    """As a graph's result, this is written to `row`. `value` may be a carry that is overwritten first."""
    return copies.distinct(value)


def step_of(loop: Loop, *, gathers: bool) -> Step:
    """With `gathers`, a lookup at a row of `xs`, as backward makes in all that forward kept, becomes a source."""
    graph = with_records(loop.step, lambda inner: inner)
    arguments, n, end = inputs(graph), loop.carries, loop.carries + loop.xs
    results = outputs(graph)
    with graph.inserting_before(None):
        rows = [graph.placeholder("row") for _ in results[n:]]
    with graph.inserting_before(graph.output_node()):
        for row, y in zip(rows, results[n:]):
            row.meta["spec"] = spec(y)
        results[n:] = [call(graph, spec(y), filled, row, y) for row, y in zip(rows, results[n:])]
    sources = {arguments[position]: Source(position) for position in range(n, end)}
    if gathers:
        sources |= _lookups(graph, arguments, n, end)
    state = arguments[:n] + rows
    candidates = [*sources, *arguments[end:]]
    placeholders = inputs(extract(graph, state + candidates, results))[len(state) :]
    read = [node for node, placeholder in zip(candidates, placeholders) if placeholder.users]
    return Step(
        extract(graph, state + read, results),
        [sources[node] for node in read if node in sources],
        [arguments.index(node) for node in read if node not in sources],
    )


def _lookups(graph: Graph, arguments: list[Node], n: int, end: int) -> dict[Node, Source]:
    found = {}
    for node in graph.find_nodes(op="call_function", target=aten.index_select.default):
        table, dim, index = node.args
        while index.target in (aten.view.default, aten.reshape.default):
            index = index.args[0]
        is_one_row = dim == 0 and spec(index).shape in ((), (1,)) and spec(table).shape
        if table in arguments[end:] and index in arguments[n:end] and is_one_row:
            found[node] = Source(arguments.index(table), arguments.index(index))
    return found
