"""What the traces of one call have found out about sizes that vary."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

import sympy
from torch import Tensor

from hopcompat import _compat
from hopcompat._call import Call
from hopcompat._ir.records import Count
from hopcompat._ir.sizes import example
from hopcompat._staging import padding
from hopcompat._staging.growth import Axis, Group, Growth, Settles
from hopcompat._state.local_sizes import expression
from hopcompat._state.types import Example
from hopcompat._trace.session import current_session
from hopcompat._trace.variables import Trace, Variable
from hopcompat._trace.varying import Varying

# Where a while loop can be called again, it runs this many trips at a time. So it needs no bound.
STRETCH = 64

# Gives a kept program a symbol for one size of a tensor, unless it has one. Returns whether it did.
Open = Callable[[Tensor, int], bool]


class Opened(BaseException):
    """A kept program has more symbols now, so its variables have other sizes."""


class VaryingSizes:
    def __init__(self, varying: Varying, example: Example, open_size: Open | None) -> None:
        self.growth = Growth()
        self._varying, self._example, self._open = varying, example, open_size
        session = current_session()
        self._can_pause = _compat.runs_for_real() or (session is not None and session.scope.varying.may_pause)

    def revise(self, call: Call, traces: Sequence[Trace], carries: Sequence[Variable]) -> bool:
        """Returns whether the call must be traced again."""
        if not call.repeats or not self._varying.is_allowed:
            return False
        if any(padding.resizes(trace) for trace in traces[1:]):
            self._varying.is_used = True
            raise Settles
        try:
            is_revised = self.growth.revise(traces[0], carries, self._varying.environment)
        except Settles:
            self._varying.is_used = True
            raise
        if is_revised and self._opens_sizes(call):
            raise Opened
        return is_revised

    def start_over(self, call: Call, seen: Sequence[tuple[Tensor, Sequence[Count]]]) -> None:
        """The carries have other positions now. `seen` has some, each with its shape after a trip from its start.

        If they only gain rows, they are taken to go on doing so, which saves a trace.
        """
        is_fresh, self.growth = not self.growth.groups, Growth()
        if not is_fresh or not seen or not call.repeats or not self._varying.is_allowed:
            return
        shapes = {id(tensor): shape for tensor, shape in seen}
        steps: dict[sympy.Expr, list[Axis]] = defaultdict(list)
        for position, tensor in enumerate(call.carry):
            before = self._example(tensor).shape
            for dim, (old, new) in enumerate(zip(before, shapes.get(id(tensor), before))):
                if (step := expression(new) - expression(old)) == 0:
                    continue
                if not step.is_Integer or step < 0 or example(old) < 2:
                    return
                steps[step].append(Axis(position, dim))
        if steps and len({id(tensor) for tensor in call.carry}) == len(call.carry):
            self.growth.groups = [*map(Group, steps.values())]
            self._opens_sizes(call)

    def _opens_sizes(self, call: Call) -> bool:
        """The next call of a kept program will start from other sizes."""
        axes = [(call.carry[carry], dim) for group in self.growth.groups for carry, dim in group.axes]
        if self._open is None or not any([self._open(t, dim) for t, dim in (*axes, *((xs, 0) for xs in call.xs))]):
            return False
        self.growth.keep_bases_whole(call.carry, self._example)
        return True

    def guess_empty_ones_grow(self, call: Call) -> bool:
        """For a trace that has failed, perhaps on a side that only a later trip takes. Returns whether to try again."""
        if not call.repeats or not self._varying.is_allowed or self.growth.groups or self._varying.is_used:
            return False
        sizes = [(Axis(i, dim), size) for i, tensor in enumerate(call.carry) for dim, size in enumerate(tensor.shape)]
        self.growth.groups = [Group([axis], 0) for axis, size in sizes if isinstance(size, int) and not size]
        return bool(self.growth.groups)

    def padded(self, call: Call, traces: Sequence[Trace], carries: Sequence[Variable]) -> padding.Padded | None:
        varying = self._varying
        if not varying.is_allowed:
            return None
        if call.repeats:
            padding.refuse_varying_rows(traces[0])
            if not self.growth.groups:
                return None
            trips = self._trips(call, carries)
            return padding.pad_loop(call, traces[0], carries, self.growth, varying.environment(), trips)
        was_used, varying.is_used = varying.is_used, True
        if not (outputs := padding.varying_outputs(traces, with_state=call.kind != "probe")):
            varying.is_used = was_used
            return None
        return padding.pad_branch(traces, outputs, varying.environment())

    def _trips(self, call: Call, carries: Sequence[Variable]) -> Count | None:
        if call.kind == "scan":
            return self._example(call.xs[0]).shape[0]
        if not self._can_pause:
            return call.most_trips
        sizes = [example(size) for group in self.growth.groups for size in self.growth.starts(group, carries)]
        return STRETCH if self._open is not None else max(STRETCH, *sizes)  # Without a kept program, each is a trace.
