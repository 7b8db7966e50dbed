"""A Python list, tuple or NumPy array of alike items, as something that a loop can be rolled over."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hopcompat import _compat, _trees
from hopcompat._program import lists
from hopcompat._roll.packing import BARE_NUMBER, BARE_TENSOR, Packed, Unrollable, pack
from hopcompat._roll.ragged import Ragged
from hopcompat._roll.sequences import Count, Counted, Range
from hopcompat._roll.sites import LONG
from hopcompat._state.numbers import DTYPES, LARGEST, Kind, home, kind_of

_CPU = torch.device("cpu")
_KINDS: dict[type, Kind] = {np.float32: float, np.int32: int}


@dataclass(eq=False)
class Listed(Counted):
    items: Sequence[Any]
    positions: Range
    are_items = True
    is_whole: bool = True  # If so, a Python loop also sees what is added to the list meanwhile.

    @property
    def count(self) -> Count:  # type: ignore[override]
        return self.positions.count

    @property
    def sources(self) -> list[object]:
        return [self.items]

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in _trees.leaves(self.items[0]) if isinstance(leaf, Tensor)]

    def at(self, position: Count) -> Any:
        return self.items[self.positions.at(position)]

    def rows(self, positions: Range | Tensor, device: torch.device) -> Packed:
        wanted = self.positions.of(positions)
        if isinstance(wanted, Tensor) or not all(type(n) is int for n in (wanted.start, wanted.count)):
            wanted = wanted if isinstance(wanted, Tensor) else wanted.rows(Range(0, 1, wanted.count), device).tensors[0]
            return _stacked(self.items, device).map(lambda rows: rows.index_select(0, wanted.to(rows.device)))
        if not wanted.count:
            return _stacked(self.items[:1], device).map(lambda rows: rows[:0])
        return _stacked([self.items[position] for position in wanted], device)

    def first(self, count: Count) -> Listed:
        return Listed(self.items, self.positions.first(count), False)

    def reversed(self) -> Listed:
        return dataclasses.replace(self, positions=self.positions.reversed(), is_whole=False)

    def rest(self, position: int) -> Iterator[Any]:
        return itertools.islice(self.items, position, None) if self.is_whole else super().rest(position)


@dataclass(eq=False)
class Pieces(Counted):
    """What `tensor.split(sizes, dim)` gives, as for a `PackedSequence`."""

    tensor: Tensor
    dim: int
    pieces: Sequence[Tensor]
    positions: Range

    @property
    def count(self) -> Count:  # type: ignore[override]
        return self.positions.count

    @property
    def sources(self) -> list[object]:
        return [self.tensor]

    def tensors(self) -> list[Tensor]:
        return [self.tensor]

    def at(self, position: Count) -> Tensor:
        return self.pieces[self.positions.at(position)]

    def rows(self, positions: Range | Tensor, device: torch.device) -> Packed:
        dim, wanted = self.dim, self.positions.of(positions)
        wanted = wanted if isinstance(wanted, Tensor) else wanted.rows(Range(0, 1, wanted.count), _CPU).tensors[0]
        counts = [piece.shape[dim] for piece in self.pieces]
        if min(counts) == max(counts):
            return Packed([torch.stack([*self.pieces]).index_select(0, wanted.to(self.tensor.device))], BARE_TENSOR)
        sizes = torch.tensor(counts, device=_CPU)
        starts, sizes = (sizes.cumsum(0) - sizes)[wanted.cpu()], sizes[wanted.cpu()]
        index = (starts[:, None] + torch.arange(max(counts), device=_CPU)).clamp(max=sum(counts) - 1)
        rows = self.tensor.index_select(dim, index.flatten().to(self.tensor.device)).unflatten(dim, index.shape)
        return pack(Ragged(rows.movedim(dim, 0), sizes, dim), "a piece", device)

    def first(self, count: Count) -> Pieces:
        return dataclasses.replace(self, positions=self.positions.first(count))

    def reversed(self) -> Pieces:
        return dataclasses.replace(self, positions=self.positions.reversed())


def listed(value: object) -> Listed | None:
    """A short list is better left to Python, where its items may index lists and choose code."""
    is_array = type(value) is np.ndarray and value.ndim == 1
    if not (is_array or type(value) in (list, tuple)) or len(items := value) < LONG:  # type: ignore[arg-type]
        return None
    sequence: Any = items
    is_alike = _kind(sequence[:1] if is_array else sequence) is not None or _are_alike(sequence)
    return Listed(sequence, Range(0, 1, len(sequence))) if is_alike else None


def _kind(items: Sequence[Any]) -> Kind | None:
    """That of a list of plain numbers. Ints among floats count as floats."""
    samples = {type(item): item for item in items}
    kinds = {_KINDS.get(kind) or kind_of(item) for kind, item in samples.items()}
    if not all(issubclass(kind, (int, float, np.generic)) for kind in samples) or kinds - {int, float} - {bool}:
        return None
    if int in kinds and max(map(abs, items)) >= (LARGEST if len(kinds) == 1 else 2**53):
        return None
    return kinds.pop() if len(kinds) == 1 else float if kinds == {int, float} else None


def _are_alike(items: Sequence[Any]) -> bool:
    with contextlib.suppress(Unrollable):
        first = _signature(items[0])
        return any(first[1]) and all(_signature(item) == first for item in items)
    return False


def _signature(item: object) -> tuple[object, list[object]]:
    """Its structure, and for each leaf a type, or else None. Only tuples are taken apart: they cannot change."""
    leaves, structure = _trees.flatten(item, lambda part: not isinstance(part, tuple))
    types: list[object] = []
    for leaf in leaves:
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not (leaf.is_nested or leaf.is_quantized):
            types.append((leaf.shape, leaf.dtype, leaf.device))
        elif leaf is None or kind_of(leaf):
            types.append(kind_of(leaf))
        else:
            raise Unrollable
    return structure, types


def _stacked(items: Sequence[Any], device: torch.device) -> Packed:
    if (kind := _kind(items)) is not None:
        values = [*map(kind, items)]
        return Packed([torch.tensor(values, dtype=DTYPES[kind], device=home(device, DTYPES[kind]))], BARE_NUMBER)
    if isinstance(items[0], Tensor):
        return Packed([lists.stack(items)], pack(items[0], "", device).form)
    packed = [pack(item, "an item", device) for item in items]
    return Packed([lists.stack(column) for column in zip(*[item.tensors for item in packed])], packed[0].form)


def require_grad(sources: Sequence[object]) -> bool:
    """Whether a tensor in these lists does."""
    held = [items for items in sources if not (isinstance(items, (list, tuple)) and kind_of(items[0]))]
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in _trees.leaves(held))


def copied(sources: Sequence[object]) -> frozenset[int]:
    """The ids of these lists, and the memory of their tensors. A rolled loop reads copies of them."""
    found: set[int] = set()
    for items in sources:
        if isinstance(items, (list, tuple)):
            leaves = [] if kind_of(items[0]) else _trees.leaves(items)
            found |= {id(items), *(_compat.storage_of(leaf) for leaf in leaves if isinstance(leaf, Tensor))}
    return frozenset(found)
