"""What an operator hands to the lowering: functions over flat lists of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

# (carry, x) -> (carry, a pytree of tensors and Nones)
Function = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], Any]]


@dataclass
class Call:
    """One use of a primitive. With an `index` it is a branch, with `xs` a scan, and otherwise a while loop.

    A while loop has two functions, each of which returns the predicate as its first carry: a trip, and the test
    before the first trip.
    """

    label: str
    functions: Sequence[Function]
    carry: Sequence[Tensor] = ()
    xs: Sequence[Tensor] = ()
    layers: Sequence[Sequence[Tensor]] = ()  # tensors that take the place of the first on successive trips
    index: Tensor | None = None
    checkpoints: int | None = None
    carry_names: Sequence[str] = ()
    xs_names: Sequence[str] = ()
    rebound: int = 0  # how many of the last carries are not the user's own, but assignments
    unroll: int = 1
