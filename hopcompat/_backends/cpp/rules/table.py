"""The table of primitives: from an operator to the function that writes its code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from hopcompat._backends.cpp.values import Value

# A rule takes the frame, the node and the operator's arguments in the order of its schema, with defaults filled in.
# It gives None for arguments that it leaves to torch.
Rule = Callable[..., Value | Sequence[Value | None] | None]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}
# By the full name, those for calls with complex tensors
COMPLEX_RULES: dict[str, Rule] = {}
# The operators whose rules compute nothing, and so take any dtype.
MOVES: set[str] = set()
# Nothing is written, so these and their `_copy` forms are the same.
_VIEWS = (
    "alias",
    "diagonal",
    "expand",
    "permute",
    "select",
    "slice",
    "squeeze",
    "t",
    "transpose",
    "unsqueeze",
    "view",
    "view_as_real",
    "view_as_complex",
)


def rule(names: str, *, moves: bool = False) -> Callable[[R], R]:
    """A name without an overload stands for all of them."""

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names.split(), function))
        MOVES.update(names.split() if moves else ())
        return function

    return register


def name_in_table(operator: object) -> str | None:
    namespace, _, name = str(operator).partition(".")
    name = name.replace("_copy.", ".") if name.partition("_copy.")[0] in _VIEWS else name
    names = (name, name.partition(".")[0]) if namespace in ("aten", "prims") else ()
    prefix = "prims." if namespace == "prims" else ""
    return next((prefix + name for name in names if prefix + name in RULES), None)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.bfloat16 else dtype
