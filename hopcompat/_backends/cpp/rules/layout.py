"""Views, which cost nothing, and the operators that put parts side by side."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
from torch.fx import Node

from hopcompat._backends.cpp.dims import Dim, Shape
from hopcompat._backends.cpp.frame import Frame
from hopcompat._backends.cpp.nests import store
from hopcompat._backends.cpp.rules.table import rule
from hopcompat._backends.cpp.values import (
    ARITHMETIC,
    Value,
    View,
    constant,
    converted,
    disturbs,
    expanded,
    flipped,
    permuted,
    restrided,
    selected,
    sliced,
)
from hopcompat._ir.editing import results_of
from hopcompat._ir.records import spec


@rule("alias clone detach lift_fresh_copy", moves=True)
def _same(frame: Frame, node: Node, x: Value, *_: object) -> Value:
    return x


@rule("view.default _unsafe_view reshape squeeze unsqueeze", moves=True)
def _reshape(frame: Frame, node: Node, x: Value, *_: object) -> Value:
    return frame.reshaped(x, frame.shape(node))


@rule("expand", moves=True)
def _expand(frame: Frame, node: Node, x: Value, *_: object) -> Value:
    return expanded(frame.cheap(x), frame.shape(node))


@rule("prims.broadcast_in_dim", moves=True)
def _broadcast(frame: Frame, node: Node, x: Value, shape: Shape, dims: list[int]) -> Value:
    order = [dims.index(dim) if dim in dims else None for dim in range(len(shape))]
    return _expand(frame, node, permuted(x, order))


@rule("permute", moves=True)
def _permute(frame: Frame, node: Node, x: Value, order: list[int]) -> Value:
    return permuted(x, order)


@rule("t transpose.int", moves=True)
def _transpose(frame: Frame, node: Node, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return permuted(x, order)


@rule("flip", moves=True)
def _flip(frame: Frame, node: Node, x: Value, dims: list[int]) -> Value:
    return flipped(x, dims)


@rule("select.int", moves=True)
def _select(frame: Frame, node: Node, x: Value, dim: int, index: Dim) -> Value:
    return selected(x, dim % len(x.shape), _from_start(frame, index, x.shape[dim]))


@rule("slice.Tensor", moves=True)
def _slice(frame: Frame, node: Node, x: Value, dim: int, start: Dim | None, end: Dim | None, step: Dim) -> Value:
    return _part(frame, x, dim, start, frame.shape(node)[dim], step)


@rule("diagonal.default", moves=True)
def _diagonal(frame: Frame, node: Node, x: Value, offset: Dim, first: int, second: int) -> Value | None:
    return _diagonal_of(x, frame.shape(node), offset, first, second) if isinstance(offset, int) else None


@rule("split.Tensor unsafe_split.Tensor", moves=True)
def _split(frame: Frame, node: Node, x: Value, size: Dim, dim: int) -> Sequence[Value]:
    sizes = {position or 0: frame.shape(part)[dim] for part, position in results_of(node).items()}
    return [sliced(x, dim % len(x.shape), i * size, sizes.get(i, 0)) for i in range(max(sizes) + 1)]


@rule("split_with_sizes unsafe_split_with_sizes", moves=True)
def _split_with_sizes(frame: Frame, node: Node, x: Value, sizes: list[Dim], dim: int) -> Sequence[Value]:
    return [sliced(x, dim % len(x.shape), sum(sizes[:i]), size) for i, size in enumerate(sizes)]


@rule("unbind.int", moves=True)
def _unbind(frame: Frame, node: Node, x: Value, dim: int) -> Sequence[Value]:
    return [selected(x, dim % len(x.shape), i) for i in range(frame.code.dims.hint(x.shape[dim]))]


@rule("cat.default", moves=True)
def _cat(frame: Frame, node: Node, tensors: list[Value], dim: int) -> Value | None:
    tensors = [x for x in tensors if 0 not in x.shape]
    if not _can_convert(node, tensors):
        return None
    result = frame.room_for(node, frame.order_for(frame.shape(node)))
    dim %= len(result.shape)
    for x, start in zip(tensors, itertools.accumulate((x.shape[dim] for x in tensors), initial=0)):
        store(frame.code, sliced(result, dim, start, x.shape[dim]), converted(x, result.dtype))
    return result


@rule("stack.default", moves=True)
def _stack(frame: Frame, node: Node, tensors: list[Value], dim: int) -> Value | None:
    if not _can_convert(node, tensors):
        return None
    result = frame.room_for(node)
    for i, x in enumerate(tensors):
        store(frame.code, selected(result, dim % len(result.shape), i), converted(x, result.dtype))
    return result


def _can_convert(node: Node, tensors: Sequence[Value]) -> bool:
    dtypes = {spec(node).dtype, *(x.dtype for x in tensors)}
    return len(dtypes) == 1 or dtypes <= ARITHMETIC.keys()


@rule("constant_pad_nd")
def _pad(frame: Frame, node: Node, x: Value, widths: list[Dim], fill: float) -> Value | None:
    if not all(isinstance(number, (int, float)) for number in (*widths, fill)):
        return None
    result = inner = frame.copy(
        constant(fill, x.dtype, frame.shape(node)), frame.room_for(node, frame.order_for(x.shape))
    )
    for dim, before, after in zip(reversed(range(len(x.shape))), widths[::2], widths[1::2]):
        size = frame.code.dims.computed(x.shape[dim] + min(before, 0) + min(after, 0))
        x, inner = sliced(x, dim, max(-before, 0), size), sliced(inner, dim, max(before, 0), size)
    if all(frame.code.dims.hint(size) > 0 for size in x.shape):
        store(frame.code, inner, x)
    return result


@rule("slice_scatter", moves=True)
def _slice_scatter(
    frame: Frame, node: Node, x: Value, new: Value, dim: int, start: Dim | None, end: Dim | None, step: Dim
) -> Value | None:
    return _replace(frame, node, x, new, lambda whole: _part(frame, whole, dim, start, new.shape[dim], step))


@rule("select_scatter", moves=True)
def _select_scatter(frame: Frame, node: Node, x: Value, new: Value, dim: int, index: Dim) -> Value | None:
    return _replace(frame, node, x, new, lambda whole: _select(frame, node, whole, dim, index))


@rule("diagonal_scatter", moves=True)
def _diagonal_scatter(frame: Frame, node: Node, x: Value, new: Value, offset: Dim, *dims: int) -> Value | None:
    if not isinstance(offset, int):
        return None
    return _replace(frame, node, x, new, lambda whole: _diagonal_of(whole, new.shape, offset, *dims))


@rule("slice_backward")
def _slice_backward(frame: Frame, node: Node, gradient: Value, shape: Shape, *where: Any) -> Value | None:
    return _slice_scatter(frame, node, constant(0, gradient.dtype, frame.shape(node)), gradient, *where)


@rule("select_backward")
def _select_backward(frame: Frame, node: Node, gradient: Value, shape: Shape, *where: Any) -> Value | None:
    return _select_scatter(frame, node, constant(0, gradient.dtype, frame.shape(node)), gradient, *where)


def _replace(frame: Frame, node: Node, x: Value, new: Value, part_of: Callable[[Value], Value]) -> Value | None:
    if new.dtype != x.dtype and not {new.dtype, x.dtype} <= ARITHMETIC.keys():
        return None
    part, others = part_of(x), [converted(new, x.dtype)]
    if part == new:
        return x
    # A part that is computed from itself, an element at a time, needs no copy first.
    is_harmless = isinstance(part, View) and not disturbs(part, new)
    result = frame.take(x, [] if is_harmless else others) or frame.copy(x, frame.room_for(node))
    store(frame.code, part_of(result), others[0])
    return result


def _part(frame: Frame, x: Value, dim: int, start: Dim | None, size: Dim, step: Dim) -> Value:
    return sliced(x, dim % len(x.shape), _from_start(frame, start or 0, x.shape[dim]), size, step)


def _from_start(frame: Frame, index: Dim, size: Dim) -> Dim:
    if isinstance(index, int) and index >= 0:
        return index
    return frame.code.dims.computed(sympy.Piecewise((sympy.Max(index + size, 0), index < 0), (index, True)))


def _diagonal_of(x: Value, shape: Shape, offset: int, first: int, second: int) -> Value:
    def change(strides: Shape) -> tuple[list[Dim], Dim]:
        rest = [stride for dim, stride in enumerate(strides) if dim not in (first % rank, second % rank)]
        return [*rest, strides[first] + strides[second]], abs(offset) * strides[second if offset > 0 else first]

    rank = len(x.shape)
    return restrided(x, shape, change)
