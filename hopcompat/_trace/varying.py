"""Whether sizes may vary in the traces of a call, and what a body may ask of one that does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, Protocol

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from hopcompat._compat.symbolic import asker, asks_about_layout
from hopcompat._errors import HopCompatError, TraceError, is_library
from hopcompat._ir.requirements import Requirements
from hopcompat._state.numbers import as_tensor

NEEDS_A_VALUE = (
    "The body needs the value of a size that varies, as `len(x)`, `range(n)`, `int(n)` and `x.unbind()` do.\n"
    "Write `x.shape[0]` for `len(x)`: it can do arithmetic, decide an `if`, and be a size or a slice bound."
)
_LARGE = sympy.Integer(1009)


class Selects(BaseException):
    """The true length of `x[mask]` shows, so it cannot be traced at its full length."""


@dataclass
class Varying:
    environment: Callable[[], ShapeEnv]
    is_allowed: bool
    selects: bool = False  # whether `x[mask]` has its true length
    is_used: bool = False
    may_pause: bool = False  # whether the while loops directly inside are to be traced as if they ran for real
    # Export keeps every guard, also that of a trace which is repeated because a size turns out to vary. So those that
    # rule out small sizes wait here for the last trace.
    postponed: list[SymNode] | None = None


class Asked(Protocol):
    """What `Questions` needs of a session."""

    is_in_backward: bool

    def ask(self, tensor: Tensor) -> bool | None: ...

    def refuse(self, kind: type[HopCompatError], message: str) -> NoReturn: ...


class Questions:
    """The user's question about a local size makes a branch. Torch's own chooses among ways, and is guessed."""

    def __init__(self, session: Asked, requirements: Requirements, postponed: list[SymNode] | None) -> None:
        self._session, self._requirements, self._postponed = session, requirements, postponed
        self._conditions: dict[sympy.Basic, Tensor] = {}

    def require(self, condition: torch.SymBool) -> None:
        self._requirements.require(condition)

    def postpone(self, question: SymNode) -> sympy.Basic | None:
        postponed = self._postponed
        if postponed is None or question.pytype is not bool or question.hint is None:
            return None
        symbols = question.expr.free_symbols
        if len(symbols) != 1 or bool(question.expr.xreplace(dict.fromkeys(symbols, _LARGE))) != question.hint:
            return None
        postponed.append(question)
        return sympy.true if question.hint else sympy.false

    def decide(self, question: SymNode, example: sympy.Basic) -> sympy.Basic | None:
        session, frame = self._session, asker()
        if question.pytype is not bool:
            session.refuse(TraceError, NEEDS_A_VALUE)
        if frame is not None and not is_library(frame.f_code.co_filename):
            if question.expr not in self._conditions:
                self._conditions[question.expr] = as_tensor(torch.SymBool(question), torch.device("cpu"))
            if (answer := session.ask(self._conditions[question.expr])) is not None:
                return sympy.true if answer else sympy.false
        if frame is not None and asks_about_layout(frame):
            return example
        # A derivative asks whether a size is 0 or 1 to take a shortcut. Where that changes its value, as in
        # broadcasting, the forward pass has made it a requirement.
        is_shortcut = session.is_in_backward and _rules_out_small_sizes(question.expr, bool(example))
        return example if is_shortcut else self._requirements.decide(question, example)


def _rules_out_small_sizes(condition: sympy.Basic, answer: bool) -> bool:
    if isinstance(condition, sympy.Ne if answer else sympy.Eq):
        return True
    is_small = isinstance(condition, sympy.Rel) and any(side in (0, 1, 2) for side in condition.args)
    return is_small and bool(condition.xreplace(dict.fromkeys(condition.free_symbols, _LARGE))) == answer
