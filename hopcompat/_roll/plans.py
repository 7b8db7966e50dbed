"""How a loop is to be rolled. Each plan is right for any call, and a failed trace leads to the next."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from hopcompat import _compat, _context
from hopcompat._errors import WRITES_XS, AssumptionError, HopCompatError, StateError
from hopcompat._program.validation import Mismatch
from hopcompat._roll import outcomes
from hopcompat._roll.packing import Differs, Type, Unrollable
from hopcompat._roll.trips import HasNoTensors, Shared, SharesSlice
from hopcompat._roll.variables import UNBOUND

MOST_APART = 4


class Plan(NamedTuple):
    apart: int = 0  # trips that run in Python first
    has_slices: bool = True
    shared: frozenset[str] = frozenset()
    # If variables that start blank are tried as zeros: their types, for those of the rows
    zeros: dict[object, dict[str, Type]] | None = None
    cause: str | None = None  # why it stays Python
    is_quiet: bool = False
    is_wrong: bool = False  # whether it can be rolled, but then differs from Python
    may_raise: bool = False  # whether the cause may be an error that the Python loop raises too


# For the programs of a compiled function, the plan of each loop, so that a warm call traces nothing
_plans: weakref.WeakKeyDictionary[object, dict[object, Plan]] = weakref.WeakKeyDictionary()


def remembered() -> dict[object, Plan]:
    programs = _context.switches.programs
    return {} if programs is None or _compat.is_tracing() else _plans.setdefault(programs, {})


def first(values: Sequence[object], may_start_from_zeros: bool) -> Plan:
    """`values` are those of the carried variables."""
    if may_start_from_zeros and any(value is None or value is UNBOUND for value in values):
        return Plan(zeros={})
    # Where tensors have values, a trip is the quickest way to learn a variable's type.
    return Plan(apart=int(any(value is None or (value is UNBOUND and not _compat.is_tracing()) for value in values)))


def amended(plan: Plan, error: Exception, may_start_from_zeros: bool) -> Plan:
    if isinstance(error, Shared):
        return plan._replace(shared=plan.shared | {error.name})
    if isinstance(error, Mismatch):
        return plan._replace(cause=str(error), is_wrong=True)
    if isinstance(error, HasNoTensors):
        return plan._replace(cause=str(error), is_quiet=True)
    writes_row = isinstance(error, StateError) and WRITES_XS.partition("{}")[2] in str(error)
    if plan.has_slices and (writes_row or isinstance(error, SharesSlice)):
        return plan._replace(has_slices=False)
    if isinstance(error, Differs) and plan.zeros is None and not plan.apart and may_start_from_zeros:
        return plan._replace(zeros={})
    may_settle = isinstance(error, (Differs, IndexError)) or getattr(error, "first_trip", None) is not None
    if plan.apart < (MOST_APART if may_settle else 1) and not isinstance(error, (outcomes.NotRolled, AssumptionError)):
        return plan._replace(apart=plan.apart + 1)
    is_refusal = isinstance(error, (HopCompatError, Unrollable)) and not isinstance(error, RuntimeError)
    return plan._replace(cause=outcomes.cause_of(error), may_raise=not is_refusal)
