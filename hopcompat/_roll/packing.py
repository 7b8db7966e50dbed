"""A variable's value as an operator takes it: tensors, and the Python around them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopcompat import _trees
from hopcompat._compat import pytree
from hopcompat._errors import describe
from hopcompat._ir.records import Spec
from hopcompat._operators.routing import differs_by_lane
from hopcompat._roll import outcomes
from hopcompat._state.numbers import as_tensor, kind_of, moved
from hopcompat._state.types import IMMUTABLE, NUMBER, TENSOR, Constant, Form, Type
from hopcompat._trace.numbers import Number
from hopcompat._trace.session import current_session


class Unrollable(Exception):
    """Rolling the loop would not give what Python gives. The message says why, and what to write."""


class Differs(Unrollable):
    """A value has one type here and another there."""


class Opaque(Unrollable):
    """A value is an object that no operator can hand on."""


class Kept(int):
    """The position of one of the objects that the running loops keep. A program holds this in its place."""

    def __repr__(self) -> str:
        return "the same object"


@dataclass(eq=False)
class Packed:
    """As a pytree its form is part of its structure, which a kept program remembers."""

    tensors: Sequence[Tensor]
    form: Form

    @property
    def type(self) -> Type:
        return Type(self.form, tuple(map(Spec.of, self.tensors)))

    def map(self, function: Callable[[Tensor], Tensor]) -> Packed:
        return Packed([*map(function, self.tensors)], self.form)


class _Position(NamedTuple):
    """In the name of a carry"""

    text: str

    def __str__(self) -> str:
        return self.text


def _with_keys(packed: Packed) -> tuple[list[tuple[Any, Tensor]], Form]:
    is_bare = packed.form.structure is None
    return [(_Position("" if is_bare else f"[{i}]"), tensor) for i, tensor in enumerate(packed.tensors)], packed.form


pytree.register_pytree_node(
    Packed,
    lambda packed: (list(packed.tensors), packed.form),
    lambda tensors, form: Packed(list(tensors), form),
    flatten_with_keys_fn=_with_keys,
)

BARE_TENSOR, BARE_NUMBER = Form(None, (TENSOR,)), Form(None, (NUMBER,))


def pack(value: object, name: str, device: torch.device) -> Packed:
    """Numbers go to `device`."""
    if isinstance(value, Tensor):
        return Packed([value], BARE_TENSOR)
    if type(value) is tuple and all([isinstance(part, Tensor) for part in value]):
        return Packed(value, _tuple_form(len(value)))
    if type(value) in (bool, int, float):
        return Packed([as_tensor(value, device)], BARE_NUMBER)
    kept = {id(held): Kept(position) for position, held in enumerate(outcomes.current.kept)}
    values, structure = _trees.flatten(value, is_leaf=lambda leaf: isinstance(leaf, torch.Size) or id(leaf) in kept)
    tensors: list[Tensor] = []
    leaves: list[str | Constant] = []
    for leaf in values:
        if id(leaf) in kept or (isinstance(leaf, IMMUTABLE) and not kind_of(leaf)):
            leaves.append(Constant(kept.get(id(leaf), leaf)))
        elif isinstance(leaf, Tensor) or kind_of(leaf):
            tensors.append(leaf if isinstance(leaf, Tensor) else as_tensor(leaf, device))
            leaves.append(TENSOR if isinstance(leaf, Tensor) else NUMBER)
        else:
            raise Opaque(
                f"`{name}` holds a {describe(leaf)}, and only tensors, numbers and containers of them can change in a "
                "rolled loop. Keep the tensors that it is made from."
            )
    return Packed(tensors, Form.of(structure, leaves))


@functools.cache
def _tuple_form(length: int) -> Form:
    return Form(pytree.tree_structure((0,) * length), (TENSOR,) * length)


def gathered(parts: Sequence[Packed]) -> Packed:
    """The tuple of their values."""
    if all([part.form.structure is None for part in parts]):
        form = _tuple_form(len(parts)).structure
    else:
        form = _trees.flatten(tuple(part.form.around([0] * len(part.form.leaves)) for part in parts))[1]
    leaves = tuple(leaf for part in parts for leaf in part.form.leaves)
    return Packed([tensor for part in parts for tensor in part.tensors], Form(form, leaves))


def unpack(packed: Packed, name: str) -> Any:
    if packed.form is BARE_TENSOR:
        return packed.tensors[0]

    def number(tensor: Tensor) -> object:
        if current_session() is not None:
            return Number(tensor, name)
        return tensor if differs_by_lane(tensor) else tensor.item()

    return packed.form.build(iter(packed.tensors), number, _kept_object)


def _kept_object(value: object) -> object:
    return outcomes.current.kept[value] if type(value) is Kept else value


def zeros_of(like: Type) -> Packed:
    return Packed([spec.zeros() for spec in like.specs], like.form)


def widened(packed: Packed, to: Type) -> Packed:
    triples = zip(packed.tensors, packed.form.kinds, to.specs)
    return Packed(
        [moved(t, s.device, s.dtype).expand(s.shape) if kind == NUMBER else t for t, kind, s in triples], to.form
    )
