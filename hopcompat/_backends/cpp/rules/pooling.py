"""Pooling, as folds over windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from hopcompat._backends.cpp.dims import Dim, Shape
from hopcompat._backends.cpp.frame import Frame
from hopcompat._backends.cpp.nests import MAXIMUM, MINIMUM, SUM, Fold, store
from hopcompat._backends.cpp.rules.reductions import folded
from hopcompat._backends.cpp.rules.table import rule, working_dtype
from hopcompat._backends.cpp.rules.windows import Widths, inside, padded, padded_shape, windows
from hopcompat._backends.cpp.values import V, Value, View, constant, converted, formula, permuted, position
from hopcompat._ir.editing import results_of


class _Pool(NamedTuple):
    sizes: Shape  # of the dimensions that are pooled
    positions: Shape
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    rounds_up: bool

    @classmethod
    def of(cls, node: Node, x: Value, result: Shape, rounds_up: bool, *given: Sequence[Dim]) -> _Pool | None:
        """`given` are the kernel, the stride, the padding and the dilation."""
        rank = 3 if "3d" in str(node.target) else 2
        lists = [tuple(numbers or given[0]) * (rank // len(numbers or given[0])) for numbers in given]
        if not x.dtype.is_floating_point or 0 in x.shape or not all(isinstance(n, int) for ns in lists for n in ns):
            return None
        return cls(x.shape[-rank:], result[-rank:], lists[0], lists[1], lists[2], lists[3], rounds_up)

    @property
    def widths(self) -> Widths:
        return [(width, width + self.rounds_up * (step - 1)) for width, step in zip(self.padding, self.stride)]

    def windows(self, x: V) -> V:
        return windows(x, self.positions, self.kernel, self.stride, self.dilation)

    def folded(self, frame: Frame, taps: Value, how: Fold) -> Value:
        kept = len(taps.shape) - len(self.kernel)
        return permuted(folded(frame, taps, list(range(kept, len(taps.shape))), how), range(kept))

    def for_each_tap(self, x: V) -> V:
        return permuted(x, [*range(len(x.shape)), *[None] * len(self.kernel)])

    def place(self, steps: Shape) -> View:
        """For each tap, where it lies in a tensor with these strides."""
        start = -sum(width * step for width, step in zip(self.padding, steps))
        return self.windows(position(start, self.sizes, steps))

    def flat_index(self) -> Value:
        """For each tap its index in a flat image, or -1 in the padding."""
        index: Value = self.place(tuple(math.prod(self.sizes[dim + 1 :]) for dim in range(len(self.sizes))))
        for dim in (dim for dim, widths in enumerate(self.widths) if any(widths)):
            row = self.place(tuple(int(other == dim) for other in range(len(self.sizes))))
            index = formula("({0} >= 0) & ({0} < {1}) ? {2} : -1", torch.int64, row, position(self.sizes[dim]), index)
        return index

    def tap_count(self, dtype: torch.dtype, with_padding: bool) -> Value:
        """How many taps each window has."""
        count = constant(1, dtype)
        for dim, (size, length, step, width) in enumerate(zip(self.sizes, self.kernel, self.stride, self.padding)):
            taps = constant(length, dtype)
            if self.rounds_up or (width and not with_padding):
                start = position(-width, self.positions, tuple(step * (d == dim) for d in range(len(self.sizes))))
                ends = position(-width * with_padding), position(size + width * with_padding)
                taps = formula(f"lesser({{0}} + {length}, {{2}}) - greater({{0}}, {{1}})", dtype, start, *ends)
            count = formula("{0} * {1}", dtype, count, taps)
        return count

    def spread(self, frame: Frame, x: Value, shares: Value) -> Value:
        """The gradient of `x`, from that of each tap."""
        totals = frame.new(shares.dtype, padded_shape(x.shape, self.widths), frame.order_for(x.shape))
        store(frame.code, totals, constant(0, shares.dtype))
        taps = self.windows(totals)
        overlaps = any(step <= gap * (size - 1) for step, gap, size in zip(self.stride, self.dilation, self.kernel))
        store(
            frame.code, taps, formula("{0} + {1}", taps.dtype, taps, shares) if overlaps else shares, overlaps=overlaps
        )
        return converted(inside(totals, x.shape, self.widths), x.dtype)


@rule("max_pool2d_with_indices.default max_pool3d_with_indices.default")
def _maximum(frame: Frame, node: Node, x: Value, *options: list[Dim]) -> list[Value] | None:
    """A NaN beats every number. The index is that of the last NaN, or else of the first maximum."""
    results = results_of(node)
    if (pool := _Pool.of(node, x, frame.shape(next(iter(results))), bool(options[4]), *options[:4])) is None:
        return None
    taps = pool.windows(padded(frame, x, pool.widths, -math.inf))
    best = pool.folded(frame, taps, MAXIMUM)
    if not any(result.users and at == 1 for result, at in results.items()):
        return [best]
    best = frame.cheap(best)
    is_small = isinstance(count := math.prod(pool.sizes), int) and count < 2**30
    dtype, most = (torch.int32, "__INT_MAX__") if is_small else (torch.int64, "__LONG_MAX__")
    template = f"{{0}} != {{0}} ? ~{{2}} : ({{0}} == {{1}}) & ({{2}} >= 0) ? {{2}} : {most}"
    candidates = formula(template, dtype, taps, pool.for_each_tap(best), converted(pool.flat_index(), dtype))
    return [best, formula("{0} < 0 ? ~{0} : {0}", torch.int64, pool.folded(frame, candidates, MINIMUM))]


@rule("max_pool2d_with_indices_backward.default max_pool3d_with_indices_backward.default")
def _maximum_backward(frame: Frame, node: Node, gradient: Value, x: Value, *options: list[Dim] | Value) -> Value | None:
    *geometry, rounds_up, indices = options
    if (pool := _Pool.of(node, x, gradient.shape, bool(rounds_up), *geometry)) is None:  # type: ignore[arg-type]
        return None
    chosen, share = (pool.for_each_tap(frame.cheap(value)) for value in (indices, gradient))  # type: ignore[arg-type]
    return pool.spread(
        frame, x, formula("{0} == {1} ? {2} : 0", working_dtype(x.dtype), chosen, pool.flat_index(), share)
    )


def _averaged(frame: Frame, pool: _Pool, total: Value, with_padding: bool, divisor: int | None) -> Value:
    dtype = working_dtype(total.dtype)
    count = pool.tap_count(dtype, with_padding) if divisor is None else constant(divisor, dtype)
    return formula("{0} / {1}", dtype, total, count)


@rule("avg_pool2d.default avg_pool3d.default")
def _average(
    frame: Frame,
    node: Node,
    x: Value,
    kernel: list[Dim],
    stride: list[Dim],
    padding: list[Dim],
    rounds_up: bool = False,
    with_padding: bool = True,
    divisor: int | None = None,
) -> Value | None:
    if (pool := _Pool.of(node, x, frame.shape(node), rounds_up, kernel, stride, padding, [1])) is None:
        return None
    total = pool.folded(frame, converted(pool.windows(padded(frame, x, pool.widths)), working_dtype(x.dtype)), SUM)
    return converted(_averaged(frame, pool, total, with_padding, divisor), x.dtype)


@rule("avg_pool2d_backward.default avg_pool3d_backward.default")
def _average_backward(
    frame: Frame,
    node: Node,
    gradient: Value,
    x: Value,
    kernel: list[Dim],
    stride: list[Dim],
    padding: list[Dim],
    rounds_up: bool = False,
    with_padding: bool = True,
    divisor: int | None = None,
) -> Value | None:
    if (pool := _Pool.of(node, x, gradient.shape, rounds_up, kernel, stride, padding, [1])) is None:
        return None
    shares = frame.cheap(_averaged(frame, pool, gradient, with_padding, divisor))
    return pool.spread(frame, x, pool.for_each_tap(shares))


def _even_kernel(node: Node, x: Value, result: Shape) -> list[Dim] | None:
    """That of an adaptive pool whose windows are all alike."""
    pairs = list(zip(x.shape, result))[-3 if "3d" in str(node.target) else -2 :]
    is_even = all(
        isinstance(size, int) and isinstance(count, int) and count and not size % count for size, count in pairs
    )
    return [size // count for size, count in pairs] if is_even else None


@rule("_adaptive_avg_pool2d.default _adaptive_avg_pool3d.default")
def _adaptive(frame: Frame, node: Node, x: Value, _: object) -> Value | None:
    kernel = _even_kernel(node, x, frame.shape(node))
    return None if kernel is None else _average(frame, node, x, kernel, kernel, [0])


@rule("_adaptive_avg_pool2d_backward.default _adaptive_avg_pool3d_backward.default")
def _adaptive_backward(frame: Frame, node: Node, gradient: Value, x: Value) -> Value | None:
    kernel = _even_kernel(node, x, gradient.shape)
    return None if kernel is None else _average_backward(frame, node, gradient, x, kernel, kernel, [0])
