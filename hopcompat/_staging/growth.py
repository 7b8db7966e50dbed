"""Finds the sizes of a loop's carries that change from trip to trip, and how large they can become.

Sizes that change in step are one group: each is its own base plus the group's local size. A trace from such sizes
either gives sizes of the same form again, which proves it for every trip, or splits a group or lowers its bases.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from hopcompat import _compat
from hopcompat._compat.layouts import estimates
from hopcompat._compat.symbolic import Max, is_known
from hopcompat._ir import layouts
from hopcompat._ir.records import Count, nested, spec
from hopcompat._ir.scopes import COUNT
from hopcompat._ir.sizes import example
from hopcompat._state import local_sizes
from hopcompat._state.local_sizes import bound, expression, same
from hopcompat._state.types import Example
from hopcompat._trace.session import Session
from hopcompat._trace.variables import Role, Trace, Variable

aten = torch.ops.aten

_RESIZING = (aten.cat, aten.slice, aten.constant_pad_nd, aten.index_select, aten.repeat, aten.split_with_sizes)
_SOME_TRIPS = 9  # The examples are sizes after these, so that no slice of one has 0 rows or 1.


class Settles(Exception):
    """A size changes once, as it does by broadcasting. Fixed sizes will do, or will name the mistake."""


class Axis(NamedTuple):
    carry: int
    dim: int


@dataclass(eq=False)
class Group:
    axes: list[Axis]
    least: int | None = None  # that its smallest size can be. None if no size falls below its start.
    count: Variable = field(default_factory=lambda: Variable(Role.SIZE, "(a size)", COUNT))  # the local size's value
    size: Count = 0  # the local size, in the latest trace


class Room(NamedTuple):
    """A group's local size stays below `start + trips * step`."""

    start: sympy.Expr
    step: sympy.Expr = sympy.Integer(0)
    is_exact: bool = False  # whether it is just that


class Growth:
    def __init__(self) -> None:
        self.groups: list[Group] = []

    def starts(self, group: Group, carries: Sequence[Variable]) -> list[Count]:
        return [carries[carry].spec.shape[dim] for carry, dim in group.axes]

    def bases(self, group: Group, carries: Sequence[Variable]) -> list[Count]:
        starts = self.starts(group, carries)
        if group.least is None:
            return starts
        smallest = expression(min(starts, key=example))
        return [int(expression(start) - smallest) + group.least for start in starts]

    @contextlib.contextmanager
    def standing_in(self, session: Session, carries: Sequence[Variable]) -> Iterator[None]:
        """The carries have the sizes of any trip."""
        before = [(carry.spec, carry.strides) for carry in carries]
        shapes: dict[int, list[Count]] = {}
        for group in self.groups:
            bases = self.bases(group, carries)
            usual = example(self.first(group, carries)) + _SOME_TRIPS
            group.size = session.size_of(session.stand_in(group.count), example=usual)
            for (position, dim), base in zip(group.axes, bases):
                shapes.setdefault(position, list(carries[position].spec.shape))[dim] = base + group.size
        for position, shape in shapes.items():
            carry = carries[position]
            if carry.strides is not None:
                order = layouts.order_for(estimates(carry.spec.shape), estimates(carry.strides))
                carry.strides = layouts.dense_strides(shape, order)
            carry.spec = carry.spec._replace(shape=tuple(shape))
        try:
            yield
        finally:
            for carry, (like, strides) in zip(carries, before):
                carry.spec, carry.strides = like, strides

    def revise(self, trace: Trace, carries: Sequence[Variable], environment: Callable[[], ShapeEnv]) -> bool:
        """Returns whether the step must be traced again."""
        known = {axis: group for group in self.groups for axis in group.axes}
        parts: dict[tuple[Group | None, sympy.Expr], list[Axis]] = defaultdict(list)
        for position, carry in enumerate(carries):
            given, made = trace.inputs[carry], trace.outputs.get(carry, trace.inputs[carry])
            for dim, (old, new) in enumerate(zip(spec(given).shape, spec(made).shape)):
                group = known.get(Axis(position, dim))
                if group is None and same(old, new):
                    continue
                is_broadcast = isinstance(old, int) and old == 1 and not is_resized(made, new, given)
                if is_broadcast or (group is not None and (same(old, new) or not local_sizes.used_by(new))):
                    raise Settles
                parts[group, expression(new) - expression(old)].append(Axis(position, dim))
        groups = [
            found
            for (group, step), axes in parts.items()
            for found in self._lowered(group, axes, step, carries, environment())
        ]
        before, self.groups = self.groups, groups
        return set(groups) != set(before)

    def _lowered(
        self, old: Group | None, axes: list[Axis], step: sympy.Expr, carries: Sequence[Variable], env: ShapeEnv
    ) -> list[Group]:
        """The groups for `axes`, all of which a trip changes by `step`."""
        group = old if old is not None and old.axes == axes else Group(axes, None if old is None else old.least)
        following = step if old is None else step + expression(old.size)
        if group.least == 0 or _is_at_least(env, following, 0):
            return [group]
        found = []
        for members in _apart(axes, self.starts(group, carries)):
            smallest = min(self.starts(Group(members), carries), key=example)
            most = min(smallest, 2) if isinstance(smallest, int) else 1 if _compat.is_exporting() else 2
            most = 0 if _is_at_least(env, -step, 0) else most if group.least is None else min(most, group.least - 1)
            lowest = following + (expression(smallest) if group.least is None else group.least)
            found.append(Group(members, next((n for n in range(most, 0, -1) if _is_at_least(env, lowest, n)), 0)))
        return found

    def keep_bases_whole(self, tensors: Sequence[Tensor], example: Example) -> None:
        """Splits the groups whose bases would be no fixed numbers, now that the carries start from symbols."""
        groups = [group for group in self.groups if group.least is None]
        for group in [group for group in self.groups if group.least is not None]:
            starts = [example(tensors[carry]).shape[dim] for carry, dim in group.axes]
            groups += [Group(axes, group.least) for axes in _apart(group.axes, starts)]
        self.groups = groups

    def first(self, group: Group, carries: Sequence[Variable]) -> Count:
        """The group's local size before the first trip."""
        return self.starts(group, carries)[0] - self.bases(group, carries)[0]

    def following(self, group: Group, trace: Trace, carries: Sequence[Variable]) -> Count:
        """The group's local size after the traced trip."""
        position, dim = group.axes[0]
        return spec(trace.outputs[carries[position]]).shape[dim] - self.bases(group, carries)[0]

    def room(self, group: Group, trace: Trace, carries: Sequence[Variable], env: ShapeEnv) -> Room | None:
        """None unless it is bounded, or grows by a bounded number. That may rest on the bounds of other groups."""
        first = expression(self.first(group, carries))
        following = expression(self.following(group, trace, carries))
        change = following - expression(group.size)
        step, most = (bound(env, value, upper=True) for value in (change, following))
        if step is not None and is_known(env, step <= 0):
            return Room(first)
        if most is not None:
            return Room(Max(first, most))
        if step is None:
            return None
        return Room(first, step, change == step) if is_known(env, step >= 0) else Room(first, Max(step, 0))


def _apart(axes: Sequence[Axis], starts: Sequence[Count]) -> list[list[Axis]]:
    """Those whose starts differ by fixed numbers."""
    found: dict[sympy.Expr, list[Axis]] = defaultdict(list)
    for axis, start in zip(axes, starts):
        found[expression(start).as_coeff_Add()[1]].append(axis)
    return list(found.values())


def _is_at_least(env: ShapeEnv, value: sympy.Expr, number: int) -> bool:
    least = bound(env, value, upper=False)
    return least is not None and bool(is_known(env, least >= number))


def is_resized(node: Node, size: Count, source: Node | None = None) -> bool:
    """Whether `size` comes from joining or cutting tensors on the way to `node`, among them one made from `source`."""
    ancestors, pending = set(), [node]
    while pending:
        if (other := pending.pop()) not in ancestors:
            ancestors.add(other)
            pending += other.all_input_nodes
    if source is not None and source not in ancestors:
        return bool(local_sizes.used_by(size))
    follows = {source}
    for other in (other for other in node.graph.nodes if other in ancestors):
        if source is None or not follows.isdisjoint(other.all_input_nodes):
            follows.add(other)
            if _makes(other, size):
                return True
    return False


def _makes(node: Node, size: Count) -> bool:
    if node.target is nested:
        return any(_makes(inner, size) for graph in node.meta["record"].graphs for inner in graph.nodes)
    if getattr(node.target, "overloadpacket", None) not in _RESIZING:
        return False
    shapes = [spec(made).shape for made in ([node] if "spec" in node.meta else node.users)]
    before = spec(node.all_input_nodes[0]).shape
    pairs = [(expression(new), expression(old)) for shape in shapes for new, old in zip(shape, before)]
    return any(new == expression(size) != old for new, old in pairs)
