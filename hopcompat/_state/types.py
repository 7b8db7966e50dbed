"""The type of a Python value: a tree of tensors, changing numbers and constants. An object in it keeps its identity.

A graph takes and gives only the tensors, with one for each changing number. The type puts the rest around them again.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopcompat import _compat, _trees
from hopcompat._state.local_sizes import same_shape
from hopcompat._state.numbers import DTYPES, LARGEST, Kind, Traced, as_tensor, kind_of
from hopcompat._state.paths import ATOMS, MISSING, is_same
from hopcompat._state.specs import Spec

TENSOR, NUMBER = "tensor", "number"
IMMUTABLE = (*ATOMS, enum.Enum, type, types.BuiltinFunctionType)
_SYMBOLIC = (Traced, torch.SymBool, torch.SymInt, torch.SymFloat)
_KINDS = {dtype: kind for kind, dtype in DTYPES.items()}
_CPU = torch.device("cpu")

# For one of the user's tensors, one with the sizes to trace for
Example = Callable[[Tensor], Tensor]
# Whether a container is to stay one object, and not be taken apart
IsLeaf = Callable[[object], bool]


class Widening(enum.IntEnum):
    """What a number may become, so that two types join."""

    NONE = 0
    FLOAT = 1  # an int becomes a float
    ANY = 2  # it becomes any wider number, or a tensor


@dataclass(frozen=True, eq=False)
class Constant:
    """A leaf that is the same on every trip: an equal value, or the very same object."""

    value: object

    def __eq__(self, other: object) -> bool:
        return type(other) is Constant and is_same(self.value, other.value)

    def __hash__(self) -> int:
        return hash(type(self.value))


class Form(NamedTuple):
    """A type without its shapes, which a kept program may leave open."""

    structure: Any  # None for one bare leaf
    leaves: tuple[str | Constant, ...]

    @classmethod
    def of(cls, structure: Any, leaves: Iterable[str | Constant]) -> Form:
        return cls(None if structure.is_leaf() else structure, tuple(leaves))

    @property
    def kinds(self) -> list[str]:
        """`TENSOR` or `NUMBER`, for each tensor."""
        return [leaf for leaf in self.leaves if isinstance(leaf, str)]

    def around(self, leaves: Sequence[object]) -> Any:
        return leaves[0] if self.structure is None else _trees.unflatten(list(leaves), self.structure)

    def build(
        self,
        tensors: Iterator[Tensor],
        number: Callable[[Tensor], object],
        constant: Callable[[object], object] = lambda value: value,
    ) -> Any:
        """The value with the next of `tensors`. The two functions make its leaves that are no tensors."""
        return self.around(
            [
                constant(leaf.value)
                if isinstance(leaf, Constant)
                else next(tensors)
                if leaf == TENSOR
                else number(next(tensors))
                for leaf in self.leaves
            ]
        )


_Leaf = Constant | tuple[str, Spec]


class Type(NamedTuple):
    form: Form
    specs: tuple[Spec, ...]  # one for each tensor and changing number
    is_leaf: IsLeaf | None = None

    @classmethod
    def of(cls, value: object, example: Example = lambda tensor: tensor, is_leaf: IsLeaf | None = None) -> Type:
        """A Python number is a constant, until it is joined with another."""
        leaves, structure = _trees.flatten(value, is_leaf)
        return _typed(Form.of(structure, ()).structure, [_leaf(leaf, example) for leaf in leaves], is_leaf)

    def join(self, other: Type, widening: Widening = Widening.NONE, any_sizes: bool = False) -> Type | None:
        """The type that holds the values of both, if there is one. With `any_sizes` it has the sizes of this one."""
        if self.form.structure != other.form.structure:
            return None
        joined = [_joined(a, b, widening, any_sizes) for a, b in zip(self._leaves(), other._leaves())]
        return None if any(leaf is None for leaf in joined) else self._with([leaf for leaf in joined if leaf])

    def admitting(
        self, value: object, example: Example = lambda t: t, widening: Widening = Widening.NONE, any_sizes: bool = False
    ) -> Type | None:
        """The join with the type of `value`, whose dicts may have their keys in another order."""
        leaves = self._leaves_of(value)
        return (
            None
            if leaves is None
            else self.join(self._with([_leaf(leaf, example) for leaf in leaves]), widening, any_sizes)
        )

    @property
    def kinds(self) -> set[Kind]:
        """Those of the numbers that change."""
        return {_KINDS[spec.dtype] for kind, spec in zip(self.form.kinds, self.specs) if kind == NUMBER}

    @property
    def holds_objects(self) -> bool:
        constants = [leaf.value for leaf in self.form.leaves if isinstance(leaf, Constant)]
        return not all(value is MISSING or kind_of(value) or isinstance(value, IMMUTABLE) for value in constants)

    def names(self, value: object, root: str) -> list[str]:
        """One for each tensor."""
        return [name for name, leaf in zip(_trees.leaf_names(value, root), self.form.leaves) if isinstance(leaf, str)]

    def tensors(self, value: object, device: torch.device, widening: Widening = Widening.NONE) -> list[Tensor] | None:
        """None unless `value` has this structure, these constants and these kinds of numbers."""
        given, tensors = self._leaves_of(value), []
        for leaf, part in zip(self._leaves(), given or ()):
            if isinstance(leaf, Constant):
                fits = is_same(leaf.value, part)
            elif leaf[0] == TENSOR:
                fits = isinstance(part, Tensor)
                tensors.append(part)
            elif fits := _joined(leaf, _as_number(part), widening) == leaf:
                tensors.append(as_tensor(part, device, _KINDS[leaf[1].dtype]))
            if not fits:
                return None
        return None if given is None else tensors

    def _leaves_of(self, value: object) -> list[Any] | None:
        structure = self.form.structure
        return _trees.leaves_like(_BARE if structure is None else structure, value, self.is_leaf)

    def _leaves(self) -> list[_Leaf]:
        specs = iter(self.specs)
        return [leaf if isinstance(leaf, Constant) else (leaf, next(specs)) for leaf in self.form.leaves]

    def _with(self, leaves: Sequence[_Leaf]) -> Type:
        return _typed(self.form.structure, leaves, self.is_leaf)

    def __str__(self) -> str:
        return repr(self.form.around([*map(_shown, self._leaves())])).replace("'", "")


_BARE = _trees.flatten(0)[1]


def _typed(structure: Any, leaves: Sequence[_Leaf], is_leaf: IsLeaf | None) -> Type:
    form = Form(structure, tuple(leaf if isinstance(leaf, Constant) else leaf[0] for leaf in leaves))
    return Type(form, tuple(leaf[1] for leaf in leaves if not isinstance(leaf, Constant)), is_leaf)


def _shown(leaf: _Leaf) -> str:
    if isinstance(leaf, Constant):
        return repr(leaf.value)
    kind, spec = leaf
    return (
        _KINDS[spec.dtype].__name__ if kind == NUMBER else f"{str(spec.dtype).removeprefix('torch.')}{list(spec.shape)}"
    )


def _leaf(value: object, example: Example) -> _Leaf:
    if isinstance(value, Tensor):
        with _compat.disable_torch_function():
            return TENSOR, Spec.of(example(value))
    return _as_number(value) if issubclass(type(value), _SYMBOLIC) else Constant(value)


def _as_number(value: object) -> _Leaf:
    """A changing number, if `value` can be one."""
    kind = kind_of(value)
    if kind is None or (type(value) is int and abs(value) >= LARGEST):
        return Constant(value)
    return NUMBER, Spec((), DTYPES[kind], _CPU)


def _joined(a: _Leaf, b: _Leaf, widening: Widening, any_sizes: bool = False) -> _Leaf | None:
    if isinstance(a, Constant) and a == b:
        return a
    a, b = (_as_number(leaf.value) if isinstance(leaf, Constant) else leaf for leaf in (a, b))
    if isinstance(a, Constant) or isinstance(b, Constant):
        return None
    (kind, narrow), wide = sorted((a, b), key=_width)
    if kind == TENSOR:
        is_alike = len(narrow.shape) == len(wide[1].shape) and narrow[1:] == wide[1][1:]
        return a if is_alike and (any_sizes or same_shape(narrow.shape, wide[1].shape)) else None
    if wide[0] == NUMBER and narrow.dtype == wide[1].dtype:
        return a
    if widening is Widening.ANY:
        return wide if torch.can_cast(narrow.dtype, wide[1].dtype) else None
    return wide if widening and wide[0] == NUMBER and narrow.dtype == torch.int64 else None


def _width(leaf: tuple[str, Spec]) -> int:
    return len(DTYPES) if leaf[0] == TENSOR else list(_KINDS).index(leaf[1].dtype)
