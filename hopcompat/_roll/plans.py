"""How a loop is to be rolled. Each plan is right for any call, and a failed trace leads to the next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hopcompat import _compat, _context
from hopcompat._errors import AssumptionError, HopCompatError
from hopcompat._program.validation import Mismatch
from hopcompat._requirements import NoCompiler
from hopcompat._roll import outcomes
from hopcompat._roll.items import Collects, Reads
from hopcompat._roll.objects import Shared
from hopcompat._roll.output import Wanted
from hopcompat._roll.packing import Differs, Unrollable
from hopcompat._roll.sites import Growing
from hopcompat._roll.surroundings import Moved, Surroundings
from hopcompat._roll.trips import AddsItems, Body, HasNoTensors, Repeats, SharesSlice
from hopcompat._roll.variables import UNBOUND
from hopcompat._roll.wrappers import Diverged
from hopcompat._staging.aliasing import WritesRow
from hopcompat._staging.assignments import Appends
from hopcompat._staging.identity import Unsettled
from hopcompat._state.routes import routes_to
from hopcompat._state.types import Type
from hopcompat._trace.constants import NotConstant
from hopcompat._trace.deadline import Passed

MOST_PEELED = 4
_MOST_OBJECTS = 8
_NO_FIRST_TRIP_HELPS = (outcomes.NotRolled, Diverged, AssumptionError, MemoryError, torch.OutOfMemoryError)


class Plan(NamedTuple):
    peeled: int = 0  # trips that run in Python first
    has_slices: bool = True
    settled: int = 0  # how many of the last of those a trace has asked for, so that its tensors have no other names
    shared: frozenset[str] = frozenset()
    kept: tuple[tuple[str, int], ...] = ()  # the objects inside variables that stay themselves
    # If variables that start blank are tried as zeros: their types, for those of the rows
    zeros: dict[object, dict[str, Type]] | None = None
    surroundings: Surroundings = Surroundings()
    repeated: tuple[tuple[str, str], ...] = ()  # each list that gets a shared variable's very tensor on every trip
    adds_items: bool = False  # whether a trace has added to a list that was empty
    collects: bool = False  # whether its lists are carries
    read_whole: tuple[str, ...] = ()  # those of which a trip reads all items
    bounds_index: bool = False  # whether a trace is told the index's last value, which ties it to one length
    decides: bool = True  # whether a condition on constant tensors may be decided while tracing
    cause: str | None = None  # why it stays Python
    is_quiet: bool = False
    may_raise: bool = False  # whether the cause may be an error that the Python loop raises too
    failures: int = 0  # how many calls have met such an error
    patience: int = 0  # how many calls stay Python before it is tried again


def remembered() -> dict[object, Plan]:
    """The plan of each loop in the compiled function, so that a warm call traces nothing."""
    programs = _context.switches.programs
    return {} if programs is None or _compat.is_tracing() else programs.plans


def first(values: Sequence[object], may_start_from_zeros: bool) -> Plan:
    """`values` are those of the carried variables."""
    if may_start_from_zeros and any(value is None or value is UNBOUND for value in values):
        return Plan(zeros={})
    # Where tensors have values, a trip is the quickest way to learn a variable's type.
    return Plan(peeled=int(any(value is None or (value is UNBOUND and not _compat.is_tracing()) for value in values)))


def for_next_call(failed: Plan) -> Plan:
    """What to remember of a call in which the loop stayed Python.

    An error that is no refusal may pass, as a lack of memory does. The loop is then tried again, ever more rarely.
    """
    return (
        failed._replace(failures=failed.failures + 1, patience=2**failed.failures - 1) if failed.may_raise else failed
    )


class Finder(NamedTuple):
    """Where to look for an object that a trace has met."""

    body: Body
    reached: dict[int, str]  # by id, the names of all that it could reach


def is_addressed(plan: Plan, signal: BaseException, is_outermost: bool) -> bool:
    """Whether this loop is the one to answer a signal, which passes all others."""
    if isinstance(signal, Reads):
        return any(growing.name == signal.growing.name for growing, _ in plan.surroundings.lists)
    if isinstance(signal, NotConstant):
        return not outcomes.current.in_trip
    return (isinstance(signal, Wanted) and is_outermost) or (isinstance(signal, Passed) and not _compat.is_tracing())


def _with_surroundings(plan: Plan, error: BaseException, find: Finder) -> Surroundings | None:
    """Those that the error asks for, if they can be had."""
    known = plan.surroundings
    if isinstance(error, Moved):
        return Surroundings()
    if isinstance(error, Reads):
        return known.with_list(error.growing)
    if isinstance(error, Wanted):
        routes = () if error.sink is None else routes_to(error.sink, *find)
        known = known.with_sink(routes) if routes else known
        is_new = bool(routes) or (error.sink is None and known.actions is None)
        return known.with_channel() if is_new and len(known.sinks) <= _MOST_OBJECTS else None
    if not isinstance(error, Appends):
        return None
    for name, held in error.lists:
        name = f"{find.reached.get(id(held), name)}[:]"  # No variable has such a name.
        routes = routes_to(held, *find)
        if not routes or name in outcomes.current.outer or any(name == growing.name for growing, _ in known.lists):
            return None
        known = known.with_list(Growing(name), routes)
    return known


def amended(plan: Plan, error: BaseException, find: Finder, done: int, may_start_from_zeros: bool) -> Plan:
    """The plan to try once `plan` has failed with `error`, after `done` trips."""
    if (surroundings := _with_surroundings(plan, error, find)) is not None:
        return plan._replace(surroundings=surroundings)
    if isinstance(error, Wanted):
        return plan._replace(cause="It makes output with an object that is new on each trip. Make it once.")
    if isinstance(error, Passed):
        return plan._replace(cause="Tracing it takes too long. With `strict=True` there is no limit.")
    if isinstance(error, NotConstant):
        return plan._replace(decides=False)
    if isinstance(error, outcomes.NotRolled) and not plan.bounds_index:
        return plan._replace(bounds_index=True)
    if isinstance(error, Collects) and (not plan.collects or error.name not in (None, *plan.read_whole)):
        return plan._replace(collects=True, read_whole=(*plan.read_whole, *filter(None, [error.name])), zeros=None)
    if isinstance(error, AddsItems) and not plan.adds_items:
        return plan._replace(adds_items=True)
    if isinstance(error, Repeats):
        return plan._replace(repeated=(*plan.repeated, error.pair))
    if isinstance(error, Shared) and error.position:
        return plan._replace(kept=(*plan.kept, (error.name, error.position)))
    if isinstance(error, Shared):
        return plan._replace(shared=plan.shared | {error.name} | error.others)
    if isinstance(error, Mismatch):
        return plan._replace(cause=str(error))
    if isinstance(error, Unsettled) and plan.settled + error.trips <= MOST_PEELED:
        return plan._replace(peeled=max(plan.peeled, done) + error.trips, settled=plan.settled + error.trips)
    if isinstance(error, (HasNoTensors, NoCompiler)):
        return plan._replace(cause=str(error), is_quiet=True)
    if plan.has_slices and isinstance(error, (WritesRow, SharesSlice)):
        return plan._replace(has_slices=False)
    if isinstance(error, Differs) and plan.zeros is None and not plan.peeled and may_start_from_zeros:
        return plan._replace(zeros={})
    may_settle = isinstance(error, (Differs, IndexError)) or getattr(error, "peel", None) is not None
    if plan.peeled < (MOST_PEELED if may_settle else 1) and not isinstance(error, _NO_FIRST_TRIP_HELPS):
        return plan._replace(peeled=plan.peeled + 1)
    is_refusal = isinstance(error, (HopCompatError, Unrollable)) and not isinstance(error, RuntimeError)
    return plan._replace(cause=outcomes.cause_of(error), may_raise=not is_refusal)
