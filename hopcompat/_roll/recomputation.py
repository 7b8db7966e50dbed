"""A reentrant `checkpoint` runs a loop without grad, and again with grad. Both runs must draw the same numbers.

They do if the loop rolls alike in both. A Python trip draws from torch's generator and a rolled one from a seed, so
where only one of the runs rolls, the gradient would belong to other draws than the result.
"""

from __future__ import annotations

from collections.abc import Callable

from hopcompat import _compat
from hopcompat._context import Draws, switches, switches_in_recomputation
from hopcompat._errors import GradientError, fail
from hopcompat._roll.sites import Site
from hopcompat._trace.randomness.generator import default_generators, seeds_taken


def with_same_draws(site: Site, loop: Callable[[], None]) -> None:
    """Runs the loop. Under a checkpoint it notes the draws, and in a recomputation it compares them."""
    first_run = switches.first_draws
    if (first_run is None and not _compat.in_function_forward()) or not _may_roll_for_real():
        return loop()
    checkpoints = [ctx for ctx in _compat.reentrant_checkpoints() if getattr(ctx, "preserve_rng_state", True)]
    notes: list[Draws] = [switches_in_recomputation(ctx).setdefault("first_draws", {}) for ctx in checkpoints]
    if first_run is None and not notes:
        return loop()
    start, seeds = (site, _generator_states()), seeds_taken()
    loop()
    end = _generator_states(), seeds_taken() > seeds
    for draws in notes:
        draws.setdefault(start, set()).add(end)
    if first_run is not None and end not in first_run.get(start, {end}):
        fail(
            GradientError,
            "A `checkpoint` with `use_reentrant=True` runs this loop without grad and then with it. The loop does not "
            "roll alike both times, so backward would draw other random numbers.\nPass `use_reentrant=False`.",
            site.line,
        )


def _may_roll_for_real() -> bool:
    return bool(switches.lowered or switches.after_break or switches.programs) and _compat.runs_for_real()


def _generator_states() -> int:
    return hash(tuple(generator.get_state().numpy().tobytes() for generator in default_generators()))
