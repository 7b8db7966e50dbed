"""What a loop can be rolled over: ranges and the rows of tensors, zipped, enumerated and reversed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hopcompat import _compat
from hopcompat._roll.items import Items
from hopcompat._roll.packing import BARE_NUMBER, BARE_TENSOR, Packed, gathered, unpack
from hopcompat._trace.numbers import Number

# An int, a symbolic size or a `Number`
Count = Any


class Counted:
    """Items of one type, whose number and positions are known before the loop runs."""

    count: Count  # None if it has no end
    are_items = False  # whether some are tensors of their own in Python, so that an unused one gets no gradient
    ends_on_tensor = False

    def at(self, position: Count) -> Any:
        raise NotImplementedError

    def rows(self, positions: Range | Tensor, device: torch.device) -> Packed:
        """The items at these positions, stacked."""
        raise NotImplementedError

    def part(self, path: Sequence[int]) -> Counted | None:
        """The sequence of `item[i][j]`, for the path `(i, j)`."""
        return None if path else self

    def first(self, count: Count) -> Counted:
        raise NotImplementedError

    def reversed(self) -> Counted:
        raise NotImplementedError

    def tensors(self) -> list[Tensor]:
        """Some that tell on which device the items are."""
        return []

    @property
    def sources(self) -> list[object]:
        """The tensors and lists that hold the items."""
        return []

    @property
    def wrappers(self) -> list[Any]:
        """The objects of the user's through which the items come."""
        return []

    def rest(self, position: int) -> Iterator[Any]:
        """The items from this position on, for a Python loop."""
        return map(self.at, itertools.count(position) if self.count is None else range(position, self.count))

    def __iter__(self) -> Iterator[Any]:
        return self.rest(0)

    def __reversed__(self) -> Iterator[Any]:
        return iter(self.reversed())


@dataclass(eq=False)
class Range(Counted):
    start: Count
    step: Count
    count: Count
    ends_on_tensor: bool = False

    def at(self, position: Count) -> Count:
        return self.start + self.step * position

    def is_all_of(self, length: Count) -> bool:
        """Whether it is known, without a question to any symbol, to count from 0 to `length`."""
        start, step, count = self.start, self.step, self.count
        return type(start) is type(step) is type(count) is type(length) is int and (start, step, count) == (
            0,
            1,
            length,
        )

    def of(self, positions: Range | Tensor) -> Range | Tensor:
        """The numbers at these positions."""
        if isinstance(positions, Tensor):
            return self.at(positions)
        return Range(self.at(positions.start), self.step * positions.step, positions.count)

    def rows(self, positions: Range | Tensor, device: torch.device) -> Packed:
        numbers = self.of(positions)
        if isinstance(numbers, Tensor):
            return Packed([numbers], BARE_NUMBER)
        if type(numbers.start) is type(numbers.step) is type(numbers.count) is int and numbers.step:
            return Packed(
                [torch.arange(numbers.start, numbers.at(numbers.count), numbers.step, device=device)], BARE_NUMBER
            )
        return Packed([torch.arange(numbers.count, device=device) * numbers.step + numbers.start], BARE_NUMBER)

    def first(self, count: Count) -> Range:
        return Range(self.start, self.step, count, self.ends_on_tensor)

    def reversed(self) -> Range:
        return Range(self.at(self.count - 1), -self.step, self.count, self.ends_on_tensor)


@dataclass(eq=False)
class Rows(Counted):
    """Rows of tensors, in the order of `positions`."""

    packed: Packed
    positions: Range
    items: Items | None = None  # the list whose items the rows are copies of

    def __post_init__(self) -> None:
        self.are_items = self.items is not None

    @property
    def count(self) -> Count:  # type: ignore[override]
        return self.positions.count

    def at(self, position: Count) -> Any:
        row = self.positions.at(position)
        if self.items is not None and type(row) is int and _compat.runs_for_real():
            return self.items[row]
        return unpack(self.packed.map(lambda rows: rows[row]), "an item")

    def rows(self, positions: Range | Tensor, device: torch.device) -> Packed:
        length = self.packed.tensors[0].shape[0] if self.items is None else None
        if type(positions) is Range and positions.is_all_of(length) and self.positions.is_all_of(length):
            return self.packed
        whole = self.items.whole() if self.items is not None and self.items.held() and _compat.runs_for_real() else None
        packed = self.packed if whole is None else whole.rows  # A peeled trip may have written to an item.
        return packed.map(functools.partial(_taken, self.positions.of(positions)))

    def reversed(self) -> Rows:
        return Rows(self.packed, self.positions.reversed(), self.items)

    def first(self, count: Count) -> Rows:
        return Rows(self.packed, self.positions.first(count), self.items)

    def tensors(self) -> list[Tensor]:
        return list(self.packed.tensors)

    @property
    def sources(self) -> list[object]:
        held = [] if self.items is None else self.items.held()
        return [*self.packed.tensors, *[held] * bool(held)]

    def rest(self, position: int) -> Iterator[Any]:
        """Backward through `unbind` is linear in the length."""
        if self.items is not None:
            return map(self.items.plain().__getitem__, self.positions.rest(position))
        rows = list(zip(*[tensor.unbind() for tensor in self.packed.tensors]))
        return (unpack(Packed(rows[row], self.packed.form), "an item") for row in self.positions.rest(position))


def _taken(positions: Range | Tensor, tensor: Tensor) -> Tensor:
    if isinstance(positions, Tensor):
        return tensor.index_select(0, positions.to(tensor.device).clamp(0, tensor.shape[0] - 1))
    return window(tensor, positions).flip(0) if positions.step < 0 else window(tensor, positions)


def window(tensor: Tensor, positions: Range) -> Tensor:
    """A view of these rows, in ascending order."""
    first, step = (positions.reversed() if positions.step < 0 else positions).start, abs(positions.step)
    if statically_known_true(positions.count == tensor.shape[0]):
        return tensor
    if statically_known_true(positions.count == 0):
        return tensor[:0]
    span = tensor.narrow(0, first, (positions.count - 1) * step + 1)
    return span if step == 1 else span[::step]


@dataclass(eq=False)
class Zip(Counted):
    parts: Sequence[Counted]

    def __post_init__(self) -> None:
        counts = [part.count for part in self.parts if part.count is not None]
        self.count = functools.reduce(smaller, counts) if counts else None
        self.are_items = any(part.are_items for part in self.parts)
        self.ends_on_tensor = any(part.ends_on_tensor for part in self.parts)

    def at(self, position: Count) -> tuple[Any, ...]:
        return tuple(part.at(position) for part in self.parts)

    def rows(self, positions: Range | Tensor, device: torch.device) -> Packed:
        return gathered([part.rows(positions, device) for part in self.parts])

    def part(self, path: Sequence[int]) -> Counted | None:
        return self.parts[path[0]].part(path[1:]) if path and path[0] < len(self.parts) else None

    def reversed(self) -> Zip:
        return Zip([part.first(self.count).reversed() for part in self.parts])

    def first(self, count: Count) -> Zip:
        return Zip([part.first(count) for part in self.parts])

    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.tensors()]

    @property
    def sources(self) -> list[object]:
        return [source for part in self.parts for source in part.sources]

    @property
    def wrappers(self) -> list[Any]:
        return [wrapper for part in self.parts for wrapper in part.wrappers]

    def rest(self, position: int) -> Iterator[Any]:
        return zip(*[part.rest(position) for part in self.parts])


def rising_index(sequence: Counted | None, position: int) -> int | None:
    """The value at this position of the number that an item is or begins with, if that rises from trip to trip."""
    sequence = sequence and (sequence.part([0]) or sequence.part([]))
    rises = isinstance(sequence, Range) and type(sequence.start) is type(sequence.step) is int and sequence.step > 0
    return sequence.at(position) if sequence and rises else None


def smaller(a: Count, b: Count) -> Count:
    if Number in (type(a), type(b)):
        return a + (b - a) * (b < a)
    return a if statically_known_true(a <= b) else b if statically_known_true(b <= a) else torch.sym_min(a, b)


def at_least_zero(count: Count) -> Count:
    if type(count) is Number:
        clamped = Number(count.tensor.clamp(min=0), count.name)
        clamped.most = None if count.most is None else max(count.most, 0)
        return clamped
    if type(count) is int:
        return max(count, 0)
    return count if statically_known_true(count >= 0) else torch.sym_max(count, 0)


def rows_of(value: object, dim: int = 0) -> Rows | None:
    """`value`'s slices along `dim`, if it is a tensor or stands for a list of like items."""
    if isinstance(value, Tensor) and value.layout is torch.strided and -(rank := value.ndim) <= dim < rank:
        rows = value.movedim(dim, 0) if dim else value
        return None if value.is_nested else Rows(Packed([rows], BARE_TENSOR), Range(0, 1, rows.shape[0]))
    if isinstance(value, Items) and value.has_segments and (segment := value.whole()) is not None:
        return Rows(segment.with_idle, Range(segment.idle[0], 1, segment.length), value)
    return None
