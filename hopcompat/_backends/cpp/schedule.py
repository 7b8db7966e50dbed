"""Chooses the dimensions along which a loop nest runs in vectors, and the order of new tensors in memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from hopcompat._backends.cpp.code import LARGEST_KEPT, Code
from hopcompat._backends.cpp.dims import Shape
from hopcompat._backends.cpp.values import Lookup, Value, View, parts, views
from hopcompat._ir.layouts import Order

LANES = 16  # of the widest vector
FEWEST_LANES = 4
_FEW_ELEMENTS = 64  # A smaller nest runs as its operands lie.
# Estimates, in the time of one operation on a vector
_SCATTERED, _TRANSPOSED, _ACROSS_LANES, _A_LOOP, _A_CALL = 2.5, 0.7, 12, 2, 60


class Schedule(NamedTuple):
    order: Order  # of the loops. The last dimensions run in vectors.
    inner: int  # how many those are
    copied: tuple[View, ...] = ()  # the views that had better be copied into this order first


def schedule(code: Code, target: View | None, value: Value, folded: Collection[int] = ()) -> Schedule:
    """Without a `target`, the result may lie in any order."""
    every = list(dict.fromkeys([*([target] if target else []), *views(value)]))
    costs = _Costs(code, target, value, every, folded)
    leading = target if target and not folded else max(every, key=costs.distinct, default=None)
    steps = costs.strides[leading] if leading else [0] * len(value.shape)
    order = tuple(sorted(costs.dims, key=lambda dim: -(abs(steps[dim]) or math.inf)))
    if len(order) < 2 or costs.elements < _FEW_ELEMENTS or any(isinstance(part, Lookup) for part in parts(value)):
        return Schedule(order, min(len(order), 1))
    groups = dict.fromkeys([order[-1:], *costs.runs(), *((dim,) for dim in order)])
    (_, copied), group = min(((costs.of(group), group) for group in groups), key=lambda pair: pair[0][0])
    return Schedule((*(dim for dim in order if dim not in group), *group), len(group), copied)


def order_for(code: Code, shape: Shape, value: Value | None = None, folded: Collection[int] = ()) -> Order:
    """That of a new tensor, which will hold `value` with these dimensions folded."""
    plain = tuple(range(len(shape)))
    if len(shape) > 2 and (shape[0], *shape[2:]) in code.images and code.dims.hint(shape[1]) >= FEWEST_LANES:
        return (0, *plain[2:], 1)
    if value is None or len(value.shape) < 3:
        return plain
    chosen = schedule(code, None, value, folded)
    inner = chosen.order[len(chosen.order) - chosen.inner :]
    kept = [dim for dim in plain if shape[dim] != 1]
    if any(dim in folded for dim in inner) or kept[len(kept) - len(inner) :] == list(inner):
        return plain
    return (*(dim for dim in plain if dim not in chosen.order), *chosen.order)


def width(size: int) -> int:
    """How many lanes a loop of this length fills."""
    return 1 if size < FEWEST_LANES else min(LANES, 1 << size.bit_length() - 1)


class _Costs:
    """Estimates for one nest, at the example's sizes."""

    def __init__(
        self, code: Code, target: View | None, value: Value, every: list[View], folded: Collection[int]
    ) -> None:
        self._code, self._target, self._folded, self._shape = code, target, folded, value.shape
        self._operations = sum(1 for _ in parts(value)) + 1
        self.sizes = [max(code.dims.hint(size), 1) for size in value.shape]
        self.dims = [dim for dim, size in enumerate(value.shape) if size != 1]
        self.strides = {view: [code.dims.hint(stride) for stride in view.strides] for view in every}
        self.elements = math.prod(self.sizes)

    def distinct(self, view: View, expanded: Collection[int] = ()) -> int:
        return math.prod(self.sizes[dim] for dim in self.dims if view.strides[dim] != 0 or dim in expanded)

    def runs(self) -> Iterator[Order]:
        """The dimensions that some view has side by side in memory."""
        for view in self.strides:
            run = self._run(view)
            for start in range(len(run)):
                if len({dim in self._folded for dim in run[start:]}) == 1:
                    yield run[start:]

    def _run(self, view: View) -> Order:
        run: list[int] = []
        while True:
            step = math.prod(self._shape[dim] for dim in run)
            dim = next((dim for dim in self.dims if view.strides[dim] == step and dim not in run), None)
            if dim is None or view.buffer is None:
                return tuple(run)
            run.insert(0, dim)

    def of(self, group: Order) -> tuple[float, tuple[View, ...]]:
        """The time with these dimensions in vectors, and the copies that it allows for."""
        size = math.prod(self.sizes[dim] for dim in group)
        if not all(isinstance(self._shape[dim], int) for dim in group):
            size = max(size, LANES)
        rows = self.elements / math.prod(self.sizes[dim] for dim in group)
        time, copied = rows * (-(-size // width(size)) * self._operations + _A_LOOP), []
        if group[-1] in self._folded:
            time += self.elements / math.prod(self.sizes[dim] for dim in self._folded) * _ACROSS_LANES
        for view in self.strides:
            is_even = _is_even(view, self._shape, group)
            if is_even and (view.strides[group[-1]] in (0, 1, -1) or view.buffer is None or width(size) == 1):
                continue
            times = self.distinct(view) if view == self._target else self.elements
            as_it_lies, as_copy = times * _SCATTERED if is_even else math.inf, self._copy(view, group)
            time += min(as_it_lies, as_copy)
            copied += [view] * (as_copy < as_it_lies)
        return time, tuple(copied)

    def _copy(self, view: View, group: Order) -> float:
        count, run = self.distinct(view, group), self._run(view)
        if view.buffer is None or (view == self._target and (self._folded or self._is_read(view))):
            return math.inf
        if view != self._target and count <= LARGEST_KEPT and self._code.is_invariant(view):
            return count * _TRANSPOSED / 8
        sides = [math.prod(self.sizes[dim] for dim in dims) for dims in (group, set(run) - set(group))]
        is_quick = min(sides) >= FEWEST_LANES and run[-1] not in group and view.dtype.itemsize in (4, 8)
        return count * (_TRANSPOSED if is_quick else _SCATTERED) + _A_CALL

    def _is_read(self, target: View) -> bool:
        return sum(view.buffer is target.buffer for view in self.strides) > 1


def _is_even(view: View, shape: Shape, group: Sequence[int]) -> bool:
    """Whether one loop can walk these dimensions of it."""
    return all(view.strides[outer] == view.strides[inner] * shape[inner] for outer, inner in itertools.pairwise(group))
