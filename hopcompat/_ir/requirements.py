"""What one trace has taken for granted about local sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hopcompat._compat.symbolic import assume
from hopcompat._errors import user_line
from hopcompat._ir.records import Requirement, Size
from hopcompat._state.local_sizes import used_by

aten = torch.ops.aten

_BROADCASTS = (aten.expand, aten.expand_copy, aten.copy, aten.where, aten.masked_fill)
_EXTREMES = (aten.max, aten.min)
_SQUEEZES = (aten.squeeze, aten.squeeze_copy)


class Requirements:
    def __init__(self) -> None:
        self._found: dict[sympy.Basic, Requirement] = {}

    def __iter__(self) -> Iterator[Requirement]:
        return iter(self._found.values())

    def require(self, condition: torch.SymBool, is_guess: bool = False) -> None:
        for part in sympy.And.make_args(condition.node.expr):
            if (key := _normal(part)) not in self._found:
                self._found[key] = Requirement(
                    Size(condition.node.shape_env.create_symboolnode(part)), user_line(), is_guess
                )

    def decide(self, question: SymNode, example: sympy.Basic) -> sympy.Basic | None:
        """Only a truth is guessed. A number would be wrong on the next trip."""
        if question.pytype is not bool:
            return None
        for answer, condition in ((sympy.true, question.expr), (sympy.false, ~question.expr)):
            if _normal(condition) in self._found:
                return answer
        assert question.shape_env is not None
        self.require(question.shape_env.create_symboolnode(question.expr if example else ~question.expr), True)
        return example

    def postpone(self, question: SymNode) -> None:
        return None

    def known(self, condition: bool | torch.SymBool) -> bool:
        if statically_known_true(condition):
            return True
        return not isinstance(condition, bool) and _normal(condition.node.expr) in self._found


def note_silent(operator: object, args: Sequence[object], result: object) -> None:
    """States what torch assumes without a word: that a size which it does not know is neither 0 nor 1."""
    packet = getattr(operator, "overloadpacket", None)
    if (
        packet in _EXTREMES
        and isinstance(first := args[0], Tensor)
        and not any(isinstance(a, Tensor) for a in args[1:])
    ):
        for size in [first.shape[args[1]]] if len(args) > 1 else first.shape:  # type: ignore[call-overload]
            assume(not used_by(size) or size > 0, "An empty tensor has no extreme.")
    if not isinstance(result, Tensor) or not used_by(
        *result.shape, *(s for a in args[:1] for s in getattr(a, "shape", ()))
    ):
        return
    tensors = [argument for argument in args if isinstance(argument, Tensor)]
    if packet in _SQUEEZES:
        dims = range(tensors[0].dim()) if len(args) == 1 else [args[1]] if isinstance(args[1], int) else args[1]
        for size in (tensors[0].shape[dim] for dim in dims):  # type: ignore[attr-defined]
            assume(not used_by(size) or size != 1, "A size that varies is squeezed.")
    elif packet in _BROADCASTS or torch.Tag.pointwise in getattr(operator, "tags", ()):
        for tensor in tensors:
            for size, wanted in zip(reversed(tensor.shape), reversed(result.shape)):
                assume(not used_by(size) or size == wanted, "A size that varies is broadcast.")


def _normal(condition: sympy.Basic) -> sympy.Basic:
    """One form for `a < b`, `b > a` and `a + 1 <= b`."""
    if not isinstance(condition, (sympy.Le, sympy.Lt, sympy.Ge, sympy.Gt)) or not condition.lhs.is_integer:
        return condition
    slack = condition.gts - condition.lts - int(isinstance(condition, (sympy.Lt, sympy.Gt)))
    return sympy.Tuple(slack)
