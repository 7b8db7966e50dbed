"""What became of each loop: the warning or error for one that stays Python, and the list that `explain` shows."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from hopcompat._errors import HopCompatError, TraceError
from hopcompat._roll.sites import Policy, Site


@dataclass(frozen=True)
class Outcome:
    """One Python loop in a function that `roll` converted."""

    kind: str  # "for", "while" or "comprehension"
    line: str
    operator: str | None  # that it became, or None if it stays Python
    detail: str = ""


class _Current(threading.local):
    def __init__(self) -> None:
        self.policy = Policy()
        self.outcomes: dict[Site, Outcome] | None = None
        self.in_trip = False  # whether the body of a rolled loop is being traced
        # In a traced trip or side, the tensors that must not be written, with their names and versions
        self.ties: list[tuple[str, Tensor, int]] | None = None
        self.copies: object = None  # in a traced trip or side, what it has done with containers
        self.kept: tuple[object, ...] = ()  # the objects in carried variables that the running loops leave themselves


current = _Current()


class NotRolled(TraceError):
    """A loop had to be rolled, and could not be."""


@contextlib.contextmanager
def setting(**values: object) -> Iterator[None]:
    before = {name: getattr(current, name) for name in values}
    vars(current).update(values)
    try:
        yield
    finally:
        vars(current).update(before)


@contextlib.contextmanager
def collecting() -> Iterator[dict[Site, Outcome]]:
    """In here a loop that stays Python is listed, and gives no warning."""
    outcomes: dict[Site, Outcome] = {}
    with setting(outcomes=outcomes):
        yield outcomes


def is_only_listing() -> bool:
    """Whether `explain` is tracing code that would run for real."""
    return current.outcomes is not None and not current.in_trip


def note(site: Site, operator: str | None, detail: str = "") -> None:
    if current.outcomes is not None:
        current.outcomes[site] = Outcome(site.kind, site.line, operator, detail)


def cause_of(error: Exception) -> str:
    is_ours = isinstance(error, HopCompatError) or type(error).__module__.startswith("hopcompat")
    return str(error) if is_ours else f"Tracing it raised {type(error).__name__}: {error}"


def stays_python(site: Site, cause: str, ends_on_tensor: bool = False) -> None:
    """Raises if it may not."""
    if ends_on_tensor or current.policy.strict:
        need = "its end depends on a tensor" if ends_on_tensor else "of `strict=True`"
        raise NotRolled(f"The loop at {site.line} must be rolled, because {need}, but it cannot be.\n{cause}")
    note(site, None, cause)
    if current.outcomes is None and site.line not in current.policy.warned:
        filename, _, number = site.line.rpartition(":")
        warnings.warn_explicit(
            f"The loop at {site.line} stays a Python loop.\n{cause}", UserWarning, filename, int(number)
        )
        current.policy.warned.add(site.line)
