"""A `while_loop` over packed values. Beside the variables it carries the loop's item, and how many trips are left."""

from __future__ import annotations

import functools
from types import CodeType

import torch
from torch import Tensor

from hopcompat._operators.carry import Carry
from hopcompat._operators.peeling import Peeling
from hopcompat._operators.while_loop import While
from hopcompat._roll.collecting import Collecting
from hopcompat._roll.packing import BARE_NUMBER, Packed, pack
from hopcompat._roll.scans import Values, flat, names, split
from hopcompat._roll.sequences import Counted
from hopcompat._roll.sites import Signature
from hopcompat._roll.trips import AddsItems, State, Trip
from hopcompat._state.numbers import as_tensor

_ITEM, _STEP, _LEFT = "(the item)", "(its step)", "(the trips left)"


def counters(sequence: Counted, done: int, device: torch.device) -> Values:
    """For the trips after the first `done`. The items are numbers that change by a fixed step."""
    first, second = (pack(sequence.at(done + i), "item", device) for i in (0, 1))
    values = {_STEP: Packed([b - a for a, b in zip(first.tensors, second.tensors)], first.form), _ITEM: first}
    if sequence.count is not None:
        values[_LEFT] = Packed([as_tensor(sequence.count - done, device)], BARE_NUMBER)
    return values


def stretch(
    step: Trip | Collecting,
    trip: Trip,
    carry: State,
    counters: Values,
    most_trips: int | torch.SymInt | None,
    signature: Signature | None,
) -> tuple[State, int | None]:
    """The variables' last values, and the number of trips if the loop has only paused.

    With a `signature`, that and the trip's body are all that `step` holds, and a guard need not look into it.
    """
    values = carry | {key: packed for key, packed in counters.items() if key != _STEP}
    counting, device = _Counting(step, trip, values, counters[_STEP]), trip.device
    state = Carry(flat(values).tensors, device, "body_fn", functools.partial(names, values), None, True)
    loop = While("while_loop", counting.goes_on, counting, counting, state, device, Peeling.none())
    loop.references, loop.most_trips = functools.partial(step.references, carry), most_trips
    loop.holdings = None if signature is None else (signature, trip.body, *counters[_STEP].tensors)
    outcome = loop.stretch()
    tensors, paused = (outcome.carry.tensors, outcome.paused) if isinstance(outcome, While) else (outcome, None)
    return split([*tensors], flat(carry).form), paused


class _Counting:
    """The body and the test."""

    def __init__(self, step: Trip | Collecting, trip: Trip, values: Values, increment: Packed) -> None:
        self.step, self.trip, self.layout, self.increment = step, trip, flat(values).form, increment

    @property
    def __code__(self) -> CodeType:
        """`hopcompat.compile` tells loops apart by this."""
        return self.trip.body.__code__

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        carry = split(tensors, self.layout)
        item, left = carry.pop(_ITEM), carry.pop(_LEFT, None)
        new, items = self.step(carry, {"item": item})
        if items or self.trip.repeated:
            raise AddsItems("It adds to a list.")
        following = [number + step for number, step in zip(item.tensors, self.increment.tensors)]
        return *flat(new).tensors, *following, *([] if left is None else [left.tensors[0] - 1])

    def goes_on(self, *tensors: Tensor) -> Tensor:
        values, going = split(tensors, self.layout), self.trip.site.going
        flags = [] if going is None else [values[going].tensors[0]]
        flags += [values[_LEFT].tensors[0] > 0] if _LEFT in values else []
        return flags[0] & flags[-1] if flags else torch.ones((), dtype=torch.bool, device=self.trip.device)
