"""The shape environment: tracing that must leave it as it is, and symbols of our own in it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType

import sympy
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
    ShapeEnv,
    statically_known_true,
)
from torch.utils._sympy.functions import Max as Max
from torch.utils._sympy.functions import Min as Min
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

_SYMBOLIC_MODULES = (__name__, "torch", SymNode.__module__, ShapeEnv.__module__, "hopcompat._trace.small_sizes")

# What torch's tracers raise for code that needs the value of a tensor
NEEDS_A_VALUE = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
)


@contextlib.contextmanager
def no_new_guards(shape_env: ShapeEnv | None) -> Iterator[None]:
    """Raise `GuardOnDataDependentSymNode` in place of adding a guard. 2.9 has no `error_on_new_guards`."""

    def refuse(condition: object, value: object) -> None:
        raise GuardOnDataDependentSymNode(condition, "This would add a guard.")  # type: ignore[arg-type]

    attributes = {} if shape_env is None else vars(shape_env)
    attributes["_check_frozen"] = refuse
    try:
        yield
    finally:
        del attributes["_check_frozen"]


def assumes_more_than_one(condition: torch.SymBool, answer: bool) -> bool:
    """Whether `answer` is taken to hold for all sizes, although it would not if a dynamic one were 1."""
    node = condition.node
    symbols = [] if node.is_constant() else node.expr.free_symbols
    if not symbols or node.hint is None or not statically_known_true(condition if answer else torch.sym_not(condition)):
        return False
    env = node.shape_env
    examples = examples_of(env)
    small = [symbol for symbol in symbols if env.var_to_range[symbol].lower <= 2]
    tried = [dict.fromkeys(small, 1), *({symbol: 1} for symbol in small)]
    return any(node.expr.subs(ones).subs(examples) == (not answer) for ones in tried)


def new_symbols_forgotten(shape_env: ShapeEnv | None) -> contextlib.AbstractContextManager[None]:
    """Export would look for the symbols that are made in here among the results of its next operator."""
    return contextlib.nullcontext() if shape_env is None else shape_env.ignore_fresh_unbacked_symbols()


def new_size(shape_env: ShapeEnv) -> torch.SymInt:
    """A symbol for a number from 0 up, which no operator has made and which has no value to guard on."""
    with new_symbols_forgotten(shape_env):
        size = shape_env.create_unbacked_symint()
    shape_env.var_to_range[size.node.expr] = ValueRanges(0, int_oo)
    return size


def size_of(shape_env: ShapeEnv, expression: sympy.Expr) -> int | torch.SymInt:
    return int(expression) if expression.is_Integer else shape_env.create_symintnode(expression, hint=None)  # type: ignore[return-value]


def examples_of(shape_env: ShapeEnv) -> Mapping[sympy.Symbol, sympy.Integer]:
    """The values that the symbols for an input's sizes have in the traced call."""
    return shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val


def is_known(shape_env: ShapeEnv, condition: sympy.Basic) -> bool | None:
    """What the symbols' ranges, and what has been assumed of them, say of `condition`."""
    answer = shape_env._maybe_evaluate_static(condition)
    return None if answer is None else bool(answer)


def intercept(
    shape_env: ShapeEnv, decide: Callable[[SymNode, bool], sympy.Basic | None], expect: Callable[[sympy.Basic], bool]
) -> None:
    """Puts two functions before the environment's own reasoning.

    `decide` gets each question, and whether the asker has a default. It gives None to leave it to the environment.
    `expect` gets each condition of a `torch._check`, and says whether it has dealt with it. The environment would take
    it to hold everywhere.
    """
    if "evaluate_sym_node" in vars(shape_env):
        return
    evaluate, defer = shape_env.evaluate_sym_node, shape_env.guard_or_defer_runtime_assert

    def evaluating(node: SymNode, *args: object, **options: object) -> sympy.Basic:
        answer = None if "_check_frozen" in vars(shape_env) else decide(node, options.get("fallback_value") is not None)
        return evaluate(node, *args, **options) if answer is None else answer  # type: ignore[arg-type]

    def deferring(condition: sympy.Basic, *args: object, **options: object) -> bool:
        return expect(condition) or defer(condition, *args, **options)  # type: ignore[arg-type]

    vars(shape_env).update(evaluate_sym_node=evaluating, guard_or_defer_runtime_assert=deferring)


def passes_question_on(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in _SYMBOLIC_MODULES


def asker() -> FrameType | None:
    """The frame whose question about a symbol is being answered."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "evaluating":
        frame = frame.f_back
    while frame is not None and passes_question_on(frame):
        frame = frame.f_back
    return frame


def asks_about_layout(frame: FrameType) -> bool:
    """Whether it only rebuilds a fake tensor from its sizes and strides."""
    return frame.f_code.co_name == "_get_output_tensor_from_cache_entry"


def assume(condition: bool | torch.SymBool, message: str) -> None:
    """Raises unless `condition` holds. A trace goes on as if it did, and its program checks it."""
    torch._check(condition, lambda: message)
