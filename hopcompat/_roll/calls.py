"""One call of a rolled function, where loops are lowered."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from hopcompat import _compat, _context
from hopcompat._compat.symbolic import NEEDS_A_VALUE
from hopcompat._errors import TraceError, located
from hopcompat._program.execute import execute
from hopcompat._program.stage import stage_inline
from hopcompat._roll import outcomes
from hopcompat._roll.packing import Unrollable
from hopcompat._roll.reach import reach
from hopcompat._roll.sites import Policy
from hopcompat._state.origins import is_library
from hopcompat._trace import deadline
from hopcompat._trace.session import current_session

T = TypeVar("T")

_MOST_SECONDS = 120  # of processor time, to trace a function whole
_NEEDS_A_VALUE = (
    "The code needs the value of a tensor in Python, and a trace has none. That is so for `.item()` as a size, an "
    "index or a key, and for `x[mask]`.\nKeep it a tensor, or compute it before the call and pass it in."
)


def run(function: Callable[..., T], policy: Policy, args: Sequence[object], kwargs: Mapping[str, object]) -> T:
    if current_session() is not None:  # The loop around it deals with what goes wrong.
        outcomes.current.has_rolled = True
        with outcomes.setting(policy=policy):
            return reach(function)(*args, **kwargs)
    if (export := _context.switches.export) is not None and not _compat.is_exporting():
        export = None
    if export is not None:
        export.met.append(policy.strict)
    before = outcomes.current.policy
    try:
        if export is not None and export.way == "unrolled":
            return function(*args, **kwargs)
        outcomes.current.policy = policy
        if export is not None and export.way == "whole":
            return _whole(functools.partial(reach(function), *args, **kwargs))
        return reach(function)(*args, **kwargs)
    except Unrollable as error:
        raise located(TraceError, str(error), _line_of(error)) from error
    except NEEDS_A_VALUE as error:
        raise located(TraceError, _NEEDS_A_VALUE, _line_of(error)) from error
    finally:
        outcomes.current.policy = before


def _whole(call: Callable[[], T]) -> T:
    """As a body, in which any `if` may depend on a tensor."""
    with outcomes.setting(in_block=True), deadline.of(_MOST_SECONDS):
        try:
            return execute(*stage_inline("export", call))[1]
        except deadline.Passed:
            raise located(TraceError, "That takes too long.") from None


def _line_of(error: Exception) -> str | None:
    frames = [pair for pair in traceback.walk_tb(error.__traceback__) if not is_library(pair[0].f_code.co_filename)]
    return f"{frames[-1][0].f_code.co_filename}:{frames[-1][1]}" if frames else None
