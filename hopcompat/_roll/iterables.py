"""Says what a `for` loop is over, and stands in for `range`, `zip` and their like where only a loop sees them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hopcompat import _compat
from hopcompat._operators.routing import differs_by_lane
from hopcompat._roll.items import Items, plain
from hopcompat._roll.layers import layers_of
from hopcompat._roll.listed import Pieces, listed
from hopcompat._roll.sequences import Count, Counted, Range, Rows, Zip, at_least_zero, rows_of, smaller
from hopcompat._roll.sites import LONG
from hopcompat._roll.wrappers import wrapped
from hopcompat._trace.numbers import Number


def counted(value: object) -> Counted | None:
    return _by_itself(value) or wrapped(value, _by_itself)


def of_tensors(value: object) -> Counted | None:
    """`counted`, where the items are numbers and rows of tensors. It takes nothing from `value`."""
    sequence = _by_itself(value) if isinstance(value, (range, Counted, Tensor)) else None
    return None if sequence is None or sequence.are_items or sequence.wrappers else sequence


def _by_itself(value: object) -> Counted | None:
    if isinstance(value, range):
        return Range(value.start, value.step, len(value))
    if isinstance(value, Counted):
        return value
    return rows_of(value) or listed(value.parts if type(value) is Items and not value.has_segments else value)


def source(function: Any) -> Callable[..., Any] | None:
    """What stands for `function` where only a loop sees its result, if anything does."""
    if isinstance(tensor := getattr(function, "__self__", None), Tensor):
        substitute = _SOURCES.get(id(getattr(torch, function.__name__, None)))
        return substitute and functools.partial(substitute, tensor)
    return _SOURCES.get(id(function))


def _range(*bounds: Any) -> Counted | range:
    if {int}.issuperset(map(type, bounds)) or not 1 <= len(bounds) <= 3:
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
    return _pieces(tensor, size, dim) or _uneven_pieces(tensor, size, dim) or tensor.split(size, dim)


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


def _uneven_pieces(tensor: Tensor, sizes: Any, dim: int) -> Pieces | None:
    is_long = type(sizes) in (list, tuple) and len(sizes) >= LONG and all(type(size) is int for size in sizes)
    if not is_long or tensor.layout != torch.strided or tensor.device.type == "xla":
        return None
    return Pieces(tensor, dim % tensor.dim(), tensor.split(sizes, dim), Range(0, 1, len(sizes)))


def sliced(value: Any, start: Any, stop: Any) -> Any:
    """`value[start:stop]`. Export would assume of a view with a dynamic length that it has neither 0 rows nor 1."""
    rows = rows_of(value) if isinstance(value, Tensor) and {type(start), type(stop)} <= {int, type(None)} else None
    if rows is None or type(length := rows.count) is int:
        return value[start:stop]
    first, end = (
        default if bound is None else at_least_zero(length + bound) if bound < 0 else smaller(length, bound)
        for bound, default in ((start, 0), (stop, length))
    )
    return Rows(rows.packed, Range(first, 1, at_least_zero(end - first)))


def _enumerate(iterable: Any, start: Any = 0) -> Iterable[Any]:
    if (inner := counted(iterable)) is not None:
        return Zip([Range(_bound(start), 1, None), inner])
    return (layers_of(iterable, start) if type(start) is int else None) or enumerate(plain(iterable), start)


def _zip(*iterables: Any, strict: bool = False) -> Counted | Iterator[Any]:
    parts = [part for part in map(counted, iterables) if part is not None]
    if not parts or len(parts) < len(iterables) or (strict and any(part.count != parts[0].count for part in parts)):
        return zip(*map(plain, iterables), strict=strict)
    return Zip(parts)


def _reversed(sequence: Any) -> Counted | Iterator[Any]:
    if isinstance(sequence, Tensor):
        return reversed(sequence)  # torch flips it, which copies.
    inner = _by_itself(sequence)
    return reversed(plain(sequence)) if inner is None or inner.wrappers else inner.reversed()


def _copied(kind: type, *arguments: Any) -> Any:
    """A list is copied, and a wrapper is used up, before the loop begins."""
    inner = _by_itself(arguments[0]) if len(arguments) == 1 else None
    is_lazy = inner is not None and not inner.wrappers and all(isinstance(part, Tensor) for part in inner.sources)
    return inner if is_lazy else kind(*map(plain, arguments))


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
