"""A Python value apart from its tensors and its changing numbers, so that a graph can carry or give those."""

from __future__ import annotations

import enum
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hopcompat import _compat, _trees
from hopcompat._capture import numbers
from hopcompat._capture.closure import ATOMS, MISSING, is_same
from hopcompat._capture.numbers import Kind, Number, kind_of
from hopcompat._ir.records import Spec

_TRACED_NUMBERS = (Number, torch.SymBool, torch.SymInt, torch.SymFloat)
_TIMELESS = (*ATOMS, enum.Enum, type, types.BuiltinFunctionType)


@dataclass(frozen=True, eq=False)
class Constant:
    value: object


# The type of a tensor, the type of a number, or what never changes
Leaf = Spec | Kind | Constant
# For one of the user's tensors, one with the sizes to trace for
Example = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Form:
    structure: Any
    leaves: tuple[Leaf, ...]
    is_leaf: Callable[[object], bool] | None = None

    @classmethod
    def of(cls, value: object, example: Example, is_leaf: Callable[[object], bool] | None = None) -> Form:
        leaves, structure = _trees.flatten(value, is_leaf)
        return cls(structure, tuple(_leaf(leaf, example) for leaf in leaves), is_leaf)

    def joined(self, value: object, example: Example, widens: bool = False) -> Form | None:
        """The form that fits `value` too, if there is one. With `widens`, an int and a float make a float."""
        leaves = _trees.leaves_like(self.structure, value, self.is_leaf)
        if leaves is None:
            return None
        joined = [_joined(mine, _leaf(other, example), widens) for mine, other in zip(self.leaves, leaves)]
        known = tuple(leaf for leaf in joined if leaf is not None)
        return Form(self.structure, known, self.is_leaf) if len(known) == len(leaves) else None

    @property
    def kinds(self) -> set[Kind]:
        """Of the numbers that change."""
        return {leaf for leaf in self.leaves if isinstance(leaf, type)}

    @property
    def changing(self) -> list[Spec | Kind]:
        """The leaves that take a tensor."""
        return [leaf for leaf in self.leaves if not isinstance(leaf, Constant)]

    @property
    def holds_objects(self) -> bool:
        constants = [leaf.value for leaf in self.leaves if isinstance(leaf, Constant)]
        return not all(value is MISSING or kind_of(value) or isinstance(value, _TIMELESS) for value in constants)

    def names(self, value: object, root: str) -> list[str]:
        """One for each tensor."""
        pairs = zip(_trees.leaf_names(value, root), self.leaves)
        return [name for name, leaf in pairs if not isinstance(leaf, Constant)]

    def tensors(self, value: object, device: torch.device, widens: bool = False) -> list[Tensor] | None:
        """None unless `value` has this structure, these constants and these kinds of numbers."""
        leaves = _trees.leaves_like(self.structure, value, self.is_leaf)
        if leaves is None or not all(_fits(leaf, given, widens) for leaf, given in zip(self.leaves, leaves)):
            return None
        return [
            given if isinstance(leaf, Spec) else numbers.as_tensor(given, device, leaf)
            for leaf, given in zip(self.leaves, leaves)
            if not isinstance(leaf, Constant)
        ]

    def build(self, tensors: Iterator[Tensor], name: str) -> Any:
        return self.structure.unflatten([_value(leaf, tensors, name) for leaf in self.leaves])


def _leaf(value: object, example: Example) -> Leaf:
    if isinstance(value, Tensor):
        with _compat.disable_torch_function():
            return Spec.of(example(value))
    kind = kind_of(value)
    return kind if kind is not None and type(value) in _TRACED_NUMBERS else Constant(value)


def _joined(a: Leaf, b: Leaf, widens: bool) -> Leaf | None:
    if isinstance(a, Spec) or isinstance(b, Spec):
        both = isinstance(a, Spec) and isinstance(b, Spec) and len(a.shape) == len(b.shape)
        return a if both and a == b else None
    if isinstance(a, Constant) and isinstance(b, Constant) and is_same(a.value, b.value):
        return a
    kinds = {_kind(a), _kind(b)}
    return float if widens and kinds == {int, float} else kinds.pop() if len(kinds) == 1 else None


def _kind(leaf: Kind | Constant) -> Kind | None:
    if not isinstance(leaf, Constant):
        return leaf
    return kind_of(leaf.value) if _is_in_range(leaf.value) else None


def _is_in_range(value: object) -> bool:
    return type(value) is not int or abs(value) < numbers.LARGEST


def _fits(leaf: Leaf, value: object, widens: bool) -> bool:
    if isinstance(leaf, Constant):
        return is_same(leaf.value, value)
    if isinstance(leaf, Spec):
        return isinstance(value, Tensor)
    return _is_in_range(value) and (kind_of(value) is leaf or (widens and leaf is float and kind_of(value) is int))


def _value(leaf: Leaf, tensors: Iterator[Tensor], name: str) -> object:
    if isinstance(leaf, Constant):
        return leaf.value
    tensor = next(tensors)
    return tensor if isinstance(leaf, Spec) else Number(tensor, name) if _compat.is_tracing() else tensor.item()
