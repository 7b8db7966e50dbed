"""What the code of a guard calls."""

from __future__ import annotations

import operator
import os
import types
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from hopcompat import _compat

_VALUES = frozenset(
    {type(None), type(...), bool, int, float, complex, str, bytes, range}
    | {torch.dtype, torch.device, torch.Size, torch.memory_format, torch.layout}
)


def is_value(value: object) -> bool:
    """Whether it cannot change, and holds nothing that can."""
    return type(value) in _VALUES or (type(value) is tuple and all(map(is_value, value)))


def same(a: Any, b: Any) -> bool:
    """Equal, and not as 1 equals 1.0, or 0.0 equals -0.0."""
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all([x is y or same(x, y) for x, y in zip(a, b)])
    return repr(a) == repr(b) if isinstance(a, (float, complex)) else bool(a == b)


def items(container: Any) -> tuple[object, ...]:
    """Its items, or its keys and then its values. A subclass may give lookups another meaning, so it is passed by."""
    if isinstance(container, dict):
        return (*container, *[dict.__getitem__(container, key) for key in container])
    if isinstance(container, types.MappingProxyType):
        return (*container, *container.values())
    return tuple(container)


def holds_only(container: Collection[object], expected: tuple[object, ...]) -> bool:
    """Whether its items are these very objects."""
    return len(container) == len(expected) and all(map(operator.is_, container, expected))


def public(attributes: dict[str, object]) -> list[str]:
    return [name for name in attributes if not name.startswith("_")]


def environment(key: str | None = None) -> object:
    return dict(os.environ) if key is None else os.environ.get(key)


def sharing(written: Sequence[Tensor], others: Sequence[Tensor]) -> tuple[tuple[object, ...], ...]:
    """Where each tensor lies that is in the same memory as another, if one of the two is written."""
    storages = [_compat.storage_of(tensor) for tensor in (*written, *others)]
    own = set(storages[: len(written)])
    if len(own) == len(written) and own.isdisjoint(storages[len(written) :]):
        return ()

    def extent(tensor: Tensor) -> tuple[int, ...]:
        """One that fills its memory overlaps all the others, however long it is."""
        is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        return tuple(tensor.shape[is_whole:])

    return tuple(
        (position, storages.index(storage), tensor.storage_offset(), extent(tensor), tensor.stride())
        for position, (tensor, storage) in enumerate(zip((*written, *others), storages))
        if storage in own and storages.count(storage) > 1
    )
