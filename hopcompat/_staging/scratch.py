"""Places that every trip writes before it reads them. In a trace they get a first value that nothing reads.

That spares an exported loop a peeled trip, which a `while_loop` might not make.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hopcompat import _context, _trees
from hopcompat._call import Call, Function, Tree
from hopcompat._ir.records import Spec
from hopcompat._staging.capture import Capture
from hopcompat._staging.fingerprints import Fingerprint, fingerprint_of
from hopcompat._state.paths import Slot
from hopcompat._state.snapshot import Change, Snapshot
from hopcompat._state.types import Type
from hopcompat._trace.numbers import named
from hopcompat._trace.session import Scope


def fillers(call: Call, changes: Sequence[Change]) -> dict[Slot, Tree] | None:
    """A first value for each of the places, if the call's functions do the same with it as with what is there now."""
    types = {c.slot: Type.of(c.after) for c in changes if c.slot and not c.slot.is_contents}
    if len(types) < len(changes) or any(t.holds_objects or t.kinds or not t.specs for t in types.values()):
        return None
    values = {slot: t.form.build(map(_filler, t.specs), named(slot.name)) for slot, t in types.items()}
    as_they_are = _fingerprints(call, {}, list(values))
    filled = _fingerprints(call, values, list(values))
    given = set(map(id, _trees.leaves(list(values.values()))))
    is_scratch = all(a.calls == b.calls and given.isdisjoint(b.read) for a, b in zip(as_they_are, filled))
    return values if is_scratch else None


def _filler(like: Spec) -> Tensor:
    """It shows if a loop makes no trip and the place is read afterwards."""
    return torch.full(like.shape, math.nan if like.dtype.is_floating_point else 0, dtype=like.dtype, device=like.device)


def _fingerprints(call: Call, values: dict[Slot, Tree], places: list[Slot]) -> list[Fingerprint]:
    given = set(map(id, _trees.leaves(list(values.values()))))
    closure, keys, fingerprints = Snapshot(call.functions), {slot.place for slot in places}, {}

    def noting(position: int) -> Function:
        def function(carry: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], Tree]:
            for slot, value in values.items():
                slot.set(value)
            before = [slot.get() for slot in places]
            returned = call.functions[position](carry, x)
            assigned = [slot.get() for slot, old in zip(places, before) if slot.get() is not old]
            others = [c for c in closure.restore() if c.slot is None or c.slot.place not in keys]
            fingerprints[position] = fingerprint_of([returned, assigned, [change.after for change in others]], given)
            return carry, None

        return function

    probe = dataclasses.replace(call, kind="probe", functions=[*map(noting, range(len(call.functions)))])
    try:
        with torch.no_grad(), _context.setting(observers=()):
            Capture(probe, Scope(closure.names), closure.restore).trace()
    finally:
        closure.restore()
    return list(fingerprints.values())
