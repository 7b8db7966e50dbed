"""Runs a converted loop: the first trips in Python while they differ, and the rest as a `scan` or a `while_loop`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import checkpoint

from hopcompat import _compat, _context
from hopcompat._assertions import ensure
from hopcompat._compat.transforms import in_vmap
from hopcompat._errors import SetupError
from hopcompat._operators.routing import device_of, lowers
from hopcompat._roll import branches, outcomes, plans, sequences, slices
from hopcompat._roll.attempts import Attempt
from hopcompat._roll.items import plain
from hopcompat._roll.packing import Differs
from hopcompat._roll.plans import Plan
from hopcompat._roll.sequences import Counted, Range
from hopcompat._roll.sites import Site, sites
from hopcompat._roll.trips import Body
from hopcompat._roll.variables import Variables
from hopcompat._state.numbers import as_tensor
from hopcompat._trace.numbers import Number
from hopcompat._trace.session import current_session

_CPU = torch.device("cpu")


def iterate(number: int, iterable: Any, body: Body, finders: Sequence[slices.Finder]) -> None:
    """A `for` loop."""
    site, sequence = sites[number], sequences.counted(iterable)
    if sequence is not None:
        _Loop(site, body, sequence, finders).run()
        return
    outcomes.note(site, None, f"It is over a {type(plain(iterable)).__name__}.")
    _Loop(site, body, Range(0, 1, None), ()).in_python(plain(iterable))


def repeat(number: int, body: Body) -> None:
    """A `while` loop."""
    _Loop(sites[number], body, Range(0, 1, None), ()).run()


def unconverted(number: int, value: Any) -> Any:
    """Reports a loop that conversion left as it is. `value` is what it is over, or its test."""
    site, sequence = sites[number], sequences.counted(value)
    if site.kind == "while" and isinstance(value, Tensor) and lowers(value.device):
        outcomes.stays_python(site, site.obstacle, ends_on_tensor=True)
    elif site.kind != "while" and sequence is not None and lowers(_device_of(sys._getframe(1).f_locals.values())):
        outcomes.stays_python(site, site.obstacle, sequence.ends_on_tensor)
    else:
        outcomes.note(site, None, site.obstacle)
    return plain(value)


def _device_of(values: Iterable[object], *functions: Body) -> torch.device:
    return device_of([value for value in values if isinstance(value, Tensor)], functions)


class _Loop:
    def __init__(self, site: Site, body: Body, sequence: Counted, finders: Sequence[slices.Finder]) -> None:
        self._site, self._body, self._sequence, self._finders = site, body, sequence, finders
        self._variables, self._device = Variables(site, body, _CPU), _CPU
        self._done = 0

    @property
    def _going(self) -> branches.Flag:
        return True if self._site.going is None else self._variables[self._site.going]

    @property
    def _ends_on_tensor(self) -> bool:
        is_decided = isinstance(self._going, Tensor) or not self._site.breaks.isdisjoint(branches.set_by_tensors)
        return is_decided or self._sequence.ends_on_tensor or type(self._sequence.count) is Number

    def run(self) -> None:
        values = self._variables.every()
        self._device = _device_of([*sequences.tensors_of(self._sequence), *values.values()], self._body)
        self._variables = Variables(self._site, self._body, self._device)
        if not lowers(self._device):
            outcomes.note(self._site, None, "Its tensors are on a device that runs Python loops.")
            self.in_python(self._sequence)
            return
        known, carried = plans.remembered(), [values[name] for name in self._site.carried]
        key = self._site, torch.is_grad_enabled(), *map(type, carried)
        plan = known.get(key)
        if plan is not None and plan.patience:
            known[key] = plan._replace(patience=plan.patience - 1)
            self._fall_back(plan)
            return
        if plan is None or plan.may_raise:
            plan = plans.first(carried, self._may_start_from_zeros)._replace(failures=plan.failures if plan else 0)
        while plan.cause is None:
            known[key] = plan
            if self._peel(plan.peeled) or (error := self._attempt(plan)) is None:
                return
            plan = plans.amended(plan, error, self._done, self._may_start_from_zeros)
            if plan.may_raise and self._ends_on_tensor and _compat.is_tracing():
                raise error
        self._fall_back(plan)
        known[key] = plans.for_next_call(plan)

    def _attempt(self, plan: Plan) -> Exception | None:
        loop = self._site, self._body, self._sequence, self._finders, self._variables, self._device
        attempt = Attempt(*loop, plan, self._ends_on_tensor, self._done)
        try:
            operator = attempt.run()
        except Exception as error:
            # `checkpoint` ends a recomputation with an exception.
            is_no_failure = isinstance(error, Warning) or type(error).__module__ == checkpoint.__name__
            if is_no_failure or attempt.is_finishing or isinstance(error, SetupError):
                raise
            self._done = attempt.done
            return error
        outcomes.note(self._site, operator, f"{self._done} of its trips ran apart." if self._done else "")
        return None

    @property
    def _may_start_from_zeros(self) -> bool:
        """The proof takes more traces, which pay only for a program that is kept."""
        is_kept = _compat.is_exporting() or (_context.switches.programs is not None and _compat.runs_for_real())
        is_scan = self._site.going is None and type(self._sequence.count) in (int, torch.SymInt)
        return is_kept and is_scan and not outcomes.current.in_trip

    def _is_over(self) -> bool:
        count, going = self._sequence.count, self._going
        if type(count) in (int, torch.SymInt) and statically_known_true(count <= self._done):
            return True
        return not branches.is_traced(going) and not going

    def _peel(self, trips: int) -> bool:
        """Returns whether the loop is over. A last single trip is not worth a trace."""
        count = self._sequence.count
        while not self._is_over():
            if self._done >= trips and not (type(count) is int and count == self._done + 1):
                return False
            self._peel_one()
            self._done += 1
        outcomes.note(self._site, None, "It ends too soon to be rolled.")
        return True

    def _peel_one(self) -> None:
        flag, count = self._going, self._sequence.count
        if type(count) is Number:
            flag = flag & (count.tensor > self._done)
        elif isinstance(count, torch.SymInt) and not (self._done == 0 and count.node.expr.is_Symbol):
            self._require(as_tensor(count, _CPU) > self._done)
        item = self._sequence.at(self._done)
        may_capture = _compat.is_exporting() or in_vmap()
        if may_capture and current_session() is None and not branches.is_traced(flag):
            trip = functools.partial(self._body, item, None)
            if branches.run_captured(self._site, self._variables, self._device, trip):
                return
        try:
            with _right_batch_norm(self._device):
                self._step(flag, item)
        except Differs:
            if not branches.is_traced(flag):
                raise
            self._require(flag)
            self._body(item, None)

    def _require(self, condition: Any) -> None:
        ensure(
            condition,
            f"The loop at {self._site.line} ended before trip {self._done + 1}, which gives its variables their types. "
            "Start them as tensors of their final types.",
        )

    def _step(self, flag: branches.Flag, item: object) -> None:
        if isinstance(flag, Tensor) and branches.is_traced(flag):
            variables = Variables(self._site, self._body, flag.device)
            branches.choose(self._site, variables, flag, lambda: self._body(item, None), None)
        else:
            self._body(item, None)

    def in_python(self, items: Iterable[Any], after_each: Callable[[], None] = lambda: None) -> None:
        for item in items if branches.is_traced(self._going) or self._going else ():
            self._step(self._going, item)
            after_each()
            if not branches.is_traced(self._going) and not self._going:
                break

    def _fall_back(self, plan: Plan) -> None:
        def report() -> None:
            if plan.is_quiet and not branches.is_traced(self._going):
                outcomes.note(self._site, None, plan.cause or "")
            else:
                outcomes.stays_python(self._site, plan.cause or "", self._ends_on_tensor and not plan.is_wrong)

        rest = itertools.islice(self._sequence, self._done, None)
        if plan.may_raise:
            self.in_python(rest)
            report()
        else:
            report()
            self.in_python(rest, after_each=report)  # A trip may show that a tensor decides on the end.


def _right_batch_norm(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """torch_xla's own writes the biased variance."""
    if device.type != "xla" or _compat.is_tracing():
        return contextlib.nullcontext()
    from hopcompat._backends.xla_rewrites import RightBatchNorm

    return RightBatchNorm()
