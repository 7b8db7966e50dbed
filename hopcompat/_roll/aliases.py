"""Operators return copies, where Python's variables and lists hold the tensors themselves.

That shows only if such a tensor is later written in place. These checks refuse the loops in which one is.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from hopcompat import _compat
from hopcompat._roll import outcomes
from hopcompat._roll.packing import Packed, Unrollable
from hopcompat._roll.sites import FLAG, Notes
from hopcompat._roll.variables import shown
from hopcompat._state.types import TENSOR
from hopcompat._trace.session import Session, current_session
from hopcompat._trace.variables import Role


def active_session() -> Session:
    session = current_session()
    assert session is not None
    return session


def _tensors(packed: Packed) -> Iterator[Tensor]:
    return (tensor for tensor, kind in zip(packed.tensors, packed.form.kinds) if kind == TENSOR)


def _storage(tensor: Tensor) -> int:
    lifted = active_session().lift(tensor)
    with _compat.disable_torch_function():
        return _compat.storage_of(lifted)


def _refusal(name: str) -> Unrollable:
    return Unrollable(
        f"`{name}` holds a tensor that has another name too, and that the loop writes in place. Give it a `.clone()`, "
        "or write `x = x + y` for `x += y`."
    )


def _unwritten_ties() -> list[tuple[str, Tensor]]:
    ties = outcomes.current.ties or []
    for name, tensor, version in ties:
        if _compat.version(active_session().lift(tensor)) != version:
            raise _refusal(name)
    return [(name, tensor) for name, tensor, _ in ties]


def note_side(notes: Notes, results: Mapping[Any, Packed]) -> None:
    """As a side of an `if`, or a nested trip, ends: which results and which outside tensors have two names."""
    session, ties = active_session(), _unwritten_ties()
    held = [(key, tensor) for key, packed in results.items() for tensor in _tensors(packed)]
    held = [(key, tensor) for key, tensor in held if not str(key).startswith(FLAG)]
    counts = collections.Counter(_storage(tensor) for _, tensor in (*held, *ties))
    for key, tensor in (*held, *ties):
        with _compat.disable_torch_function():
            owner = session.owner_of(session.lift(tensor))
        if owner is not None and owner.role in (Role.CAPTURED, Role.REBOUND):
            notes.tied_outside[id(owner.source)] = key, owner.source
        if owner is not None or counts[_storage(tensor)] > 1:
            notes.tied.add(key)


def tie(notes: Notes, results: Mapping[Any, Packed]) -> None:
    """After the `if` or the loop, for the trip or the side around it to check."""
    pairs = [(key, tensor) for key in notes.tied & results.keys() for tensor in _tensors(results[key])]
    if outcomes.current.ties is not None:
        for key, tensor in (*pairs, *notes.tied_outside.values()):
            version = _compat.version(active_session().lift(tensor))
            outcomes.current.ties.append((shown(str(key[0] if isinstance(key, tuple) else key)), tensor, version))


def check_trip(items: Mapping[tuple[str, int], Packed], overwritten: Iterable[Tensor]) -> None:
    """`overwritten` has the carries that the next trip will write to."""
    session = active_session()
    written = [held.tensor for held in session.stand_ins.values() if session.unwrap(held.tensor) is not held.start]
    storages = set(map(_storage, (*overwritten, *written)))
    added = [(name, tensor) for (name, _), packed in items.items() for tensor in _tensors(packed)]
    for name, tensor in (*_unwritten_ties(), *added):
        if _storage(tensor) in storages:
            raise _refusal(name)


def are_fresh(tensors: list[Tensor]) -> bool:
    """Whether each has memory of its own, which the trace has allocated."""
    session = active_session()
    with _compat.disable_torch_function():
        owners = [session.owner_of(session.lift(tensor)) for tensor in tensors]
    return not any(owners) and len(set(map(_storage, tensors))) == len(tensors)


def reaches(targets: list[Tensor]) -> bool:
    """Whether the trip has touched the memory of any of these, or two of them share it."""
    sources = [variable.source for variable in active_session().stand_ins if isinstance(variable.source, Tensor)]
    with _compat.disable_torch_function():
        storages = set(map(_compat.storage_of, targets))
        return len(storages) < len(targets) or not storages.isdisjoint(map(_compat.storage_of, sources))
