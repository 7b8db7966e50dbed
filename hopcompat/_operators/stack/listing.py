"""Whether two traces make the same calls, but for the tensors and the numbers that they are given."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.node import map_aggregate

from hopcompat._context import switches
from hopcompat._ir.records import Loop, Size
from hopcompat._staging.capture import Captured
from hopcompat._trace.variables import Role, Variable

Numbers = tuple[int | float | Size, ...]
# Each trip may have its own.
PER_TRIP = (Role.CAPTURED, Role.LAYER, Role.CONSTANT)


class Match(NamedTuple):
    """What another trace has in the place of the template's variables, and of the numbers in its calls."""

    variables: dict[Variable, Variable]
    numbers: dict[Node, Numbers]  # only where they differ


def is_number(argument: object) -> bool:
    return type(argument) in (int, float, Size)


def numbers_of(node: Node) -> Numbers:
    """Those of a call, or of all calls in a nested record."""
    if (record := node.meta.get("record")) is not None:
        return tuple(number for graph in record.graphs for inner in graph.nodes for number in numbers_of(inner))
    found: list[Any] = []
    map_aggregate((node.args, node.kwargs), found.append)
    return tuple(filter(is_number, found))


class _Text:
    """Some calls of a trace, with a blank for each number and for each use of what a trip may have of its own."""

    def __init__(self, captured: Captured, calls: Sequence[Node], results: Sequence[Any]) -> None:
        (trace,) = captured.traces
        self.calls = calls
        self.uses: list[Variable] = []
        self._carries = captured.carries
        self._variables = {node: variable for variable, node in trace.inputs.items()}
        self._labels: dict[Node, object] = {node: position for position, node in enumerate(calls)}
        self._labels.update({node: f"cotangent {i}" for i, node in enumerate(trace.cotangents.values())})
        lines = [_call(node, self._argument) for node in calls]
        self.text = repr([lines, map_aggregate(tuple(results), self._argument)])

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Node):
            argument = self._variables.get(argument) or ("value", self._labels.get(argument))
        if not isinstance(argument, Variable):
            return "number" if is_number(argument) else argument
        if argument in self._carries:
            return "carry", self._carries.index(argument), argument.spec
        if argument.role in PER_TRIP:
            self.uses.append(argument)
            return argument.role is Role.CONSTANT, argument.spec
        source = id(argument.source) if argument.role is Role.COLLECTOR else argument.source
        return argument.role, argument.name, argument.spec, None if argument.role is Role.ROW else source


def _call(node: Node, argument: Callable[[Any], Any]) -> object:
    position = node.args[1] if node.target is operator.getitem else None
    notes = [node.meta.get(key) for key in ("spec", "orders", "autograd")]
    return node.target, map_aggregate((node.args, node.kwargs), argument), position, notes, _inside(node)


def _inside(node: Node) -> object:
    """A nested record's calls. A transform differentiates them as they were traced, so there the numbers stay."""
    if (record := node.meta.get("record")) is None:
        return None
    labels = {inner: position for graph in record.graphs for position, inner in enumerate(graph.nodes)}

    def argument(value: Any) -> Any:
        is_blank = is_number(value) and not switches.transformed
        return ("value", labels[value]) if isinstance(value, Node) else "number" if is_blank else value

    layout = (record.carries, record.xs, record.checkpoints) if isinstance(record, Loop) else len(record.graphs)
    return layout, [_call(inner, argument) for inner in labels]


class Listing:
    def __init__(self, captured: Captured) -> None:
        self._captured, (self._trace,) = captured, captured.traces
        self._calls = [node for node in self._trace.graph.nodes if node.op == "call_function"]
        self._outputs = [(key, node, key in self._trace.quiet) for key, node in self._trace.outputs.items()]

    @cached_property
    def _whole(self) -> _Text:
        trace = self._trace
        flags = [key in trace.differentiable for key in trace.outputs]
        results = [self._outputs, flags, [*trace.gradients.items()], self._captured.differentiable, repr(trace.failure)]
        return _Text(self._captured, self._calls, [*results, [carry.requires_grad for carry in self._captured.carries]])

    @cached_property
    def _forward(self) -> _Text:
        needed = set(self._trace.outputs.values())
        for node in reversed(self._calls):
            needed.update(node.all_input_nodes if node in needed else ())
        return _Text(self._captured, [node for node in self._calls if node in needed], self._outputs)

    def match(self, other: Listing) -> Match | None:
        """If `other` does the same, forward and backward."""
        if other is self:
            return Match({variable: variable for variable in self._whole.uses}, {})
        found = _match(self._whole, other._whole)
        return found if found and len(set(found.variables.values())) == len(found.variables) else None

    def match_merged(self, other: Listing) -> Match | None:
        """If `other` computes the same with one tensor where this has two. Its backward then adds two gradients."""
        found = _match(self._forward, other._forward)
        if found is None or found.numbers or not found.variables.keys() >= set(self._whole.uses):
            return None
        return found if len(set(found.variables.values())) < len(found.variables) else None


def _match(ours: _Text, theirs: _Text) -> Match | None:
    variables = dict(zip(ours.uses, theirs.uses))
    if ours.text != theirs.text or any(variables[a] is not b for a, b in zip(ours.uses, theirs.uses)):
        return None
    numbers = {a: numbers_of(b) for a, b in zip(ours.calls, theirs.calls)}
    return Match(variables, {node: found for node, found in numbers.items() if repr(found) != repr(numbers_of(node))})
