"""What a loop can be rolled over: ranges and the rows of tensors, zipped, enumerated and reversed."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hopcompat import _compat
from hopcompat._operators.routing import differs_by_lane
from hopcompat._roll.items import Items, plain
from hopcompat._roll.packing import BARE_NUMBER, BARE_TENSOR, Packed, gathered, unpack
from hopcompat._trace.numbers import Number

# An int, a symbolic size or a `Number`
Count = Any


class Counted:
    count: Count  # None if it has no end
    ends_on_tensor = False

    def at(self, position: Count) -> Any:
        raise NotImplementedError

    def rows(self, positions: Range | Tensor, device: torch.device) -> Packed:
        """The items at these positions, stacked."""
        raise NotImplementedError

    def part(self, path: Sequence[int]) -> Counted | None:
        """The sequence of `item[i][j]`, for the path `(i, j)`."""
        return None if path else self

    def reversed(self) -> Counted:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return map(self.at, itertools.count() if self.count is None else range(self.count))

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

    def of(self, positions: Range | Tensor) -> Range | Tensor:
        """The numbers at these positions."""
        if isinstance(positions, Tensor):
            return self.at(positions)
        return Range(self.at(positions.start), self.step * positions.step, positions.count)

    def rows(self, positions: Range | Tensor, device: torch.device) -> Packed:
        numbers = self.of(positions)
        if isinstance(numbers, Tensor):
            return Packed([numbers], BARE_NUMBER)
        if all(type(number) is int for number in (numbers.start, numbers.step, numbers.count)) and numbers.step:
            return Packed(
                [torch.arange(numbers.start, numbers.at(numbers.count), numbers.step, device=device)], BARE_NUMBER
            )
        return Packed([torch.arange(numbers.count, device=device) * numbers.step + numbers.start], BARE_NUMBER)

    def reversed(self) -> Range:
        return Range(self.at(self.count - 1), -self.step, self.count, self.ends_on_tensor)


@dataclass(eq=False)
class Rows(Counted):
    """Rows of tensors, in the order of `positions`."""

    packed: Packed
    positions: Range

    @property
    def count(self) -> Count:  # type: ignore[override]
        return self.positions.count

    def at(self, position: Count) -> Any:
        row = self.positions.at(position)
        return unpack(self.packed.map(lambda rows: rows[row]), "an item")

    def rows(self, positions: Range | Tensor, device: torch.device) -> Packed:
        return self.packed.map(functools.partial(_taken, self.positions.of(positions)))

    def reversed(self) -> Rows:
        return Rows(self.packed, self.positions.reversed())

    def __iter__(self) -> Iterator[Any]:
        """Backward through `unbind` is linear in the length."""
        rows = list(zip(*[tensor.unbind() for tensor in self.packed.tensors]))
        return (unpack(Packed(rows[row], self.packed.form), "an item") for row in self.positions)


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
        self.ends_on_tensor = any(part.ends_on_tensor for part in self.parts)

    def at(self, position: Count) -> tuple[Any, ...]:
        return tuple(part.at(position) for part in self.parts)

    def rows(self, positions: Range | Tensor, device: torch.device) -> Packed:
        return gathered([part.rows(positions, device) for part in self.parts])

    def part(self, path: Sequence[int]) -> Counted | None:
        return self.parts[path[0]].part(path[1:]) if path and path[0] < len(self.parts) else None

    def reversed(self) -> Zip:
        return Zip([_first(part, self.count).reversed() for part in self.parts])

    def __iter__(self) -> Iterator[Any]:
        return zip(*self.parts)


def _first(sequence: Counted, count: Count) -> Counted:
    if isinstance(sequence, Range):
        return Range(sequence.start, sequence.step, count, sequence.ends_on_tensor)
    if isinstance(sequence, Rows):
        return Rows(sequence.packed, Range(sequence.positions.start, sequence.positions.step, count))
    assert isinstance(sequence, Zip)
    return Zip([_first(part, count) for part in sequence.parts])


def tensors_of(sequence: Counted) -> list[Tensor]:
    if isinstance(sequence, Zip):
        return [tensor for part in sequence.parts for tensor in tensors_of(part)]
    return list(sequence.packed.tensors) if isinstance(sequence, Rows) else []


def smaller(a: Count, b: Count) -> Count:
    if Number in (type(a), type(b)):
        return a + (b - a) * (b < a)
    return a if statically_known_true(a <= b) else b if statically_known_true(b <= a) else torch.sym_min(a, b)


def at_least_zero(count: Count) -> Count:
    if type(count) is Number:
        return Number(count.tensor.clamp(min=0), count.name)
    return count if statically_known_true(count >= 0) else torch.sym_max(count, 0)


def rows_of(value: object, dim: int = 0) -> Rows | None:
    """`value`'s slices along `dim`, if it is a tensor or stands for a list of like items."""
    if isinstance(value, Tensor) and value.layout == torch.strided and -value.dim() <= dim < value.dim():
        rows = value.movedim(dim, 0) if dim else value
        return None if value.is_nested else Rows(Packed([rows], BARE_TENSOR), Range(0, 1, rows.shape[0]))
    if isinstance(value, Items) and value.has_segments and (segment := value.whole()) is not None:
        return Rows(segment.rows, Range(0, 1, segment.length))
    return None


def counted(value: object) -> Counted | None:
    if isinstance(value, range):
        return Range(value.start, value.step, len(value))
    return value if isinstance(value, Counted) else rows_of(value)


def source(function: Any) -> Callable[..., Any] | None:
    """What stands for `function` where only a loop sees its result, if anything does."""
    if isinstance(tensor := getattr(function, "__self__", None), Tensor):
        substitute = _SOURCES.get(id(getattr(torch, function.__name__, None)))
        return substitute and functools.partial(substitute, tensor)
    return _SOURCES.get(id(function))


def _range(*bounds: Any) -> Counted | range:
    if all(type(bound) is int for bound in bounds) or not 1 <= len(bounds) <= 3:
        return range(*bounds)
    ends_on_tensor = any(isinstance(bound, Tensor) for bound in bounds)
    numbers = [_bound(bound) for bound in bounds]
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    if type(step) is int and step == 0:
        return range(0, 0, 0)
    count = stop - start if type(step) is int and step == 1 else -((start - stop) // step)
    return Range(start, step, at_least_zero(count), ends_on_tensor)


def _bound(value: Any) -> Count:
    is_open = isinstance(value, Tensor) and (_compat.is_tracing() or differs_by_lane(value))
    if is_open and value.numel() == 1 and not value.is_floating_point():
        return Number(value.reshape(()).long(), "the loop's count")
    is_traced = isinstance(value, torch.SymInt) or (type(value) is Number and value.kind is int)
    return value if is_traced else operator.index(value)


def _count(start: Any = 0, step: Any = 1) -> Counted | Iterator[Any]:
    return Range(start, step, None) if type(start) is type(step) is int else itertools.count(start, step)


def _unbind(input: Tensor, dim: int = 0) -> Counted | tuple[Tensor, ...]:
    return rows_of(input, dim) or torch.unbind(input, dim)


def _split(tensor: Tensor, *arguments: Any, **options: Any) -> Counted | tuple[Tensor, ...]:
    """The function and the method have different names for the size."""
    size, dim = (*arguments, *(options[key] for key in sorted(options, reverse=True)), 0)[:2]
    return _pieces(tensor, size, dim) or tensor.split(size, dim)


def _chunk(input: Tensor, chunks: Count, dim: int = 0) -> Counted | tuple[Tensor, ...]:
    length = input.shape[dim]
    is_even = statically_known_true(length == chunks) or (type(chunks) is int and chunks > 0 and length % chunks == 0)
    return (_pieces(input, length // chunks, dim) if is_even else None) or input.chunk(chunks, dim)


def _pieces(tensor: Tensor, size: Any, dim: int) -> Rows | None:
    """None unless all have this size."""
    length = tensor.shape[dim]
    if (
        type(size) not in (int, torch.SymInt)
        or not statically_known_true(size > 0)
        or not statically_known_true(length % size == 0)
    ):
        return None
    dim %= tensor.dim()
    if statically_known_true(length == 0):  # It has one piece.
        return None
    return rows_of(tensor.unsqueeze(dim + 1) if size == 1 else tensor.unflatten(dim, (length // size, size)), dim)


def _enumerate(iterable: Any, start: Any = 0) -> Counted | Iterator[Any]:
    inner = counted(iterable)
    return enumerate(plain(iterable), start) if inner is None else Zip([Range(_bound(start), 1, None), inner])


def _zip(*iterables: Any, strict: bool = False) -> Counted | Iterator[Any]:
    parts = [part for part in map(counted, iterables) if part is not None]
    if not parts or len(parts) < len(iterables) or (strict and any(part.count != parts[0].count for part in parts)):
        return zip(*map(plain, iterables), strict=strict)
    return Zip(parts)


def _reversed(sequence: Any) -> Counted | Iterator[Any]:
    if isinstance(sequence, Tensor):
        return reversed(sequence)  # torch flips it, which copies.
    inner = counted(sequence)
    return reversed(plain(sequence)) if inner is None else inner.reversed()


def _copied(kind: type, *arguments: Any) -> Any:
    return (counted(arguments[0]) if len(arguments) == 1 else None) or kind(*map(plain, arguments))


_SOURCES: dict[int, Callable[..., Any]] = {
    id(range): _range,
    id(itertools.count): _count,
    id(torch.unbind): _unbind,
    id(torch.split): _split,
    id(torch.chunk): _chunk,
    id(enumerate): _enumerate,
    id(zip): _zip,
    id(reversed): _reversed,
    id(list): functools.partial(_copied, list),
    id(tuple): functools.partial(_copied, tuple),
}
