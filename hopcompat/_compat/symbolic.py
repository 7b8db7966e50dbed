"""Tracing that must leave the surrounding shape environment as it is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
    ShapeEnv,
    statically_known_true,
)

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
    examples = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
    small = [symbol for symbol in symbols if env.var_to_range[symbol].lower <= 2]
    tried = [dict.fromkeys(small, 1), *({symbol: 1} for symbol in small)]
    return any(node.expr.subs(ones).subs(examples) == (not answer) for ones in tried)
