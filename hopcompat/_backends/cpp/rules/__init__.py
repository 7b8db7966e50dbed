"""What C++ does itself. Importing a module adds its rules to the table."""

from hopcompat._backends.cpp.rules import (  # noqa: F401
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
from hopcompat._backends.cpp.rules.table import MOVES, RULES, name_in_table

__all__ = ["MOVES", "RULES", "name_in_table"]
