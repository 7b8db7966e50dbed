"""Whether a kept program fits a later call, and where that call keeps the program's arguments.

Closures, helper objects and tensors are often made anew for each call, so a guard does not ask for the same objects.
It follows the same paths, and asks for the same types, values and sharing at their ends. The walk is written out as
one Python function, which takes some tens of nanoseconds for each thing that it checks.
"""

from __future__ import annotations

import torch

from hopcompat._program.guard.differences import Difference
from hopcompat._program.guard.source import Guard, Match, Source, Unguardable
from hopcompat._program.guard.tensors import Tensors
from hopcompat._program.guard.walk import Walk
from hopcompat._program.sizes import Sizes
from hopcompat._program.stage import Staged
from hopcompat._state import footprint
from hopcompat._state.footprint import Footprint

__all__ = ["Difference", "Guard", "Match", "Unguardable", "footprint", "make_guard"]

Places = set[tuple[int, object]]


def make_guard(
    given: tuple[object, ...], staged: Staged, ran: Footprint, sizes: Sizes, length: torch.SymInt | None
) -> tuple[Guard, Places]:
    """Also gives the places of the floats that it compares. `length` is the symbol for a scan's length, if any."""

    def written(everything: bool) -> tuple[Guard, Places]:
        source = Source(sizes)
        tensors = Tensors(source, staged, ran, sizes, length)
        (walk := Walk(source, tensors, ran, sizes, everything)).run(given)
        return source.function(tensors.arguments()), walk.floats

    if ran.is_blind:
        raise Unguardable("a debugger or a profiler hid what its body reads")
    try:
        return written(ran.uses.is_reflective)
    except Unguardable:
        # The body read a tensor that no name in its code leads to, so it may have read any attribute.
        return written(everything=True)
