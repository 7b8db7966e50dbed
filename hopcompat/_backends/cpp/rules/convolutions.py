"""Convolutions. Forward and both gradients are each a product of windows with a matrix, with the channels last."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import sympy
import torch
from torch.fx import Node

from hopcompat._backends.cpp.dims import Dim, Dims, Shape
from hopcompat._backends.cpp.frame import Frame
from hopcompat._backends.cpp.nests import SUM, store
from hopcompat._backends.cpp.rules.products import gathered_product
from hopcompat._backends.cpp.rules.reductions import folded
from hopcompat._backends.cpp.rules.table import rule
from hopcompat._backends.cpp.rules.windows import inside, padded, windows
from hopcompat._backends.cpp.schedule import FEWEST_LANES
from hopcompat._backends.cpp.values import V, Value, View, constant, formula, permuted, replaced, restrided, sliced
from hopcompat._ir.editing import results_of
from hopcompat._ir.records import spec
from hopcompat._state.local_sizes import used_by

aten = torch.ops.aten

_DTYPES = (torch.float32, torch.float64)


class _Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    @classmethod
    def of(cls, x: Value, weight: Value, groups: Dim, *given: Sequence[Dim]) -> _Geometry | None:
        """None for a convolution that is left to torch."""
        lists = [[*numbers] * (len(weight.shape) - 2) if len(numbers) == 1 else [*numbers] for numbers in given]
        is_known = all(isinstance(n, int) for n in (groups, *weight.shape, x.shape[1], *itertools.chain(*lists)))
        is_plain = x.dtype in _DTYPES and weight.dtype == x.dtype and len(x.shape) == len(weight.shape)
        if not is_known or not is_plain or 0 in (*x.shape, *weight.shape) or min(lists[1]) < 0:
            return None
        return cls(lists[0], lists[1], lists[2], groups)


def images(nodes: Sequence[Node], dims: Dims) -> set[Shape]:
    """The shapes, without the channels, of what convolutions read and write. Such tensors keep the channels last."""
    calls = [node for node in nodes if node.target in (aten.convolution.default, aten.convolution_backward.default)]
    tensors = [tensor for node in calls for tensor in (*node.args[: 1 + ("backward" in str(node.target))], node)]
    likes = [spec(tensor) for tensor in tensors if isinstance(tensor, Node) and "spec" in tensor.meta]
    return {replaced(dims.shape(like), 1) for like in likes if like.dtype in _DTYPES and not used_by(*like.shape)}


@rule("convolution.default")
def _convolution(
    frame: Frame,
    node: Node,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[Dim],
    padding: list[Dim],
    dilation: list[Dim],
    is_transposed: bool,
    _: object,
    groups: Dim,
) -> Value | None:
    if (geometry := _Geometry.of(x, weight, groups, stride, padding, dilation)) is None:
        return None
    shape = frame.shape(node)
    y = (_spread if is_transposed else _gathered)(frame, x, frame.cheap_view(weight), geometry, shape[2:])
    return y if bias is None else formula("{0} + {1}", y.dtype, y, permuted(bias, [0, *[None] * (len(shape) - 2)]))


@rule("convolution_backward.default")
def _convolution_backward(
    frame: Frame,
    node: Node,
    gradient: Value,
    x: Value,
    weight: Value,
    _: object,
    stride: list[Dim],
    padding: list[Dim],
    dilation: list[Dim],
    is_transposed: bool,
    __: object,
    groups: Dim,
    *___: object,
) -> list[Value | None] | None:
    if (geometry := _Geometry.of(x, weight, groups, stride, padding, dilation)) is None:
        return None
    wanted = {position for result, position in results_of(node).items() if result.users}
    gradient = frame.cheap(gradient)
    results: list[Value | None] = [None, None, None]
    if 0 in wanted:
        back = _gathered if is_transposed else _spread
        results[0] = back(frame, gradient, frame.cheap_view(weight), geometry, x.shape[2:])
    if 1 in wanted:
        wide, narrow = (gradient, x) if is_transposed else (x, gradient)
        results[1] = _correlated(frame, wide, narrow, geometry, weight.shape[2:])
    if 2 in wanted:
        results[2] = permuted(folded(frame, gradient, [0, *range(2, len(x.shape))], SUM), [1])
    return results


def _gathered(frame: Frame, x: Value, weight: View, geometry: _Geometry, positions: Shape) -> Value:
    """An ordinary convolution."""
    x = padded(frame, x, [(width, width) for width in geometry.padding])
    taps = windows(x, positions, weight.shape[2:], geometry.stride, geometry.dilation)
    return _filtered(frame, taps, _in_groups(weight, 0, geometry.groups))


def _filtered(frame: Frame, taps: View, weight: View) -> Value:
    """`taps` are the windows, and `weight` has the groups, the outputs, the inputs and then the kernel."""
    rank = len(weight.shape) - 3
    positions, kernel = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    left = permuted(_in_groups(taps, 1, weight.shape[0]), [1, 0, *positions, *kernel, 2])
    y = _contracted(frame, left, permuted(weight, [0, *positions, 2, 1]), rank + 1)
    y = permuted(y, [1, 0, rank + 2, *range(2, rank + 2)])
    return frame.reshaped(y, (y.shape[0], y.shape[1] * y.shape[2], *y.shape[3:]))


def _spread(frame: Frame, x: Value, weight: View, geometry: _Geometry, sizes: Shape) -> Value:
    """A transposed convolution. Outputs that are a stride apart meet the same taps, so each such phase is ordinary."""
    stride, padding, dilation, groups = geometry
    spans = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:])]
    # Of the result with its padding, row `i * stride + phase` reads the input from row `i` back.
    firsts = [width // step for width, step in zip(padding, stride)]
    counts = tuple(
        size if step == 1 else frame.code.dims.computed(sympy.floor(sympy.S(size + width - 1) / step) - first + 1)
        for size, width, step, first in zip(sizes, padding, stride, firsts)
    )
    widths = [
        (max(span // step - first, 0), max((span + max(step, gap) - 1 - width) // step, 0))
        for span, step, first, width, gap in zip(spans, stride, firsts, padding, dilation)
    ]
    x, grouped = padded(frame, x, widths), _in_groups(weight, 0, groups)
    grouped = permuted(grouped, [0, 2, 1, *range(3, len(grouped.shape))])

    def phase_of(phase: Sequence[int]) -> Value:
        source, part, gaps = x, grouped, []
        for dim, (rest, step, gap, size) in enumerate(zip(phase, stride, dilation, weight.shape[2:])):
            if not (taps := [tap for tap in range(size) if tap * gap % step == rest]):
                return constant(0, x.dtype)
            part = sliced(part, dim + 3, taps[0], len(taps), step // math.gcd(step, gap))
            start = firsts[dim] + widths[dim][0] - taps[0] * gap // step
            source = sliced(source, dim + 2, start, source.shape[dim + 2])
            gaps.append(-gap // math.gcd(step, gap))
        return _filtered(frame, windows(source, counts, part.shape[3:], [1] * len(gaps), gaps), part)

    if all(step == 1 for step in stride):
        return phase_of([0] * len(stride))
    channels = groups * weight.shape[1]
    shape = (x.shape[0], channels, *(count * step for count, step in zip(counts, stride)))
    result = frame.new(x.dtype, shape, frame.order_for((x.shape[0], channels, *sizes)))
    for phase in itertools.product(*map(range, stride)):
        target = result
        for dim, (rest, step) in enumerate(zip(phase, stride), 2):
            target = sliced(target, dim, rest, counts[dim - 2], step)
        store(frame.code, target, phase_of(phase))
    return inside(result, (*shape[:2], *sizes), [(width % step, 0) for width, step in zip(padding, stride)])


def _correlated(frame: Frame, x: Value, gradient: Value, geometry: _Geometry, kernel: Shape) -> Value:
    """The gradient of the weight of an ordinary convolution."""
    rank, groups = len(kernel), geometry.groups
    x = padded(frame, x, [(width, width) for width in geometry.padding])
    taps = _in_groups(windows(x, gradient.shape[2:], kernel, geometry.stride, geometry.dilation), 1, groups)
    positions, offsets = range(3, 3 + rank), range(3 + rank, 3 + 2 * rank)
    right = permuted(_in_groups(gradient, 1, groups), [1, 0, *positions, 2])
    total = _contracted(frame, permuted(taps, [1, *offsets, 2, 0, *positions]), right, rank + 1)
    total = permuted(total, [0, rank + 2, rank + 1, *range(1, rank + 1)])
    return frame.reshaped(total, (gradient.shape[1], *total.shape[2:]))


def _contracted(frame: Frame, a: View, b: Value, rows: int) -> Value:
    """`a` has the groups, that many dimensions of `rows`, and the depth. `b` has the groups, the depth and a column."""
    depth = len(b.shape) - 2
    if b.shape[-1] >= FEWEST_LANES:
        return gathered_product(frame, a, b, rows)
    left = permuted(a, [*range(len(a.shape)), None])
    terms = formula("{0} * {1}", a.dtype, left, permuted(frame.cheap(b), [0, *[None] * rows, *range(1, depth + 2)]))
    total = folded(frame, terms, list(range(rows + 1, rows + 1 + depth)), SUM)
    return permuted(total, [*range(rows + 1), rows + 1 + depth])


def _in_groups(x: V, dim: int, groups: int) -> V:
    size = x.shape[dim] // groups
    return restrided(x, replaced(x.shape, dim, groups, size), lambda s: (replaced(s, dim, s[dim] * size, s[dim]), 0))
