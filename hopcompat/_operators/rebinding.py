"""Assignments such as `self.ema = 0.9 * self.ema + x`, in code that Dynamo can trace. They travel as extra carries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from hopcompat._call import Function
from hopcompat._compat import pytree
from hopcompat._errors import StateError, fail
from hopcompat._interop import export_buffers
from hopcompat._results import join, same_type, sketch, split
from hopcompat._trees import leaves_like


class Place(Protocol):
    name: str
    is_buffer: bool

    def get(self) -> Any: ...
    def set(self, value: Any) -> None: ...


def can_carry(before: Any, after: Any) -> bool:
    """Whether both are tensors, or pytrees of them, of the same types."""
    expected, structure = pytree.tree_flatten(before)
    leaves = leaves_like(structure, after)
    if leaves is None or not all([leaf is None or isinstance(leaf, Tensor) for leaf in expected]):
        return False
    return all([same_type(a, b) for a, b in zip(expected, leaves)])


def held(places: Sequence[Place]) -> list[Tensor]:
    return [tensor for place in places for tensor in split(place.get())[0]]


def assign(places: Sequence[Place], tensors: Sequence[Tensor], exporting: bool = False) -> None:
    start = 0
    for place in places:
        old, layout = split(place.get())
        new = tensors[start : start + len(old)]
        start += len(old)
        if exporting and place.is_buffer:
            # An exported program keeps a write to a buffer, but loses an assignment.
            export_buffers.assign(old[0], new[0], place.set)
        else:
            place.set(join(layout, new))


def carrying(function: Function, places: Sequence[Place], count: int) -> Function:
    """`function` with what `places` hold after its own `count` carries. It leaves the places as they were."""

    def wrapped(carry: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], Any]:
        before = [place.get() for place in places]
        assign(places, carry[count:])
        new, result = function(carry[:count], x)
        new = list(new)
        for place, old in zip(places, before):
            value = place.get()
            if not can_carry(old, value):
                fail(StateError, changed_type(place.name, old, value))
            new += [leaf for leaf in leaves_like(pytree.tree_structure(old), value) or () if leaf is not None]
            place.set(old)
        return new, result

    return wrapped if places else function


def changed_type(name: str, before: Any, after: Any) -> str:
    return (
        f"The body assigns `{name}` a value of another type.\n  before: {sketch(before)}\n  after:  {sketch(after)}\n"
        "State keeps its structure, shape, dtype and device. Give it a value of the final type before the loop."
    )
