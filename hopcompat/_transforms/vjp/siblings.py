"""Which results of a record are computed from other results.

In Python the gradient at such a result includes what comes back through the others. A record gives its results side by
side, so there it does not.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from hopcompat._ir.records import Branch, Loop, Record, inputs, nested, outputs

aten = torch.ops.aten

# How a list's items become rows
_ROW_CALLS = {aten.unsqueeze, aten.squeeze, aten.view, aten._unsafe_view, aten.flip, aten.clone, aten.cat}


class Relation(NamedTuple):
    """What one result may have to do with the operands and the other results, for some data."""

    same: frozenset[int]  # the operands that it may be
    reads: frozenset[int]  # the operands that it may be computed from
    feeds: frozenset[int]  # the results that may be computed from it; itself, if one of its rows is from another

    def joined(self, other: Relation) -> Relation:
        return Relation(*map(operator.or_, self, other))


def relations(record: Record, by_item: bool) -> list[Relation]:
    """With `by_item`, a stack counts as the values in its rows, and not as a new tensor."""
    return record.once(("relations", by_item), lambda: _Walk(by_item).record(record))


def last_rows(record: Record, carry: int) -> list[int]:
    """The stacks whose last row is this final carry, and whose other rows are older than it."""
    if not isinstance(record, Loop) or carry >= record.carries:
        return []
    if any(position < record.carries for position in relations(Branch((record.step,)), False)[carry].same):
        return []
    results = outputs(record.step)

    def is_carry(node: Node) -> bool:
        is_wrapped = node.target in (aten.unsqueeze.default, aten.alias.default)
        return node is results[carry] or (is_wrapped and is_carry(node.all_input_nodes[0]))

    return [position for position in range(record.carries, len(results)) if is_carry(results[position])]


class _Value(NamedTuple):
    """Each tensor that is made has one bit."""

    identity: int  # the tensors that it may be
    ancestry: int  # those, and all that they are computed from
    feeds_itself: bool = False


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _together(rows: Sequence[_Value]) -> _Value:
    is_chain = any(a.identity & b.ancestry for a, b in itertools.permutations(rows, 2))
    identity, ancestry = _union(row.identity for row in rows), _union(row.ancestry for row in rows)
    return _Value(identity, ancestry, is_chain or any(row.feeds_itself for row in rows))


def _related(operands: Sequence[_Value], results: Sequence[_Value]) -> list[Relation]:
    return [
        Relation(
            frozenset(i for i, operand in enumerate(operands) if operand.identity & result.identity),
            frozenset(i for i, operand in enumerate(operands) if operand.identity & result.ancestry),
            frozenset(
                k
                for k, other in enumerate(results)
                if (result.feeds_itself if k == j else result.identity & other.ancestry)
            ),
        )
        for j, result in enumerate(results)
    ]


class _Walk:
    def __init__(self, by_item: bool) -> None:
        self._by_item, self._bits = by_item, itertools.count()

    def record(self, record: Record) -> list[Relation]:
        options = self._trips(record) if isinstance(record, Loop) else [*map(self._graph, record.graphs)]
        return [functools.reduce(Relation.joined, column) for column in zip(*options)]

    def _new(self, sources: Iterable[_Value] = ()) -> _Value:
        bit = 1 << next(self._bits)
        return _Value(bit, bit | _union(source.ancestry for source in sources))

    def _trips(self, loop: Loop) -> list[list[Relation]]:
        """After each number of trips, up to one by which a value has had time to pass through every carry."""
        step, n = self._graph(loop.step), loop.carries
        operands = [self._new() for _ in inputs(loop.step)]
        carries, trips = operands[:n], []
        options = [] if loop.xs else [_related(operands, carries)]
        for _ in range(n + 2):
            results = self._applied(step, carries + operands[n:])
            carries = results[:n]
            trips.append(results[n:])
            stacks = [_together(rows) if self._by_item else self._new(rows) for rows in zip(*trips)]
            options.append(_related(operands, carries + stacks))
        return options

    def _graph(self, graph: Graph) -> list[Relation]:
        values = {node: self._new() for node in inputs(graph)}
        several: dict[Node, list[_Value]] = {}
        for node in [node for node in graph.nodes if node.op == "call_function"]:
            if node.target is nested:
                record = node.meta["record"]
                operands = [values[source] for source in node.args[isinstance(record, Branch) :]]
                several[node] = self._applied(relations(record, self._by_item), operands)
            elif node.target is operator.getitem and node.args[0] in several:
                values[node] = several[node.args[0]][node.args[1]]
            elif node.target is aten.alias.default:
                values[node] = values[node.args[0]]
            elif self._by_item and getattr(node.target, "overloadpacket", None) in _ROW_CALLS:
                rows = node.args[0] if isinstance(node.args[0], (list, tuple)) else node.args[:1]
                values[node] = _together([values[row] for row in rows])
            else:
                values[node] = self._new(values[source] for source in node.all_input_nodes)
        return _related([values[node] for node in inputs(graph)], [values[node] for node in outputs(graph)])

    def _applied(self, known: Sequence[Relation], operands: Sequence[_Value]) -> list[_Value]:
        own = [self._new(operands[i] for i in relation.reads) for relation in known]
        return [
            _Value(
                own[k].identity | _union(operands[i].identity for i in relation.same),
                own[k].ancestry | _union(own[j].identity for j, other in enumerate(known) if k in other.feeds),
                k in relation.feeds or any(operands[i].feeds_itself for i in relation.same),
            )
            for k, relation in enumerate(known)
        ]
