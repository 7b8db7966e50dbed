"""An initial carry that is a row of state, which the body writes through a tensor index.

Only the running loop knows whether the first trip hits that row. In a Python loop its carry would then change.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._ir import strided
from hopcompat._staging import aliasing
from hopcompat._trace.session import Session
from hopcompat._trace.variables import Role, Variable


def check_indexed_starts(session: Session, carries: list[Variable], returned: Sequence[Tensor]) -> None:
    """Assert that no trip whose carry equals that row changes the row."""
    given, history = dict(session.stand_ins), session.history
    starts = [carry for carry in carries if carry.role is Role.CARRY]
    with session.bookkeeping():
        written = [
            v for v, held in given.items() if v.role is Role.CAPTURED and session.unwrap(held.tensor) is not held.start
        ]
        pairs = itertools.product(starts, written)
        rows = [
            (c, state, row) for c, state in pairs for row in aliasing.windows_in(state, c.source) if row is not None
        ]
        history.note_operator(returned if rows else ())
        rows = [
            (c, s, row) for c, s, row in rows if history.used_after_write(given[c].tensor, given[s].tensor, row, False)
        ]
    for carry, state, row in rows:
        with session.bookkeeping():
            first, old = (_compat.FunctionalTensor.to_functional(given[v].start) for v in (carry, state))
        with torch.no_grad():
            before, after = strided.read(old, row), strided.read(given[state].tensor, row)
            _compat.assert_async(
                (before != first).any() | (before == after).all(),
                f"The body writes the row of `{state.name}` that is also the initial value of `{carry.name}`, which it "
                "reads afterwards. Start the loop from a `.clone()` of that row.",
            )
