"""Local sizes: symbols whose values a graph computes as it runs, such as the length of a tensor that grows.

Torch's shape environment knows only that each is at least 0. It would take what one call needs of a size to hold
everywhere, also on the other side of a branch. So it is told nothing more, and such conditions go to a `Listener`.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true

from hopcompat._compat import symbolic
from hopcompat._compat.symbolic import Max, Min

Count = int | torch.SymInt
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_USUAL = 8  # the example for a size of which nothing is known


@dataclass
class Local:
    size: torch.SymInt
    number: int  # A later one may be bounded in terms of an earlier one.
    example: int  # It answers what torch must know to go on, and the answer becomes a requirement.
    most: sympy.Expr | None


class Listener(Protocol):
    def require(self, condition: torch.SymBool) -> None:
        """The graph is right only if `condition` holds."""

    def decide(self, question: SymNode, example: sympy.Basic) -> sympy.Basic | None:
        """The answer to a question about local sizes, which for their examples is `example`. None raises."""

    def postpone(self, question: SymNode) -> sympy.Basic | None:
        """The answer to a question about other sizes, if its guard is to wait."""


class _Listening(threading.local):
    listener: Listener | None = None


listening = _Listening()


def table(shape_env: ShapeEnv | None) -> Mapping[sympy.Symbol, Local]:
    return getattr(shape_env, "local_sizes", {})


def listen_to(shape_env: ShapeEnv) -> None:
    symbolic.intercept(shape_env, _decide, lambda condition: _expect(shape_env, condition))


def create(shape_env: ShapeEnv, example: int | None = None, most: Count | None = None) -> torch.SymInt:
    listen_to(shape_env)
    size, bound = symbolic.new_size(shape_env), None if most is None else expression(most)
    if example is None:
        example = _USUAL if bound is None else max(int(_at_examples(shape_env, bound)), 2)
    vars(shape_env).setdefault("local_sizes", {})[size.node.expr] = Local(size, len(table(shape_env)), example, bound)
    return size


def expression(size: Count) -> sympy.Expr:
    return sympy.Integer(size) if isinstance(size, int) else size.node.expr


def used_by(*values: object) -> set[sympy.Symbol]:
    """The local sizes that these numbers are computed from."""
    nodes = [value.node for value in values if isinstance(value, SYMBOLIC)]
    return {s for node in nodes if (known := table(node.shape_env)) for s in node.expr.free_symbols if s in known}


def example(size: Count) -> int:
    return size if isinstance(size, int) else int(_at_examples(size.node.shape_env, size.node.expr))


def same(a: Count, b: Count) -> bool:
    """Whether two sizes are equal. It assumes nothing of local ones."""
    return statically_known_true(a == b) if used_by(a, b) else bool(a == b)


def same_shape(a: Iterable[Count], b: Iterable[Count]) -> bool:
    a, b = tuple(a), tuple(b)
    if {*map(type, a + b)} <= {int}:
        return a == b
    return len(a) == len(b) and all(map(same, a, b))


def bound(
    shape_env: ShapeEnv, value: sympy.Expr, *, upper: bool, over: Iterable[sympy.Symbol] | None = None
) -> sympy.Expr | None:
    """The most or the least that `value` can be, `over` these local sizes or all. None if there is no such bound."""
    known = table(shape_env)
    free = set(known if over is None else over)
    result: sympy.Expr | None = value
    while result is not None and (left := result.free_symbols & free):
        symbol = max(left, key=lambda symbol: known[symbol].number)
        result = _without(shape_env, result, symbol, upper)
    return result


def _without(shape_env: ShapeEnv, value: sympy.Expr, symbol: sympy.Symbol, upper: bool) -> sympy.Expr | None:
    if not value.has(symbol):
        return value
    if value == symbol:
        return table(shape_env)[symbol].most if upper else sympy.Integer(0)
    varying = [part for part in value.args if part.has(symbol)]
    if value.is_Add and len(varying) > 1:  # In `max(n - 1, 0) - n` they cancel.
        for part in varying:
            factor, choice = part.as_coeff_Mul()
            if isinstance(choice, (Max, Min)):
                kind = Max if isinstance(choice, Max) == bool(factor > 0) else Min
                options = [value - part + factor * option for option in choice.args]
                return _extreme(kind, [_without(shape_env, option, symbol, upper) for option in options], upper)
            if _is_quotient(choice) and upper == bool(factor > 0) and symbolic.is_known(shape_env, choice.args[0] >= 0):
                return _without(shape_env, value - part + factor * choice.args[0], symbol, upper)
    if value.is_Mul and value.args[0].is_negative:
        opposite = _without(shape_env, -value, symbol, not upper)
        return None if opposite is None else -opposite
    parts = [_without(shape_env, part, symbol, upper) for part in value.args]
    if isinstance(value, (Max, Min)):
        return _extreme(type(value), parts, upper)
    name = type(value).__name__
    if name in ("Mod", "PythonMod") and value.args[1].is_positive and value.args[1].is_Integer:
        return value.args[1] - 1 if upper else sympy.Integer(0)
    is_product = value.is_Mul and all(symbolic.is_known(shape_env, part >= 0) for part in value.args)
    return value.func(*parts) if (value.is_Add or _is_quotient(value) or is_product) and None not in parts else None


def _is_quotient(value: sympy.Expr) -> bool:
    return type(value).__name__ in ("FloorDiv", "CleanDiv") and value.args[1].is_Integer and bool(value.args[1] > 0)


def _extreme(kind: type, parts: list[sympy.Expr | None], upper: bool) -> sympy.Expr | None:
    """One part is enough to bound a minimum from above, or a maximum from below."""
    known = [part for part in parts if part is not None]
    return kind(*known) if known and (len(known) == len(parts) or upper == (kind is Min)) else None


def _at_examples(shape_env: ShapeEnv, value: sympy.Basic) -> sympy.Basic:
    known, given = table(shape_env), symbolic.examples_of(shape_env)
    examples = {s: known[s].example if s in known else given.get(s, _USUAL) for s in value.free_symbols}
    return value.xreplace({symbol: sympy.Integer(number) for symbol, number in examples.items()})


def _is_known(shape_env: ShapeEnv, condition: sympy.Basic) -> bool | None:
    """Torch's ranges do not show that `n - min(n, 2)` is no negative number."""
    if (answer := symbolic.is_known(shape_env, condition)) is not None or not condition.has(Max, Min):
        return answer
    for claim, truth in ((condition, True), (~condition, False)):
        least = (
            bound(shape_env, claim.gts - claim.lts, upper=False) if isinstance(claim, (sympy.Ge, sympy.Le)) else None
        )
        if least is not None and symbolic.is_known(shape_env, least >= 0):
            return truth
    return None


def _decide(question: SymNode, has_default: bool) -> sympy.Basic | None:
    shape_env, listener = question.shape_env, listening.listener
    assert shape_env is not None
    if listener is not None and question.expr.free_symbols.isdisjoint(table(shape_env)):
        return listener.postpone(question)
    if listener is None or has_default:
        return None
    if question.pytype is bool and (answer := _is_known(shape_env, question.expr)) is not None:
        return sympy.true if answer else sympy.false
    return listener.decide(question, _at_examples(shape_env, question.expr))


def _expect(shape_env: ShapeEnv, condition: sympy.Basic) -> bool:
    known = table(shape_env)
    symbols = condition.free_symbols & known.keys()
    if not symbols or (answer := _is_known(shape_env, condition)) is False:
        return False
    if not answer and listening.listener is not None:
        listening.listener.require(shape_env.create_symboolnode(condition))
    if isinstance(condition, sympy.Eq) and not _at_examples(shape_env, condition):
        newest = max(symbols, key=lambda symbol: known[symbol].number)
        rest = condition.lhs - condition.rhs
        if (factor := rest.coeff(newest)) in (1, -1) and not (other := newest - factor * rest).has(newest):
            known[newest].example = int(_at_examples(shape_env, other))
    return True
