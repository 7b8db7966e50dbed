"""The first loop of a stack: as many layers as do the same, or as many repeats of a few, as one traced call."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hopcompat import _compat, _context
from hopcompat._call import Ending, Tree
from hopcompat._errors import StateError, describe
from hopcompat._operators.layer_call import Layer, modules_of
from hopcompat._operators.stack.effects import Effects, Reader
from hopcompat._operators.stack.lifting import Lifter
from hopcompat._operators.stack.listing import Match, numbers_of
from hopcompat._operators.stack.trips import FoundCarry, LayerTrace, Stack, Trip, Trips, source_of
from hopcompat._operators.structural_equality import Comparison
from hopcompat._staging import aliasing
from hopcompat._staging.fixed_point import Settled
from hopcompat._trace.variables import Role, Variable


class Applied(NamedTuple):
    """What a loop gives beside its carry."""

    layers: int
    period: int  # how many of them its step holds
    cause: str  # why it ends before the stack does
    result: tuple[Tree] | None  # what the last layer returned, if that is not of the carry's type


@dataclass
class _Group:
    trips: list[Trip]
    template: LayerTrace
    matches: list[Match]

    @property
    def layers(self) -> int:
        return len(self.trips) * len(self.template.layers)

    def column(self, variable: Variable) -> list[Tensor]:
        return [trip.own(source_of(match.variables[variable])) for trip, match in zip(self.trips, self.matches)]


def first_loop(stack: Stack, start: int) -> Settled:
    """`start` is the number of the first of these layers in the user's stack."""
    while True:
        with contextlib.suppress(FoundCarry):
            group = _best_group(stack)
            break
    with stack.setting.tracing():
        return _merged(group, stack, start)


def _best_group(stack: Stack) -> _Group:
    with Trips(stack, 1) as singles:
        group = _longest(singles)
        period = _period(singles, stack.layers, group.layers)
    if period is None:
        return group
    with Trips(stack, period) as trips:
        repeats = _longest(trips)
    return repeats if len(repeats.trips) > 1 else group


def _period(singles: Trips, layers: Sequence[Layer], run: int) -> int | None:
    """The least, from the `run` of alike layers on, that makes a smaller program than a loop for each run would."""
    builds = [*map(_build, layers)] if 2 * run <= len(layers) else []

    def alike(first: int, second: int) -> bool:
        a, b = singles[first].traced, singles[second].traced
        return builds[first] == builds[second] and a.listing.match(b.listing) is not None

    for period in range(max(run, 2), len(layers) // 2 + 1):
        if builds[:period] == builds[period : 2 * period] and all(alike(i, i + period) for i in range(period)):
            runs = 1 + sum(not alike(i, i + 1) for i in range(period - 1))
            return period if period <= runs * (len(layers) // period) else None
    return None


def _build(layer: Layer) -> list[object]:
    """Layers that differ in this are not worth tracing in search of a period."""
    tables = [(_compat.module_class(module), _compat.parameters_of(module)) for module in modules_of(layer)]
    with _compat.disable_torch_function():
        return [
            (kind, [describe(p) for p in held.values() if not torch.nn.parameter.is_lazy(p)]) for kind, held in tables
        ]


def _longest(trips: Trips) -> _Group:
    first = trips[0]
    group = _matched([first], first.traced)
    assert group is not None
    for number in range(1, len(trips) if first.traced.effects.result is None else 1):
        trip = trips[number]
        if trip.is_dependent or trip.traced.effects.result is not None:
            break
        if (match := _match(group.template, trip)) is not None:
            group.trips.append(trip)
            group.matches.append(match)
        elif (finer := _matched([*group.trips, trip], trip.traced)) is not None:
            group = finer
        else:
            break
    if not _shares_written_memory(group):
        return group

    def first_few(count: int) -> _Group:
        return _Group(group.trips[:count], group.template, group.matches[:count])

    counts = range(2, len(group.trips) + 1)
    return first_few(1 + bisect.bisect(counts, False, key=lambda count: _shares_written_memory(first_few(count))))


def _matched(trips: list[Trip], template: LayerTrace) -> _Group | None:
    matches = []
    for trip in trips:
        if (match := _match(template, trip)) is None:
            return None
        matches.append(match)
    return _Group(trips, template, matches)


def _match(template: LayerTrace, trip: Trip) -> Match | None:
    if template.places != trip.traced.places:
        return None
    if (match := template.listing.match(trip.traced.listing)) is not None:
        return match
    # Layers that hold the same have the same backward, although their traces do not show it.
    merged = template.listing.match_merged(trip.traced.listing)
    covers = merged and all(a.requires_grad >= b.requires_grad for a, b in merged.variables.items())
    return merged if covers and Comparison().difference(template.layers, trip.layers) is None else None


def _per_trip(variable: Variable, column: list[Tensor]) -> Variable:
    is_shared = all(tensor is column[0] for tensor in column)
    role, source = (Role.CAPTURED, column[0]) if is_shared else (Role.LAYER, column)
    return dataclasses.replace(variable, role=role, source=source)


def _shares_written_memory(group: _Group) -> bool:
    """Whether a trip writes what another reads or writes, unless that is one tensor for all of them."""
    captured = group.template.outcome.captured
    used = [variable for variable in group.matches[0].variables if variable.role is not Role.CONSTANT]
    merged = {variable: _per_trip(variable, group.column(variable)) for variable in used}
    written = [merged.get(variable, variable) for variable in captured.traces[0].written]
    try:
        aliasing.check_inputs([*captured.carries, *merged.values()], written)
    except StateError:
        return True
    return False


def _merged(group: _Group, stack: Stack, start: int) -> Settled:
    """The template's trace, changed so that it serves all trips."""
    outcome, count = group.template.outcome, len(group.trips)
    captured, (trace,) = outcome.captured, outcome.captured.traces
    touched = [tensor for trip in group.trips for tensor in trip.touched]
    lifter = Lifter(trace)
    for node in dict.fromkeys(node for match in group.matches for node in match.numbers):
        usual = numbers_of(node)
        lifter.lift(node, [match.numbers.get(node, usual) for match in group.matches])
    for variable, (role, source) in {v: _role_and_source(group, v) for v in group.matches[0].variables}.items():
        variable.role, variable.source = role, source
    counter = next(variable for variable in captured.others if variable.name == "(layer)")
    counter.source = list(range(count))
    captured.others += lifter.rows.values()
    for lowering in group.template.lowerings:
        for observer in _context.switches.observers:
            observer(lowering)
    objects = [trip.own(value) for trip in group.trips for value in trip.traced.objects]
    finish = _Finish(
        [(trip.traced.effects, len(trip.traced.objects)) for trip in group.trips],
        [isinstance(output, torch.SymInt) for output in group.template.outputs],
        Applied(group.layers, len(group.template.layers), _cause(stack.layers, group.layers, start), None),
    )
    ending = Ending(objects, finish)
    call = dataclasses.replace(outcome.call, xs=(), length=count, ending=ending, note=_note(finish.applied, start))
    return outcome._replace(call=call, touched=touched)


def _role_and_source(group: _Group, variable: Variable) -> tuple[Role, object]:
    if variable.role is not Role.CONSTANT:
        merged = _per_trip(variable, group.column(variable))
        return merged.role, merged.source
    values = [match.variables[variable].source for match in group.matches]
    return (Role.CONSTANT, values[0]) if len(set(map(repr, values))) == 1 else (Role.ROW, values)


def _cause(layers: Sequence[Layer], count: int, start: int) -> str:
    if count == len(layers):
        return ""
    difference = Comparison().difference(layers[count - 1], layers[count])
    reason = "it is given something else, or uses what an earlier layer changes" if difference is None else difference
    return f"`layers[{start + count}]` does not continue the loop of `layers[{start + count - 1}]`: {reason}"


def _note(applied: Applied, start: int) -> str:
    if not start and not applied.cause and applied.period == 1:
        return ""
    trips = applied.layers // applied.period
    each = f" of {applied.period} layers" if applied.period > 1 else ""
    span = f"`layers[{start}:{start + applied.layers}]` run as {trips} trip{'s' * (trips > 1)}{each}."
    return f"The stack is cut in groups: {span} {applied.cause}{'.' * bool(applied.cause)}".rstrip()


@dataclass(frozen=True)
class _Finish:
    """Makes the layers' changes to Python objects, in their order. It holds nothing of the user's."""

    trips: list[tuple[Effects, int]]  # each with the number of its objects
    is_size: list[bool]  # for each output
    applied: Applied

    def __call__(self, stacked: list[Tensor], objects: Sequence[object]) -> Applied:
        columns = [y.tolist() if is_size else _rows(y) for y, is_size in zip(stacked, self.is_size)]
        for number, (effects, count) in enumerate(self.trips):
            reader, objects = Reader([column[number] for column in columns], objects[:count]), objects[count:]
            reader.follow(effects)
            if effects.result is not None:
                return self.applied._replace(result=(reader.value(effects.result),))
        return self.applied


def _rows(stacked: Tensor) -> list[Tensor]:
    """Each in memory of its own, so that it may be written."""
    return [row.clone() for row in stacked.unbind()]
