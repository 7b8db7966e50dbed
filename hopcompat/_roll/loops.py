"""Runs a converted loop: the first trips in Python while they differ, and the rest as a `scan` or a `while_loop`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hopcompat import _compat, _context, _trees
from hopcompat._assertions import ensure
from hopcompat._compat.transforms import in_vmap
from hopcompat._errors import SetupError
from hopcompat._operators.routing import device_of, lowers
from hopcompat._requirements import NoCompiler
from hopcompat._roll import branches, iterables, layers, outcomes, plans, python_loops, shortcuts, slices, surroundings
from hopcompat._roll.attempts import Attempt
from hopcompat._roll.items import Reads, plain
from hopcompat._roll.layers import Layers
from hopcompat._roll.packing import Differs
from hopcompat._roll.plans import Finder, Plan
from hopcompat._roll.recomputation import with_same_draws
from hopcompat._roll.sequences import Counted, Range
from hopcompat._roll.sites import LONG, Site, sites
from hopcompat._roll.trips import Body
from hopcompat._roll.variables import Variables
from hopcompat._roll.wrappers import Diverged
from hopcompat._staging.assignments import Appends
from hopcompat._state.numbers import as_tensor
from hopcompat._trace import deadline
from hopcompat._trace.numbers import Number
from hopcompat._trace.session import current_session

_CPU = torch.device("cpu")
_SIZED = frozenset({list, tuple, dict, range, type({}.items()), type({}.values()), type({}.keys())})
# Of processor time, for all traces of a loop that may stay Python
MOST_SECONDS = 60


def iterate(number: int, iterable: Any, body: Body, finders: Sequence[slices.Finder]) -> None:
    """A `for` loop."""
    site = sites[number]
    if shortcuts.take(site, iterable, body, finders):
        return
    if type(iterable) in _SIZED and len(iterable) < LONG and _is_short(iterable):
        _run_short(site, iterable, body)
    elif (sequence := iterables.counted(iterable)) is not None:
        with_same_draws(site, _Loop(site, body, sequence, finders).run)
    elif (stack := layers.layers_of(iterable)) is not None and stack.are_alike and site.going is None:
        loop = _Loop(site, body, Range(0, 1, len(stack.modules)), ())
        with_same_draws(site, functools.partial(loop.over_layers, stack))
    else:
        cause = python_loops.cause_for(iterable if stack is None else stack.modules)
        _Loop(site, body, Range(0, 1, None), ()).watched(plain(iterable), cause)


def _is_short(items: Collection[object]) -> bool:
    """Whether a loop over these few items has nothing to roll, to decide by a tensor or to report."""
    if outcomes.current.outcomes is not None or not _compat.is_undisturbed() or "torch_xla" in sys.modules:
        return False
    return len(items) < 2 if type(items) is range else not isinstance(next(iter(items), None), nn.Module)


def _run_short(site: Site, items: Iterable[object], body: Body) -> None:
    going = None if site.going is None else body.__closure__[body.__code__.co_freevars.index(site.going)]  # type: ignore[index]
    for item in items if going is None or going.cell_contents else ():
        body(item, None)
        if going is not None and not going.cell_contents:
            break


def repeat(number: int, body: Body) -> None:
    """A `while` loop."""
    site, trips = sites[number], Range(0, 1, None)
    if not shortcuts.take(site, trips, body, ()):
        with_same_draws(site, _Loop(site, body, trips, ()).run)


class _Loop:
    def __init__(self, site: Site, body: Body, sequence: Counted, finders: Sequence[slices.Finder]) -> None:
        self._site, self._body, self._sequence, self._finders = site, body, sequence, finders
        self._variables, self._device = Variables(site, body, _CPU), _CPU
        self._done = 0
        self._repeats = 0  # how much output the trips after those have made already, in a run that failed
        self._is_outermost = current_session() is None
        self._is_undone = True  # whether a peeled trip that fails leaves all as it was
        self._listens = False  # whether host calls can reach this loop

    @property
    def _going(self) -> branches.Flag:
        return True if self._site.going is None else self._variables[self._site.going]

    @property
    def _ends_on_tensor(self) -> bool:
        is_decided = isinstance(self._going, Tensor) or not self._site.breaks.isdisjoint(branches.set_by_tensors)
        return is_decided or self._sequence.ends_on_tensor or type(self._sequence.count) is Number

    def _find_device(self) -> bool:
        """Returns whether loops are lowered there."""
        values = [*self._sequence.tensors(), *self._variables.every().values()]
        self._device = device_of([value for value in values if isinstance(value, Tensor)], [self._body])
        if self._device != _CPU:
            self._variables = Variables(self._site, self._body, self._device)
        if not (is_lowered := lowers(self._device)):
            outcomes.note(self._site, None, "Its tensors are on a device that runs Python loops.")
        return is_lowered

    def run(self) -> None:
        if not self._find_device():
            self._in_python(self._sequence.rest(0))
            return
        self._listens = _compat.runs_for_real() and not _compat.is_transformed() and self._device.type != "xla"
        try:
            self._start_wrappers()
        except Diverged as error:
            self.watched(self._sequence.rest(0), str(error))
            return
        carried = [self._variables[name] for name in self._site.carried]
        plan = self._follow_plans(carried, self._step_by_plan)
        if plan is not None:
            self._fall_back(plan, self._rest())
        elif self._sequence.wrappers and self._listens:
            self._in_python(self._sequence.rest(self._sequence.count))  # It ends, or else has more than was guessed.

    def _rest(self) -> Iterator[object]:
        """A count that is traced raises when the first item is asked for, which is after the loop has been reported."""
        yield from self._sequence.rest(self._done)

    def over_layers(self, stack: Layers) -> None:
        is_nested = current_session() is not None and not outcomes.is_only_listing()
        is_nested |= outcomes.current.in_trip or outcomes.current.in_block  # A peeled trip runs only once.
        if is_nested or not self._find_device() or not stack.gain(self._device):
            outcomes.note(self._site, None, "One loop over the stacked layers would gain nothing.")
            self._in_python(stack)
            return
        plan = self._follow_plans([], functools.partial(self._step_over_layers, stack))
        rest = itertools.islice(stack, self._done, None)
        if plan is None or len(stack.modules) < LONG:
            if plan is not None:
                outcomes.note(self._site, None, plan.cause or "")
            self._in_python(rest)
        else:
            self._fall_back(plan, rest)

    def _follow_plans(self, carried: list[object], step: Callable[[Plan], None]) -> Plan | None:
        """Tries one plan after another. The result is None if one has worked, or else the plan to stay Python."""
        known = plans.remembered()
        key = self._site, torch.is_grad_enabled(), type(self._sequence), *map(type, carried)
        plan = known.get(key)
        if plan is not None and plan.patience:
            known[key] = plan._replace(patience=plan.patience - 1)
            return plan
        if plan is None or plan.may_raise:
            plan = plans.first(carried, self._may_start_from_zeros)._replace(failures=plan.failures if plan else 0)
            if self._has_first_trip_flag and plan.zeros is None:
                plan = plan._replace(peeled=1)
        is_optional = not outcomes.current.policy.strict and not _compat.is_tracing()
        with deadline.of(MOST_SECONDS) if is_optional else contextlib.nullcontext():
            while plan.cause is None:
                known[key] = plan
                if (amended := self._attempt(plan, step)) is None:
                    return None
                plan = amended
        known[key] = plans.for_next_call(plan)
        return plan

    def _attempt(self, plan: Plan, step: Callable[[Plan], None]) -> Plan | None:
        """The plan to try next, if this one fails."""
        try:
            step(plan)
        except _Failed as failed:
            error = failed.error
        else:
            return None
        finally:
            reached, outcomes.current.reached = outcomes.current.reached, outcomes.current.outside
        if (session := current_session()) is not None and session.refusal is error:
            session.refusal = None  # It has ended only this attempt.
        find = Finder(self._body, reached)
        try:
            amended = plans.amended(plan, error, find, self._done, self._may_start_from_zeros)
            if amended.may_raise and self._ends_on_tensor and _compat.is_tracing():
                with branches.uncatchable():
                    raise error
            return amended._replace(cause=outcomes.cause_of(error)) if self._repeats and not amended.cause else amended
        finally:
            del error  # Its frames hold this one.

    def _step_by_plan(self, plan: Plan) -> None:
        around = plan.surroundings if _compat.is_exporting() and self._is_outermost else surroundings.NOTHING
        try:
            with surroundings.standing_in(around, self._body, self._sequence, listens=False):
                if self._peel(plan.peeled):
                    return
        except (Diverged, Appends, Reads) as error:
            if not self._is_undone or not self._is_failure(error, plan):
                raise
            raise _Failed(error) from None
        if self._done:
            with _context.setting(trips_before=self._done):
                if shortcuts.take(self._site, self._sequence, self._body, self._finders, self._done):
                    return
        loop = self._site, self._body, self._sequence, self._finders, self._variables, self._device
        attempt = Attempt(*loop, plan, self._ends_on_tensor, self._done, self._listens)
        try:
            with surroundings.standing_in(plan.surroundings, self._body, self._sequence, self._listens), _instead():
                operator = attempt.run()
        except BaseException as error:
            if attempt.is_finishing or not self._is_failure(error, plan):
                raise
            self._done, self._repeats = attempt.done, attempt.said
            raise _Failed(error) from None
        outcomes.note(self._site, operator, f"{self._done} of its trips ran before it." if self._done else "")

    def _step_over_layers(self, stack: Layers, plan: Plan) -> None:
        """It leaves to Python the last few layers, and all after two loops that held few."""
        for item in itertools.islice(stack, self._done, max(plan.peeled, self._done)):
            self._body(item, None)
            self._done += 1
        short_loops = 0
        while len(modules := stack.modules[self._done :]) >= layers.FEWEST and short_loops < 2:
            rest = Layers(modules, None if stack.start is None else stack.start + self._done)
            try:
                with _instead():
                    count = layers.run_some(self._site, self._body, rest, self._device, plan.shared)
            except BaseException as error:
                if not self._is_failure(error, plan):
                    raise
                raise _Failed(error) from None
            self._done, short_loops = self._done + count, short_loops + (count < layers.FEWEST)
            outcomes.note(self._site, "scan_layers")

    def _is_failure(self, error: BaseException, plan: Plan) -> bool:
        """Whether it is this loop's to deal with. `checkpoint` ends a recomputation with an exception."""
        if isinstance(error, Appends) and outcomes.current.in_trip:  # A list that outlives that trip is its loop's.
            return not any(id(held) in outcomes.current.outside for _, held in error.lists)
        if not isinstance(error, Exception):
            return plans.is_addressed(plan, error, self._listens)
        if isinstance(error, NoCompiler):
            return True
        return not isinstance(error, (Warning, SetupError)) and not branches.ends_recomputation(error)

    def _start_wrappers(self) -> None:
        """Where no host call can take their items trip by trip, all are taken now."""
        for wrapper in self._sequence.wrappers:
            may_stop = self._site.going is not None and not outcomes.makes_no_output()
            if not self._listens and may_stop:
                raise Diverged(f"It is over a {type(wrapper.owner).__name__} and may end early.")
            wrapper.take(min(1, wrapper.count) if self._listens else self._sequence.count)
            if not self._listens and wrapper.count == self._sequence.count:
                wrapper.end()

    @property
    def _may_start_from_zeros(self) -> bool:
        """The proof takes more traces, which pay only for a program that is kept."""
        is_kept = _compat.is_exporting() or (_context.switches.programs is not None and _compat.runs_for_real())
        is_kept |= outcomes.current.outcomes is not None and outcomes.current.is_tracing_all  # as `explain` foresees
        is_scan = self._site.going is None and type(self._sequence.count) in (int, torch.SymInt)
        return is_kept and is_scan and not outcomes.current.in_trip

    @property
    def _has_first_trip_flag(self) -> bool:
        """Once such a flag is set it is a constant, and its `if` no branch."""
        return _compat.runs_for_real() and any(self._variables[n] is (not value) for n, value in self._site.latches)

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
            for wrapper in self._sequence.wrappers:
                wrapper.take(self._done + 1)
            with outcomes.setting(in_block=True), deadline.paused():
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
        if may_capture and self._is_outermost and not branches.is_traced(flag):
            trip = functools.partial(self._body, item, None)
            if branches.run_captured(self._site, self._variables, self._device, trip):
                return
        self._is_undone = branches.is_traced(flag)
        try:
            with _right_batch_norm(self._device):
                self._step(flag, item)
        except Differs:
            if not branches.is_traced(flag):
                raise
            self._is_undone = False
            self._require(flag)
            self._body(item, None)
        self._is_undone = True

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

    def _in_python(self, items: Iterable[Any], after_each: Callable[[], None] | None = None) -> None:
        if self._site.going is None and after_each is None:
            for item in items:
                self._body(item, None)
            return
        for item in items if branches.is_traced(self._going) or self._going else ():
            self._step(self._going, item)
            if after_each is not None:
                after_each()
            if not branches.is_traced(self._going) and not self._going:
                break

    def watched(self, items: Iterable[Any], cause: str) -> None:
        self._in_python(python_loops.watched(self._site, items, cause, lambda: [self._body]))

    def _fall_back(self, plan: Plan, rest: Iterable[Any]) -> None:
        """A loop that turns out to compute no tensor, as one over sizes does, is not worth a warning."""
        site, cause = self._site, plan.cause or ""
        values = [self._variables[name] for name in site.carried]
        has_tensors = bool(self._sequence.tensors()) or any(isinstance(v, Tensor) for v in _trees.leaves(values))
        is_sure = not plan.is_quiet and (has_tensors or self._ends_on_tensor)
        watch = None if is_sure or plan.is_quiet else python_loops.Watch.of(site, lambda: [self._body])

        def report() -> None:
            if is_sure or branches.is_traced(self._going):
                with branches.uncatchable():
                    outcomes.stays_python(site, cause, self._ends_on_tensor)

        outcomes.note(site, None, cause)
        with outcomes.setting(repeats=self._repeats) if self._repeats else contextlib.nullcontext():
            if plan.may_raise:
                self._in_python(rest)
                report()
            else:
                report()
                self._in_python(rest, after_each=report)  # A trip may show that a tensor decides on the end.
        if watch is not None:
            watch.report(cause)


class _Failed(Exception):
    """An attempt has failed, and has left all as it was."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def _instead() -> contextlib.AbstractContextManager[None]:
    """An operator is called in here. Without a compiler the Python loop is quicker than its graph."""
    return _context.setting(has_python_loop=not _compat.in_func_transform())


def _right_batch_norm(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """torch_xla's own writes the biased variance."""
    if device.type != "xla" or _compat.is_tracing():
        return contextlib.nullcontext()
    from hopcompat._backends.xla_rewrites import RightBatchNorm

    return RightBatchNorm()
