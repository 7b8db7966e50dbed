"""Whether sizes may vary in the traces of a call, and what a body may ask of one that does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from hopcompat._compat.symbolic import asker
from hopcompat._errors import is_library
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


@dataclass
class Questions:
    """The user's question about a local size makes a branch. Torch's own chooses among ways, and is guessed."""

    requirements: Requirements
    ask: Callable[[Tensor], bool | None]
    refuse: Callable[[str], None]
    is_in_backward: Callable[[], bool]
    postponed: list[SymNode] | None

    def __post_init__(self) -> None:
        self._conditions: dict[sympy.Basic, Tensor] = {}

    def require(self, condition: torch.SymBool) -> None:
        self.requirements.require(condition)

    def postpone(self, question: SymNode) -> sympy.Basic | None:
        if self.postponed is None or question.pytype is not bool or question.hint is None:
            return None
        symbols = question.expr.free_symbols
        if len(symbols) != 1 or bool(question.expr.xreplace(dict.fromkeys(symbols, _LARGE))) != question.hint:
            return None
        self.postponed.append(question)
        return sympy.true if question.hint else sympy.false

    def decide(self, question: SymNode, example: sympy.Basic) -> sympy.Basic | None:
        if question.pytype is not bool:
            self.refuse(NEEDS_A_VALUE)
        if (frame := asker()) is not None and not is_library(frame.f_code.co_filename):
            if question.expr not in self._conditions:
                self._conditions[question.expr] = as_tensor(torch.SymBool(question), torch.device("cpu"))
            if (answer := self.ask(self._conditions[question.expr])) is not None:
                return sympy.true if answer else sympy.false
        # A derivative asks whether a size is 0 or 1 to take a shortcut. Where that changes its value, as in
        # broadcasting, the forward pass has made it a requirement.
        is_general = isinstance(question.expr, sympy.Ne if example else sympy.Eq)
        return example if is_general and self.is_in_backward() else self.requirements.decide(question, example)
