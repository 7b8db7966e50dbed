"""Padding, and the sliding windows that convolutions, pooling and stencils read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch.fx import Node

from hopcompat._backends.cpp.dims import Dim, Shape
from hopcompat._backends.cpp.frame import Frame
from hopcompat._backends.cpp.nests import store
from hopcompat._backends.cpp.rules.table import rule
from hopcompat._backends.cpp.values import V, Value, View, constant, expanded, flipped, formula, restrided, sliced
from hopcompat._ir.records import spec
from hopcompat._state.local_sizes import used_by

aten = torch.ops.aten

# For each of the last dimensions, how many elements are added before it and after it
Widths = Sequence[tuple[int, int]]
Mode = Literal["circular", "reflection", "replication"]


def padded_shape(shape: Shape, widths: Widths) -> Shape:
    kept = len(shape) - len(widths)
    return (*shape[:kept], *(size + before + after for size, (before, after) in zip(shape[kept:], widths)))


def inside(whole: V, shape: Shape, widths: Widths) -> V:
    """The part of a padded tensor that has this shape."""
    for dim, (before, _) in enumerate(widths, len(shape) - len(widths)):
        whole = sliced(whole, dim, before, shape[dim])
    return whole


def padded(frame: Frame, x: Value, widths: Widths, fill: float = 0) -> View:
    """`x` in memory, with `fill` around it. No width is negative."""
    if not any(map(any, widths)):
        return frame.cheap_view(x)
    result = frame.new_for(x, padded_shape(x.shape, widths))
    store(frame.code, result, constant(fill, x.dtype))
    store(frame.code, inside(result, x.shape, widths), x)
    return result


def windows(x: V, positions: Shape, kernel: Shape, stride: Sequence[int], dilation: Sequence[int]) -> V:
    """The last dimensions of `x` give way to these `positions` of a window, and then to its elements."""
    kept = len(x.shape) - len(kernel)

    def change(strides: Shape) -> tuple[Sequence[Dim], Dim]:
        steps = [by * step for factors in (stride, dilation) for by, step in zip(factors, strides[kept:])]
        return (*strides[:kept], *steps), 0

    return restrided(x, (*x.shape[:kept], *positions, *kernel), change)


def _borders(whole: View, shape: Shape, widths: Widths, mode: Mode) -> list[tuple[View, View]]:
    """Each border, and the elements that it repeats. A later one may repeat parts of an earlier one."""
    pairs, first = [], len(shape) - len(widths)
    for dim, (before, after) in reversed(list(enumerate(widths, first))):
        strip, end = whole, before + shape[dim]
        for outer in range(first, dim):
            strip = sliced(strip, outer, widths[outer - first][0], shape[outer])
        starts = {"circular": (shape[dim], before), "reflection": (before + 1, end - after - 1)}.get(mode)
        for side, (start, count) in enumerate([(0, before), (end, after)]):
            border = sliced(strip, dim, start, count)
            if count and starts is None:
                pairs.append((border, expanded(sliced(strip, dim, (before, end - 1)[side], 1), border.shape)))
            elif count and starts is not None:
                source = sliced(strip, dim, starts[side], count)
                pairs.append((border, flipped(source, [dim]) if mode == "reflection" else source))
    return pairs


def _extended(frame: Frame, x: Value, widths: Widths, mode: Mode) -> View:
    result = frame.new_for(x, padded_shape(x.shape, widths))
    store(frame.code, inside(result, x.shape, widths), x)
    for border, source in _borders(result, x.shape, widths, mode):
        store(frame.code, border, source)
    return result


def _given_widths(node: Node, x: Value, padding: Sequence[Dim]) -> Widths | None:
    """None unless each is known to be less than its dimension."""
    widths = list(zip(padding[::2], padding[1::2]))[::-1]
    sizes = zip(spec(node.all_input_nodes[-1]).shape[-len(widths) :], widths)
    are_known = all(isinstance(width, int) and width >= 0 for width in padding)
    return widths if are_known and all(max(pair) < _least(size) for size, pair in sizes) else None


def _least(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else 0 if used_by(size) or not size.node.expr.is_Symbol else 2


def _mode(node: Node) -> Mode:
    return "reflection" if "reflection" in str(node.target) else "replication"


_PADS = [f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)]


@rule(" ".join(f"{name}.default" for name in _PADS), moves=True)
def _pad(frame: Frame, node: Node, x: Value, padding: Sequence[Dim]) -> Value | None:
    widths = _given_widths(node, x, padding)
    return None if widths is None else _extended(frame, x, widths, _mode(node))


@rule(" ".join(f"{name}_backward.default" for name in _PADS))
def _pad_backward(frame: Frame, node: Node, gradient: Value, x: Value, padding: Sequence[Dim]) -> Value | None:
    if (widths := _given_widths(node, x, padding)) is None:
        return None
    totals = frame.copy(gradient, frame.new_for(gradient))
    for border, source in reversed(_borders(totals, x.shape, widths, _mode(node))):
        store(frame.code, source, formula("{0} + {1}", x.dtype, source, border))
    return inside(totals, x.shape, widths)


def shifts_of(roll: Any) -> dict[int, int] | None:
    """For each dimension, the least shift that does what this call does. None unless all are known to fit."""
    shape, amounts, dims = spec(roll).shape, roll.args[1], roll.args[2] if roll.args[2:] else ()
    shifts = dict.fromkeys(range(len(shape)), 0)
    if not dims or not all(isinstance(amount, int) for amount in amounts):
        return None
    for amount, dim in zip(amounts, dims):
        shifts[dim % len(shape)] += amount
    for dim, size in enumerate(shape):
        if isinstance(size, int) and size:
            shifts[dim] = (shifts[dim] + size // 2) % size - size // 2
    return shifts if all(abs(shifts[dim]) <= _least(size) for dim, size in enumerate(shape)) else None


@rule("roll.default", moves=True)
def _roll(frame: Frame, node: Node, x: Value, *_: object) -> Value | None:
    """All rolls of one tensor are views of one copy, which has a border for the farthest of them."""
    (source,), own = node.all_input_nodes, shifts_of(node)
    if own is None:
        return None
    every = [shifts for user in source.users if user.target is aten.roll.default and (shifts := shifts_of(user))]
    widths = [(max(0, *(s[dim] for s in every)), max(0, *(-s[dim] for s in every))) for dim in own]
    if source not in frame.bordered:
        frame.bordered[source] = whole = _extended(frame, x, widths, "circular")
        frame.owned.discard(whole.buffer)
    return inside(frame.bordered[source], x.shape, [(before - own[dim], 0) for dim, (before, _) in enumerate(widths)])
