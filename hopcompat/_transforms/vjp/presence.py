"""Which cotangents of a backward graph are present. Autograd never visits what the loss does not reach.

Zeros are not the same as no cotangent: they give an unused parameter a gradient, and turn into NaN where they meet an
infinite derivative. This module is the analysis, and `masking.py` rewrites a graph by it.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hopcompat._ir import cotangents
from hopcompat._ir.collectives import is_tie
from hopcompat._ir.editing import call
from hopcompat._ir.passes import extract, zeros_node
from hopcompat._ir.records import Branch, Loop, inputs, nested, operand_specs, outputs, spec


class Presence(enum.Enum):
    PRIMAL = enum.auto()  # The value depends on no cotangent.
    ABSENT = enum.auto()
    PRESENT = enum.auto()
    MAYBE = enum.auto()  # The data decide, or the trip does.


PRIMAL, ABSENT, PRESENT, MAYBE = Presence
States = tuple[Presence, ...]


class Flow(NamedTuple):
    """How cotangents pass through a loop or a branch."""

    inside: States  # of its graphs' inputs, on any trip
    results: States


def either(states: Iterable[Presence]) -> Presence:
    """The state of a value that is computed from values in these states."""
    found = set(states)
    return next((state for state in (PRESENT, MAYBE, ABSENT) if state in found), PRIMAL)


def joined(states: Iterable[Presence]) -> Presence:
    """The state of a value that is one of several, as the result of a branch is."""
    found = set(states)
    return found.pop() if len(found) == 1 else PRESENT if found <= {PRIMAL, PRESENT} else MAYBE


def factors(node: Node) -> list[Node]:
    """The arguments that decide whether a call's result is present."""
    if node.target in (cotangents.caused_by, cotangents.written):
        end = 2 if node.target is cotangents.written else None
        return [source for source in node.args[1:end] if isinstance(source, Node)]
    return node.all_input_nodes[-1:] if is_tie(node) else node.all_input_nodes  # A tie's flag only orders calls.


def is_gate(node: Node, checks_items: bool) -> bool:
    """Whether the data may make this absent although its argument is present."""
    return node.target is cotangents.only_if or (checks_items and node.target is cotangents.of_item)


class Analysis:
    """The state of each node of a graph. With `checks_items`, a list's item may have no cotangent."""

    def __init__(self, graph: Graph, given: Sequence[Presence], checks_items: bool) -> None:
        self._checks_items = checks_items
        self.states = dict(zip(inputs(graph), given, strict=True))
        self.flows: dict[Node, Flow] = {}  # for the records that pass cotangents on one by one
        for node in graph.nodes:
            if node.op == "call_function":
                self.states[node] = self._state(node)
        self.results = tuple(ABSENT if node is None else self.states[node] for node in outputs(graph))

    def _state(self, node: Node) -> Presence:
        if node.target is cotangents.absent:
            return ABSENT
        if node.target is operator.getitem and (flow := self.flows.get(node.all_input_nodes[0])):
            return flow.results[node.args[1]]  # type: ignore[index]
        if node.target is nested and (flow := self._flow(node)):
            self.flows[node] = flow
        state = either(self.states[source] for source in factors(node))
        return MAYBE if state is PRESENT and is_gate(node, self._checks_items) else state

    def _flow(self, node: Node) -> Flow | None:
        """None if a cotangent steers the record, as one may in a custom backward. It then counts as one call."""
        record, checks = node.meta["record"], self._checks_items
        given = tuple(self.states[source] for source in node.args)  # type: ignore[index]
        if isinstance(record, Branch):
            flow = record.once(("flow", given, checks), lambda: _through_branch(record, given[1:], checks))
            return flow if given[0] is PRIMAL else None
        trips = _trips(operand_specs(node)[record.carries].shape[0]) if record.xs else (0, False)
        flow = record.once(("flow", given, trips, checks), lambda: _through_loop(record, given, *trips, checks))
        return flow if record.xs or flow.inside[0] is PRIMAL else None


def _trips(length: int) -> tuple[int, bool]:
    """How many trips a scan is sure to make, and whether it makes no more."""
    if isinstance(length, int):
        return length, True
    return next((least for least in (2, 1) if statically_known_true(length >= least)), 0), False


def _through_branch(branch: Branch, given: States, checks_items: bool) -> Flow:
    arms = [Analysis(graph, given, checks_items).results for graph in branch.graphs]
    return Flow(given, tuple(map(joined, zip(*arms))))


def _through_loop(loop: Loop, given: States, least: int, is_exact: bool, checks_items: bool) -> Flow:
    """Follows the carries from trip to trip until their states repeat."""
    n = loop.carries
    carries: list[States] = [given[:n]]
    ys: list[States] = []
    while len(ys) < max(least, 1) or not is_exact:
        results = Analysis(loop.step, carries[-1] + given[n:], checks_items).results
        ys.append(results[n:])
        if results[:n] in carries:
            start = carries.index(results[:n])
            break
        carries.append(results[:n])
    else:
        start = len(carries) - 1
    first = least if least < start else start + (least - start) % (len(carries) - start)
    finals = [carries[first]] if is_exact else carries[min(least, start) :]

    def stacked(column: Sequence[Presence]) -> Presence:
        """A stack has a cotangent if any of its rows has."""
        if set(column) in ({PRIMAL}, {ABSENT}):
            return column[0]
        return PRESENT if {PRESENT, PRIMAL} & set(column[:least]) else ABSENT if is_exact and not least else MAYBE

    inside = tuple(map(joined, zip(*carries)))
    return Flow(inside + given[n:], (*map(joined, zip(*finals)), *map(stacked, zip(*ys))))


def without_cotangents(vjp: Graph, first: int, live: Collection[int]) -> Graph:
    """`vjp` without the calls that only absent cotangents reach. Of the inputs from `first` on, `live` are given."""
    graph = extract(vjp, inputs(vjp), outputs(vjp))
    states = {node: PRESENT if i in live else ABSENT for i, node in enumerate(inputs(graph)[first:])}
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        states[node] = either(states.get(source, PRIMAL) for source in factors(node))
        for source in () if states[node] is ABSENT else node.all_input_nodes:
            if states.get(source) is ABSENT:
                with graph.inserting_before(node):
                    zeros = call(graph, spec(source), cotangents.absent, zeros_node(graph, spec(source)))
                node.replace_input_with(source, zeros)
    return extract(graph, inputs(graph), [None if states.get(node) is ABSENT else node for node in outputs(graph)])
