"""A loop's step as a trip that is handed its rows, so that it knows neither the loop's length nor its own number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph

from hopcompat._backends import copies
from hopcompat._ir.editing import call, placeholder, with_records
from hopcompat._ir.passes import extract
from hopcompat._ir.records import Loop, inputs, outputs, spec
from hopcompat._ir.scans import row_lookups
from hopcompat._ir.sizes import example_bytes

aten = torch.ops.aten

_LARGEST_GATHERED_ROW = 2**22  # A larger one is not worth a copy.


class RowSource(NamedTuple):
    """Where a step's row comes from, by positions among the loop's operands: an `xs`, or a table that one indexes."""

    table: int
    indices: int | None = None

    def rows(self, operands: Sequence[Tensor], start: int, stop: int, out: Tensor | None = None) -> Tensor:
        """The rows for these trips. If they have to be gathered, that is done into `out`."""
        if self.indices is None:
            return operands[self.table][start:stop]
        at = operands[self.indices][start:stop].flatten()
        into = None if out is None else out.squeeze(1)
        return torch.index_select(operands[self.table], 0, at, out=into).unsqueeze(1)


class Step(NamedTuple):
    """`graph` maps `(*carries, *rows of the outputs, *rows of the sources, *constants)` to the first two groups."""

    graph: Graph
    sources: list[RowSource]
    constants: list[int]  # positions among the loop's operands


def filled(row: Tensor, value: Tensor) -> Tensor:
    """As a graph's result, this is written to `row`. It copies, since `value` may be a carry that is overwritten."""
    return copies.distinct(value)


def step_of(loop: Loop, *, gathers: bool) -> Step:
    """With `gathers`, a lookup at a row of `xs`, as backward makes in all that forward kept, becomes a source."""
    graph = with_records(loop.step, lambda inner: inner)
    arguments, results, n, end = inputs(graph), outputs(graph), loop.carries, loop.carries + loop.xs
    lookups = row_lookups(Loop(graph, n, loop.xs)) if gathers else {}
    with graph.inserting_before(None):
        rows = [placeholder(graph, spec(y)) for y in results[n:]]
    with graph.inserting_before(graph.output_node()):
        results[n:] = [call(graph, spec(y), filled, row, y) for row, y in zip(rows, results[n:])]
    sources = {arguments[position]: RowSource(position) for position in range(n, end)}
    for node, positions in lookups.items():
        if example_bytes(spec(node)) <= _LARGEST_GATHERED_ROW:
            sources[node] = RowSource(*positions)
    state, candidates = arguments[:n] + rows, [*sources, *arguments[end:]]
    placeholders = inputs(extract(graph, state + candidates, results))[len(state) :]
    read = [node for node, given in zip(candidates, placeholders) if given.users]
    return Step(
        extract(graph, state + read, results),
        [sources[node] for node in read if node in sources],
        [arguments.index(node) for node in read if node not in sources],
    )


def idling(loop: Loop) -> Loop:
    """A while loop whose trips change nothing once it has ended. It carries everything twice: results, then starts.

    A trip computes its results from the starts, and takes them as the next starts unless they end the loop. A trip
    after the end thus repeats the last real one, on the same values: it meets no index or number that the loop did
    not meet, and leaves the random seed where it was.
    """
    graph = with_records(loop.step, lambda inner: inner)
    arguments, results = inputs(graph), outputs(graph)
    with graph.inserting_before(graph.output_node()):
        starts = [call(graph, spec(old), aten.where.self, results[0], new, old) for new, old in zip(results, arguments)]
    unread = [spec(result) for result in results]
    return Loop(extract(graph, [*unread, *arguments], results + starts), 2 * loop.carries)
