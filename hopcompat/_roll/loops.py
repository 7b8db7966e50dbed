"""Runs a converted loop: the first trips in Python while they differ, and the rest as a `scan` or a `while_loop`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import checkpoint

from hopcompat import _compat, _context
from hopcompat._assertions import ensure
from hopcompat._capture.numbers import Number, as_tensor
from hopcompat._capture.session import current_session
from hopcompat._errors import WRITES_XS, AssumptionError, HopCompatError, SetupError, StateError
from hopcompat._operators.routing import device_of, lowers
from hopcompat._operators.while_loop import while_loop
from hopcompat._roll import aliases, branches, outcomes, sequences, slices, zeros
from hopcompat._roll.items import Items, Run, plain
from hopcompat._roll.packing import BARE_TENSOR, Differs, Opaque, Packed, Type, Unrollable, unpack
from hopcompat._roll.scans import Values, scan
from hopcompat._roll.sequences import Count, Counted, Range
from hopcompat._roll.sites import Notes, Site, sites
from hopcompat._roll.trips import HasNoTensors, Shared, SharesSlice, State, Trip
from hopcompat._roll.variables import UNBOUND, Variables

Body = Callable[[Any, Any], object]

MOST_APART = 4
# A loop that may end early and fills a list runs in scans of this length, then twice that, and so on.
FIRST_STRETCH = 64
_CPU = torch.device("cpu")


class Plan(NamedTuple):
    """How to roll a loop. Each is right for any call, and a failed trace leads to the next."""

    apart: int = 0  # trips that run in Python first
    has_slices: bool = True
    shared: frozenset[str] = frozenset()
    # If variables that start blank are tried as zeros: their types, for those of the rows
    zeros: dict[object, dict[str, Type]] | None = None
    cause: str | None = None  # why it stays Python
    is_quiet: bool = False
    may_raise: bool = False  # whether the cause may be an error that the Python loop raises too


# For the programs of a compiled function, the plan of each loop, so that a warm call traces nothing
_plans: weakref.WeakKeyDictionary[object, dict[object, Plan]] = weakref.WeakKeyDictionary()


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
        self._is_finishing = False  # An operator has run, so that a failure must not lead to another attempt.

    @property
    def _going(self) -> branches.Flag:
        return True if self._site.going is None else self._variables[self._site.going]  # type: ignore[no-any-return]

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
        programs = _context.switches.programs
        plans = {} if programs is None or _compat.is_tracing() else _plans.setdefault(programs, {})
        key = self._site, torch.is_grad_enabled(), *[type(values[name]) for name in self._site.carried]
        plan = plans.get(key) or plans.setdefault(key, self._first_plan())
        while plan.cause is None:
            if self._run_apart(plan.apart):
                return
            try:
                return self._roll(plan)
            except Exception as error:
                # `checkpoint` ends a recomputation with an exception.
                is_no_failure = isinstance(error, Warning) or type(error).__module__ == checkpoint.__name__
                if is_no_failure or self._is_finishing or isinstance(error, SetupError):
                    raise
                plan = self._amended(plan, error)
            if plan.cause is None:
                plans[key] = plan
        self._fall_back(plan)
        plans[key] = plan

    @property
    def _may_start_from_zeros(self) -> bool:
        """The proof takes more traces, which pay only for a program that is kept."""
        is_kept = _compat.is_exporting() or (_context.switches.programs is not None and _compat.runs_for_real())
        is_scan = self._site.going is None and type(self._sequence.count) in (int, torch.SymInt)
        return is_kept and is_scan and not outcomes.current.in_trip

    def _first_plan(self) -> Plan:
        values = [self._variables[name] for name in self._site.carried]
        if self._may_start_from_zeros and any(value is None or value is UNBOUND for value in values):
            return Plan(zeros={})
        # Where tensors have values, a trip is the quickest way to learn a variable's type.
        is_open = any(value is None or (value is UNBOUND and not _compat.is_tracing()) for value in values)
        return Plan(apart=int(is_open))

    def _amended(self, plan: Plan, error: Exception) -> Plan:
        if isinstance(error, Shared):
            return plan._replace(shared=plan.shared | {error.name})
        if isinstance(error, HasNoTensors):
            return plan._replace(cause=str(error), is_quiet=True)
        writes_row = isinstance(error, StateError) and WRITES_XS.partition("{}")[2] in str(error)
        if plan.has_slices and self._site.subscripts and (writes_row or isinstance(error, SharesSlice)):
            return plan._replace(has_slices=False)
        if isinstance(error, Differs) and plan.zeros is None and not plan.apart and self._may_start_from_zeros:
            return plan._replace(zeros={})
        may_settle = isinstance(error, (Differs, IndexError)) or getattr(error, "first_trip", None) is not None
        is_early = plan.apart < (MOST_APART if may_settle else 1)
        if is_early and not isinstance(error, (outcomes.NotRolled, AssumptionError)):
            return plan._replace(apart=plan.apart + 1)
        is_refusal = isinstance(error, (HopCompatError, Unrollable)) and not isinstance(error, RuntimeError)
        if not is_refusal and self._ends_on_tensor and _compat.is_tracing():
            raise error
        return plan._replace(cause=outcomes.cause_of(error), may_raise=not is_refusal)

    # In Python

    def _is_over(self) -> bool:
        count, going = self._sequence.count, self._going
        if type(count) in (int, torch.SymInt) and statically_known_true(count <= self._done):
            return True
        return not branches.is_traced(going) and not going

    def _run_apart(self, trips: int) -> bool:
        """Returns whether the loop is over. A last single trip is not worth a trace."""
        count = self._sequence.count
        while not self._is_over():
            if self._done >= trips and not (type(count) is int and count == self._done + 1):
                return False
            self._trip_apart()
            self._done += 1
        outcomes.note(self._site, None, "It ends too soon to be rolled.")
        return True

    def _trip_apart(self) -> None:
        flag, count = self._going, self._sequence.count
        if type(count) is Number:
            flag = flag & (count.tensor > self._done)
        elif isinstance(count, torch.SymInt) and not (self._done == 0 and count.node.expr.is_Symbol):
            self._require(as_tensor(count, _CPU) > self._done)
        item = self._sequence.at(self._done)
        if _compat.is_exporting() and current_session() is None and not branches.is_traced(flag):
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
        if branches.is_traced(flag):
            variables = Variables(self._site, self._body, flag.device)  # type: ignore[union-attr]
            branches.choose(self._site, variables, flag, lambda: self._body(item, None), None)  # type: ignore[arg-type]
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
                outcomes.stays_python(self._site, plan.cause or "", self._ends_on_tensor)

        rest = itertools.islice(self._sequence, self._done, None)
        if plan.may_raise:
            self.in_python(rest)
            report()
        else:
            report()
            self.in_python(rest, after_each=report)  # A trip may show that a tensor decides on the end.

    # Rolled

    def _roll(self, plan: Plan) -> None:
        site, count, apart = self._site, self._sequence.count, self._done
        has_rows = bool(sequences.tensors_of(self._sequence) or site.subscripts)
        is_open = count is None or type(count) is Number
        if (is_open or (site.going is not None and not has_rows)) and not self._variables.lists:
            operator = "while_loop"
            self._as_while_loop(plan)
        else:
            operator = "scan"
            self._as_scans(plan)
        outcomes.note(site, operator, f"{apart} of its trips ran apart." if apart else "")

    @contextlib.contextmanager
    def _emptied(self, plan: Plan) -> Iterator[tuple[Trip, State]]:
        """While an operator runs, the variables are unbound: a guard must not take their values for constants."""
        site, variables = self._site, self._variables
        lists = tuple(variables.lists)
        grown = [growing.name for growing in lists]
        for name, value in variables.every().items():
            if type(value) is Items and name not in grown and not value.has_runs:
                variables[name] = value.plain()
        carry, shared = {}, set(plan.shared)
        for name, value in variables.state([name for name in site.carried if name not in shared]).items():
            try:
                carry[name] = variables.pack(name, value)
            except Opaque:
                shared.add(name)
        must_roll = self._ends_on_tensor or isinstance(self._sequence.count, torch.SymInt)
        notes = Notes() if outcomes.current.in_trip else None
        with variables.restoring():
            for name in (*grown, *[name for name in site.assigned if name not in shared]):
                variables[name] = UNBOUND
            yield (
                Trip(site, self._body, self._device, lists, tuple(sorted(shared)), self._done > 0, must_roll, notes),
                carry,
            )

    def _add_first_values(self, trip: Trip, carry: State) -> None:
        """Zeros for the variables that have no value yet. A scan without steps gives their types."""
        if all([name in carry or name in trip.shared for name in self._site.carried]):
            return
        rows = {"item": self._sequence.rows(Range(self._done, 1, 0), self._device)}
        empty = scan(trip.first_values, self._body, carry, rows)[1]
        if (session := current_session()) is not None:
            del session.inner[-1:]  # `explain` would show it as a loop.
        carry.update({name: packed.map(lambda rows: rows.new_zeros(rows.shape[1:])) for name, packed in empty.items()})

    def _start_from_zeros(
        self, known: dict[object, dict[str, Type]], trip: Trip, carry: State, rows: Values, blanks: dict[str, object]
    ) -> State:
        """Returns those zeros that are no carries, since the trips write to them."""
        key = *blanks, *[(tensor.shape[1:], tensor.dtype) for packed in rows.values() for tensor in packed.tensors]
        if _compat.is_tracing() or (types := known.get(key)) is None:
            first = {name: packed.map(lambda tensor: tensor[0]) for name, packed in rows.items()}
            types = {
                name: found
                for name, found in zeros.types_of(lambda: trip.results(carry, first, blanks)).items()
                if name in blanks
            }
            known.update({} if _compat.is_tracing() else {key: types})
        start = {name: like.zeros() for name, like in types.items()}
        trip.blanks = {name: blanks[name] for name in types}
        carry.update({name: packed for name, packed in start.items() if name not in trip.shared})
        self._variables.assign(written := {name: packed for name, packed in start.items() if name in trip.shared})
        return written

    def _finish(self, trip: Trip, final: State, is_last: bool = True) -> None:
        """A number that nothing reads is not fetched from the device."""
        site, self._is_finishing = self._site, True
        if trip.notes is not None:
            aliases.tie(trip.notes, final)
        wanted = site.read_after | {site.going}
        self._variables.assign({name: value for name, value in final.items() if name in wanted or not is_last})

    def _as_while_loop(self, plan: Plan) -> None:
        sequence, device, count = self._sequence, self._device, self._sequence.count
        if sequences.tensors_of(sequence):
            raise Unrollable("It zips a tensor with a range that ends on a tensor. Index the tensor in its body.")
        with self._emptied(plan) as (trip, carry):
            self._add_first_values(trip, carry)
            first, second = (self._variables.pack("item", sequence.at(self._done + i)) for i in (0, 1))
            steps = [b - a for a, b in zip(first.tensors, second.tensors)]
            left = None if count is None else as_tensor(count - self._done, device)
            counting = _Counting(trip, steps)
            final = while_loop(counting.goes_on, counting, (carry, first, left))[0]
        self._finish(trip, final)

    def _as_scans(self, plan: Plan) -> None:
        count = self._sequence.count
        if self._site.going is None or _compat.is_tracing():
            if (count is None or type(count) is Number) and outcomes.is_only_listing():
                count = self._done + FIRST_STRETCH
            elif count is None or type(count) is Number:
                raise Unrollable(
                    "It fills a list, and nothing bounds that list's length, as one graph needs. Write it as "
                    "`for _ in range(limit)` with a `break`."
                )
            self._as_scan(plan, sequences.at_least_zero(count - self._done), is_last=True)
            return
        length = FIRST_STRETCH
        while not self._is_over():
            is_last = count is not None and count - self._done < 2 * length
            length = count - self._done if is_last else length
            self._as_scan(plan, length, is_last)
            self._done, length = self._done + length, 2 * length
            self._is_finishing = False

    def _as_scan(self, plan: Plan, length: Count, is_last: bool) -> None:
        site, device = self._site, self._device
        trips = Range(self._done, 1, length)
        found = slices.find(site, self._finders, self._sequence, trips) if plan.has_slices else {}
        rows: Values = {}
        positions: Range | Tensor = Range(0, 1, length)
        if padding := _padding(length):
            numbers = torch.arange(length + padding, device=device)
            positions, rows["is_real"] = numbers.clamp(max=length - 1), Packed([numbers < length], BARE_TENSOR)
        rows["item"] = self._sequence.rows(trips.of(positions), device)
        rows.update({n: part.rows.rows(positions, device) for n, part in found.items() if not part.subscript.collector})
        starts = {name: self._variables[name] for name in site.carried if plan.zeros is not None and not self._done}
        with self._emptied(plan) as (trip, carry):
            trip.bases = {number: (part.base, part.subscript) for number, part in found.items()}
            trip.may_be_skipped, written = site.going is not None, {}
            if blanks := {name: value for name, value in starts.items() if zeros.is_blank(value)}:
                written = self._start_from_zeros(plan.zeros, trip, carry, rows, blanks)  # type: ignore[arg-type]
            self._add_first_values(trip, carry)
            final, outputs = scan(trip, self._body, carry, rows)
        self._finish(trip, {**final, **written}, is_last)
        targets = {part.subscript.collector: part for part in found.values()}
        for growing in trip.lists:
            if (growing.name, "rows") in outputs:
                run = _flattened(growing.name, outputs, padding, final)
                if growing.name in targets:
                    slices.write(targets[growing.name], run)
                else:
                    self._variables.extend(growing, [run], final)


def _right_batch_norm(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """torch_xla's own writes the biased variance."""
    if device.type != "xla" or _compat.is_tracing():
        return contextlib.nullcontext()
    from hopcompat._backends.xla_rewrites import RightBatchNorm

    return RightBatchNorm()


def _padding(length: Count) -> int:
    """How many idle trips make a dynamic length at least 2. Export assumes that of a size, and cannot scan none."""
    if not isinstance(length, torch.SymInt) or not _compat.is_exporting():
        return 0
    return next((extra for extra in range(MOST_APART + 2) if statically_known_true(length + extra >= 2)), 2)


def _flattened(name: str, outputs: Values, padding: int, final: State) -> Run:
    """From the items of each trip to all items."""

    def flat(tensor: Tensor) -> Tensor:
        return tensor.squeeze(1) if statically_known_true(tensor.shape[1] == 1) else tensor.flatten(0, 1)

    rows, mask, holder = (outputs.get((name, part)) for part in ("rows", "mask", "holder"))
    assert rows is not None
    run = Run(rows.map(flat), None if mask is None else flat(mask.tensors[0]))
    if padding and mask is None:
        run.idle = 0, padding * rows.tensors[0].shape[1]
    elif holder is not None and (last := final.get(unpack(holder, ""))) is not None:
        run.lend(-1, last)
    return run


class _Counting:
    """The body and the test of a `while_loop` over ranges."""

    def __init__(self, trip: Trip, steps: list[Tensor]) -> None:
        self.trip, self.steps = trip, steps

    @property
    def __code__(self) -> Any:
        """`hopcompat.compile` tells loops apart by this."""
        return self.trip.body.__code__

    def __call__(self, carry: State, item: Packed, left: Tensor | None) -> tuple[State, Packed, Tensor | None]:
        carry = self.trip(carry, {"item": item})[0]
        following = Packed([number + step for number, step in zip(item.tensors, self.steps)], item.form)
        return carry, following, None if left is None else left - 1

    def goes_on(self, carry: State, item: Packed, left: Tensor | None) -> Tensor:
        going = self.trip.site.going
        flags = ([] if going is None else [carry[going].tensors[0]]) + ([] if left is None else [left > 0])
        return flags[0] & flags[-1] if flags else torch.ones((), dtype=torch.bool, device=self.trip.device)
