"""Reads and writes at positions that are data. Every index is checked before any is used."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from hopcompat._backends.cpp.code import address
from hopcompat._backends.cpp.dims import Dim, Shape, text
from hopcompat._backends.cpp.frame import Frame
from hopcompat._backends.cpp.nests import store
from hopcompat._backends.cpp.rules.pointwise import Operand, as_value
from hopcompat._backends.cpp.rules.reductions import fail_if_any
from hopcompat._backends.cpp.rules.table import rule, working_dtype
from hopcompat._backends.cpp.values import (
    ARITHMETIC,
    Lookup,
    Value,
    View,
    broadcast,
    converted,
    expanded,
    formula,
    permuted,
    position,
    replaced,
    selected,
)


class _Selection(NamedTuple):
    """Some elements of a tensor, as a tensor of `shape`."""

    shape: Shape
    sources: list[int | None]  # for each of its dimensions, the tensor's own that runs along with it
    indices: dict[int, Value]  # for the tensor's other dimensions; they broadcast to `shape`

    def of(self, x: View) -> Value:
        strides = tuple(0 if dim is None else x.strides[dim] for dim in self.sources)
        offset, shift = x.offset, None
        for dim, index in self.indices.items():
            if isinstance(index, View) and index.buffer is None:
                offset += index.offset * x.strides[dim]
                steps = expanded(index, self.shape).strides
                strides = tuple(stride + step * x.strides[dim] for stride, step in zip(strides, steps))
                continue
            term = formula("{0} * {1}", torch.int64, index, position(x.strides[dim]))
            shift = term if shift is None else formula("{0} + {1}", torch.int64, shift, term)
        view = View(x.buffer, x.dtype, self.shape, strides, offset)
        return view if shift is None else Lookup("", x.dtype, self.shape, (view, expanded(shift, self.shape)))


def _checked(frame: Frame, node: Node, index: Value, size: Dim, *, wraps: bool) -> Value:
    """Indices from 0 to `size`, in memory that no update writes. A single one becomes a variable."""
    name = str(node.target).split(".")[1]
    error = RuntimeError if name.startswith(("gather", "scatter")) else IndexError
    message = f"{name}: index out of bounds in a compiled loop or branch"
    code, least = frame.code, -size if wraps else 0
    if all(count == 1 for count in index.shape):
        source = index if isinstance(index, View) else frame.copy(index)
        given, variable = code.variable(), code.variable()
        code.assign(given, text(source.offset) if source.buffer is None else f"*({address(source)})", [source])
        code.fail_if(f"{given} < {text(least)} || {given} >= {text(size)}", error, message)
        code.assign(variable, f"{given} < 0 ? {given} + {text(size)} : {given}")
        return position(variable, index.shape, (0,) * len(index.shape))
    if isinstance(index, View) and index.buffer is None and len(index.shape) == 1 and not wraps:
        ends = [text(index.offset), text(index.offset + (index.shape[0] - 1) * index.strides[0])]
        outside = " || ".join(f"{end} < 0 || {end} >= {text(size)}" for end in ends)
        code.fail_if(f"{text(index.shape[0])} > 0 && ({outside})", error, message)
        return index
    index = frame.cheap(index)
    wrong = formula("({0} < {1}) | ({0} >= {2})", torch.bool, index, position(least), position(size))
    fail_if_any(frame, wrong, error, message)
    return frame.copy(formula("{0} < 0 ? {0} + {1} : {0}", torch.int64, index, position(size)))


def _advanced(frame: Frame, node: Node, x: Value, indices: Sequence[Value | None]) -> _Selection | None:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return None
    common = broadcast([index.shape for index in given.values()])
    others: list[int | None] = [dim for dim in range(len(x.shape)) if dim not in given]
    before = min(given) if max(given) - min(given) < len(given) else 0
    sources = others[:before] + [None] * len(common) + others[before:]
    sizes = iter(common)
    shape = tuple(next(sizes) if dim is None else x.shape[dim] for dim in sources)
    if 0 in shape:
        return None
    for dim, index in given.items():
        order = [*range(len(index.shape)), *[None] * (len(others) - before)]
        given[dim] = permuted(_checked(frame, node, index, x.shape[dim], wraps=True), order)
    return _Selection(shape, sources, given)


def _along(frame: Frame, node: Node, x: Value, dim: int, index: Value, *, wraps: bool = False) -> _Selection | None:
    """Whole slices, one for each index."""
    if not x.shape or 0 in x.shape:
        return None
    dim %= len(x.shape)
    index = _checked(frame, node, index if index.shape else permuted(index, [None]), x.shape[dim], wraps=wraps)
    sources = [None if other == dim else other for other in range(len(x.shape))]
    spread = permuted(index, [0, *[None] * (len(x.shape) - dim - 1)])
    return _Selection(replaced(x.shape, dim, index.shape[0]), sources, {dim: spread})


def _each(frame: Frame, node: Node, x: Value, dim: int, index: Value) -> _Selection | None:
    """One element for each index."""
    if not x.shape or len(index.shape) != len(x.shape) or 0 in index.shape:
        return None
    dim %= len(x.shape)
    if not all(map(_fits, replaced(index.shape, dim), replaced(x.shape, dim))):
        return None
    sources = [None if other == dim else other for other in range(len(x.shape))]
    return _Selection(index.shape, sources, {dim: _checked(frame, node, index, x.shape[dim], wraps=False)})


def _fits(size: Dim, room: Dim) -> bool:
    return size == room or (isinstance(size, int) and isinstance(room, int) and size < room)


def _write(frame: Frame, node: Node, x: Value, where: _Selection | None, new: Value, adds: bool) -> Value | None:
    if where is None or (adds and x.dtype not in ARITHMETIC):
        return None
    if new.dtype not in (x.dtype, working_dtype(x.dtype) if adds else x.dtype):
        return None
    while len(new.shape) > len(where.shape):
        new = selected(new, 0, 0)
    if any(size not in (1, wanted) for size, wanted in zip(reversed(new.shape), reversed(where.shape))):
        return None
    others = [new]
    result = frame.take(x, others, despite=frame.written_back(node)) or frame.copy(x, frame.room_for(node))
    target = where.of(result)
    if adds and working_dtype(x.dtype) != x.dtype:
        # An element may be met many times, and is rounded once. Of the wider memory only those elements are touched.
        totals = where.of(frame.new(working_dtype(x.dtype), x.shape))
        store(frame.code, totals, converted(target, totals.dtype))
        store(frame.code, totals, formula("{0} + {1}", totals.dtype, totals, others[0]))
        store(frame.code, target, converted(totals, x.dtype))
    else:
        store(frame.code, target, formula("{0} + {1}", x.dtype, target, others[0]) if adds else others[0])
    return result


@rule("index.Tensor _unsafe_index.Tensor", moves=True)
def _index(frame: Frame, node: Node, x: Value, indices: list[Value | None]) -> Value | None:
    where = _advanced(frame, node, x, indices)
    return where and where.of(frame.in_memory(x))


@rule("index_select.default", moves=True)
def _index_select(frame: Frame, node: Node, x: Value, dim: int, index: Value) -> Value | None:
    where = _along(frame, node, x, dim, index)
    return where and where.of(frame.in_memory(x))


@rule("gather.default", moves=True)
def _gather(frame: Frame, node: Node, x: Value, dim: int, index: Value, *_: object) -> Value | None:
    where = _each(frame, node, x, dim, index)
    return where and where.of(frame.in_memory(x))


@rule("embedding", moves=True)
def _embedding(frame: Frame, node: Node, table: Value, index: Value, *_: object) -> Value:
    rows = permuted(_checked(frame, node, index, table.shape[0], wraps=False), [*range(len(index.shape)), None])
    return _Selection(frame.shape(node), [*[None] * len(index.shape), 1], {0: rows}).of(frame.in_memory(table))


@rule("index_put _unsafe_index_put", moves=True)
def _index_put(frame: Frame, node: Node, x: Value, indices: list[Value | None], new: Value, adds: bool) -> Value | None:
    return _write(frame, node, x, _advanced(frame, node, x, indices), new, adds)


@rule("index_copy.default", moves=True)
def _index_copy(frame: Frame, node: Node, x: Value, dim: int, index: Value, new: Value) -> Value | None:
    return _write(frame, node, x, _along(frame, node, x, dim, index), new, False)


@rule("index_add.default")
def _index_add(frame: Frame, node: Node, x: Value, dim: int, index: Value, new: Value, alpha: Operand) -> Value | None:
    dtype = working_dtype(new.dtype)
    scaled = formula("{0} * {1}", dtype, new, as_value(alpha, dtype))
    return _write(frame, node, x, _along(frame, node, x, dim, index), scaled, True)


@rule("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(frame: Frame, node: Node, x: Value, dim: int, index: Value, new: Operand) -> Value | None:
    return _write(frame, node, x, _along(frame, node, x, dim, index, wraps=True), as_value(new, x.dtype), False)


@rule("scatter.src scatter.value scatter_add.default")
def _scatter(frame: Frame, node: Node, x: Value, dim: int, index: Value, new: Operand) -> Value | None:
    value = as_value(new, x.dtype)
    if value.shape not in ((), index.shape):
        return None
    return _write(frame, node, x, _each(frame, node, x, dim, index), value, "add" in str(node.target))
