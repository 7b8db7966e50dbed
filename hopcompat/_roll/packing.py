"""A variable's value as an operator takes it: tensors, and the Python around them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopcompat import _trees
from hopcompat._capture.numbers import DTYPES, Number, as_tensor, kind_of, moved
from hopcompat._capture.session import current_session
from hopcompat._compat import pytree
from hopcompat._errors import describe
from hopcompat._ir.records import Spec
from hopcompat._operators.routing import differs_by_lane

TENSOR, NUMBER = "tensor", "number"
_CONSTANTS = (type(None), str, bytes, torch.dtype, torch.device, torch.Size)


class Unrollable(Exception):
    """Rolling the loop would not give what Python gives. The message says why, and what to write."""


class Differs(Unrollable):
    """A value has one type here and another there."""


class Opaque(Unrollable):
    """A value is an object that no operator can hand on."""


class Constant(NamedTuple):
    value: object


class Form(NamedTuple):
    structure: Any  # None for one bare leaf
    leaves: tuple[str | Constant, ...]

    @property
    def kinds(self) -> list[str]:
        """One for each tensor."""
        return [leaf for leaf in self.leaves if isinstance(leaf, str)]


class Type(NamedTuple):
    form: Form
    specs: tuple[Spec, ...]

    def zeros(self) -> Packed:
        return Packed([spec.zeros() for spec in self.specs], self.form)

    def __str__(self) -> str:
        specs = iter(self.specs)
        leaves = [_show(leaf, next(specs)) if isinstance(leaf, str) else repr(leaf.value) for leaf in self.form.leaves]
        return repr(_joined(self.form, leaves)).replace("'", "")


def _show(kind: str, spec: Spec) -> str:
    if kind == NUMBER:
        return next(python.__name__ for python, dtype in DTYPES.items() if dtype == spec.dtype)
    return f"{str(spec.dtype).removeprefix('torch.')}{list(spec.shape)}"


@dataclass(eq=False)
class Packed:
    """As a pytree its form is part of its structure, which a kept program remembers."""

    tensors: Sequence[Tensor]
    form: Form

    @property
    def type(self) -> Type:
        return Type(self.form, tuple(map(Spec.of, self.tensors)))

    def map(self, function: Callable[[Tensor], Tensor]) -> Packed:
        return Packed([function(tensor) for tensor in self.tensors], self.form)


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
    values, structure = _trees.flatten(value, is_leaf=lambda leaf: isinstance(leaf, torch.Size))
    tensors: list[Tensor] = []
    leaves: list[str | Constant] = []
    for leaf in values:
        if isinstance(leaf, _CONSTANTS):
            leaves.append(Constant(leaf))
        elif isinstance(leaf, Tensor) or kind_of(leaf):
            tensors.append(leaf if isinstance(leaf, Tensor) else as_tensor(leaf, device))
            leaves.append(TENSOR if isinstance(leaf, Tensor) else NUMBER)
        else:
            raise Opaque(
                f"`{name}` holds a {describe(leaf)}, and only tensors, numbers and containers of them can change in a "
                "rolled loop. Keep the tensors that it is made from."
            )
    return Packed(tensors, Form(None if structure.is_leaf() else structure, tuple(leaves)))


@functools.cache
def _tuple_form(length: int) -> Form:
    return Form(pytree.tree_structure((0,) * length), (TENSOR,) * length)


def gathered(parts: Sequence[Packed]) -> Packed:
    """The tuple of their values."""
    if all([part.form.structure is None for part in parts]):
        form = _tuple_form(len(parts)).structure
    else:
        form = _trees.flatten(tuple(_joined(part.form, [0] * len(part.form.leaves)) for part in parts))[1]
    leaves = tuple(leaf for part in parts for leaf in part.form.leaves)
    return Packed([tensor for part in parts for tensor in part.tensors], Form(form, leaves))


def unpack(packed: Packed, name: str) -> Any:
    tensors = iter(packed.tensors)

    def value(leaf: str | Constant) -> object:
        if isinstance(leaf, Constant):
            return leaf.value
        tensor = next(tensors)
        if leaf == TENSOR:
            return tensor
        if current_session() is not None:
            return Number(tensor, name)
        return tensor if differs_by_lane(tensor) else tensor.item()

    return _joined(packed.form, [value(leaf) for leaf in packed.form.leaves])


def _joined(form: Form, leaves: list[Any]) -> Any:
    return leaves[0] if form.structure is None else pytree.tree_unflatten(leaves, form.structure)


def widest(first: Type, second: Type, name: str) -> Type:
    """The type that can hold both. A number can become a wider number, or a tensor."""
    problem = Differs(f"`{name}` is {first} on one side of an `if` and {second} on the other. Give both one type.")
    if first.form.structure != second.form.structure or len(first.specs) != len(second.specs):
        raise problem
    pairs = iter(zip(first.specs, second.specs))
    leaves, specs = [], []
    for a, b in zip(first.form.leaves, second.form.leaves):
        if isinstance(a, Constant) or isinstance(b, Constant):
            if a != b:
                raise problem
            leaves.append(a)
            continue
        (_, narrow), (leaf, wide) = sorted(zip((a, b), next(pairs)), key=_width)
        if narrow != wide and (NUMBER not in (a, b) or not torch.can_cast(narrow.dtype, wide.dtype)):
            raise problem
        leaves.append(leaf)
        specs.append(wide)
    return Type(Form(first.form.structure, tuple(leaves)), tuple(specs))


def _width(leaf: tuple[str, Spec]) -> int:
    return len(DTYPES) if leaf[0] == TENSOR else list(DTYPES.values()).index(leaf[1].dtype)


def widened(packed: Packed, to: Type) -> Packed:
    triples = zip(packed.tensors, packed.form.kinds, to.specs)
    return Packed(
        [moved(t, s.device, s.dtype).expand(s.shape) if kind == NUMBER else t for t, kind, s in triples], to.form
    )
