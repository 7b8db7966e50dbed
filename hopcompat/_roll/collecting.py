"""Lists as carries that grow. A scan's outputs will not do if a trip reads a whole list, or the loop has no length."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hopcompat._call import References
from hopcompat._roll.items import Segment, joined
from hopcompat._roll.packing import Differs, Packed
from hopcompat._roll.scans import Values
from hopcompat._roll.sites import Growing
from hopcompat._roll.trips import State, Trip

_ITEMS = "{}[...]"  # No variable has such a name.


def key(growing: Growing) -> str:
    return _ITEMS.format(growing.name)


@dataclass
class Collecting:
    """A trip whose carry has the rows of each list, the oldest first."""

    trip: Trip

    def __call__(self, carry: State, rows: Values) -> tuple[State, Values]:
        held = {growing.name: carry[key(growing)] for growing in self.trip.lists if key(growing) in carry}
        new, outputs = replace(self.trip, earlier=held)(self._own(carry), rows)
        for growing in self.trip.lists:
            added = _added(growing.name, outputs)
            if growing.name in held:
                new[key(growing)] = joined([*map(Segment, [held[growing.name], *added])], growing.name).padded
            elif added:
                raise Differs(f"It adds to `{growing.name}` in another way on each trip.")
        return {name: new[name] for name in carry}, {}

    def first_items(self, carry: State, rows: Values) -> tuple[State, Values]:
        """A step whose outputs have the types of the lists' items."""
        results = self.trip.results(carry, rows, {})
        found = {key(growing): results.get((growing.name, 0)) for growing in self.trip.lists}
        return carry, {name: packed.map(lambda t: t.new_zeros(t.shape[1:])) for name, packed in found.items() if packed}

    def references(self, carry: State) -> References:
        own = self._own(carry)
        references = self.trip.references(own)
        count = sum(len(packed.tensors) for name, packed in carry.items() if name not in own)
        return references._replace(uses=(*references.uses, *[None] * count))

    def _own(self, carry: State) -> State:
        ours = {key(growing) for growing in self.trip.lists}
        return {name: packed for name, packed in carry.items() if name not in ours}


def _added(name: str, outputs: Values) -> list[Packed]:
    """A traced trip gives one segment, perhaps with a mask. A real one gives an output for each item."""
    if (name, "rows") not in outputs:
        return [packed for (owner, _), packed in outputs.items() if owner == name]
    mask = outputs.get((name, "mask"))
    return [Segment(outputs[name, "rows"], None if mask is None else mask.tensors[0]).rows]
