"""What C++ does itself. Importing a module adds its rules to the table."""

import torch

from hopcompat._backends.cpp.rules import (  # noqa: F401
    complex,
    convolutions,
    indexing,
    layout,
    pointwise,
    pooling,
    products,
    reductions,
    solvers,
    windows,
)
from hopcompat._backends.cpp.rules.table import COMPLEX_RULES, MOVES, RULES, Rule, name_in_table
from hopcompat._backends.cpp.values import ARITHMETIC

__all__ = ["MOVES", "RULES", "name_in_table", "rule_for"]


def rule_for(operator: object, dtypes: set[torch.dtype]) -> Rule | None:
    """`dtypes` are those of its arguments and results."""
    if (name := name_in_table(operator)) is not None and (name in MOVES or dtypes <= ARITHMETIC.keys()):
        return RULES[name]
    return COMPLEX_RULES.get(str(operator)) if complex.takes(dtypes) else None
