"""Whether an exported program may forget what a call leaves in attributes that are no buffers.

It may if the next call does not read them: they are scratch, or `forward` resets them. Traces of two calls show that.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hopcompat import _compat, _context
from hopcompat._call import Call, Tree
from hopcompat._errors import HopCompatError
from hopcompat._program.stage import Lowering
from hopcompat._staging.capture import Capture
from hopcompat._staging.fingerprints import Fingerprint, fingerprint_of
from hopcompat._state.paths import Slot
from hopcompat._state.snapshot import Change, Snapshot, kept_by_classes
from hopcompat._state.types import Type
from hopcompat._trace import numbers, side_effects
from hopcompat._trace.session import Scope

Forward = Callable[[nn.Module], Tree]


class _Left(NamedTuple):
    """What a call leaves in a place."""

    slot: Slot
    type: Type
    had_tensors: bool
    stand_ins: list[Tensor]


class _Traced(NamedTuple):
    left: list[_Left]
    work: Hashable  # equal for two calls that compute the same
    reads_left: bool  # whether it depends on a tensor or a number that the call before left


class _IsRead(BaseException):
    """A call has looked into an object that the call before left."""


class _Unreadable:
    """It takes the place of such an object, and shows nothing but its class."""

    def __init__(self, kind: type) -> None:
        self.kind = kind

    def __getattribute__(self, name: str) -> object:
        if name == "__class__":
            return object.__getattribute__(self, "kind")
        if name.startswith("__"):  # Snapshots and pytrees ask for such names.
            raise AttributeError(name)
        raise _IsRead


def _unreadable(value: object) -> object:
    return _Unreadable(type(value)) if Type.of(value).holds_objects else value


def starts_afresh(module: nn.Module, forward: Forward, lost: Collection[Slot]) -> bool:
    """Whether a second call does what the first does, whatever the first left in `lost`."""
    try:
        left = _trace(module, forward, lost, []).left
        # A model may look at the shape of the tensor that it resets, and have no such trip the second time.
        first = _trace(module, forward, lost, [place for place in left if place.had_tensors])
        second = _trace(module, forward, lost, left)
    except (HopCompatError, IndexError, TypeError, _IsRead):
        return False
    return first.work == second.work and not first.reads_left and not second.reads_left


def runs_once_only(module: nn.Module, forward: Forward) -> bool:
    """Whether a second call raises whatever the data, as it does once a sampler has used up its steps."""
    lowerings: list[Lowering] = []
    with _context.observing(lowerings.append), contextlib.suppress(HopCompatError):
        _trace(module, forward, (), [])
    if not lowerings or any(lowering.call.kind == "while" for lowering in lowerings):
        return False
    with torch.random.fork_rng(), torch.no_grad(), contextlib.ExitStack() as stack:
        stack.callback(Snapshot(kept_by_classes(module)).restore)
        twin = copy.deepcopy(module, {id(t): t.detach().clone() for t in Snapshot([module]).tensors if not t.is_leaf})
        forward(twin)
        try:
            forward(twin)
        except IndexError:
            return True
    return False


def _trace(module: nn.Module, forward: Forward, lost: Collection[Slot], start: list[_Left]) -> _Traced:
    """One call, from a model whose places of `start` hold values of their types."""
    closure, keys = Snapshot([module]), {slot.place for slot in lost}
    stand_ins = [place.stand_ins for place in start]
    given = {id(tensor) for tensors in stand_ins for tensor in tensors}
    left: list[_Left] = []
    fingerprints: list[Fingerprint] = []
    others = Snapshot(kept_by_classes(module))

    def call(carry: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], Tree]:
        for place, tensors in zip(start, stand_ins):
            place.slot.set(place.type.form.build(iter(tensors), numbers.named(place.slot.name), _unreadable))
        result = forward(module)
        changes = [change for change in closure.restore() if not side_effects.is_memo(change)]
        left[:] = [_left(c.slot, c) for c in changes if c.slot is not None and c.slot.place in keys]
        fingerprints.append(
            fingerprint_of([result, *(change.after for change in sorted(changes, key=lambda c: c.name))], given)
        )
        return carry, None

    try:
        with torch.no_grad(), _context.following_assignments():
            Capture(Call("probe", "export", [call]), Scope(closure.names), closure.restore).trace()
    finally:
        closure.restore()
        others.restore()
    reads_left = not given.isdisjoint(fingerprints[-1].read)
    return _Traced(left, fingerprints[-1].calls, reads_left)


def _left(slot: Slot, change: Change) -> _Left:
    had_tensors = isinstance(change.before, Tensor) and isinstance(change.after, Tensor)
    held = Type.of(change.after)
    with _compat.outer_modes_off():
        return _Left(slot, held, had_tensors, [spec.zeros() for spec in held.specs])
