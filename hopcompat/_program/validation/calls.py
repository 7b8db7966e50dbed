"""Calls that tell validation more about themselves than their functions do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hopcompat._call import Call, Function, Tree


@dataclass(kw_only=True)
class StackCall(Call):
    """A loop over layers, whose trace decides which of them make a trip."""

    trips_of: Callable[[Any], Sequence[Function]]  # from the program's `finish` to a function for each trip


@dataclass(kw_only=True)
class ListCall(Call):
    """A scan whose outputs are the items of lists. A traced trip pads them, and a real one does not."""

    items_of: Callable[[Tree], dict[str, Tensor]]  # from either trip's result to the items, by name
