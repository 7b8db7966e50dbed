"""What became of each loop: the warning or error for one that stays Python, and the list that `explain` shows."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hopcompat import _compat
from hopcompat._compat.transforms import in_vmap
from hopcompat._context import Setting, switches
from hopcompat._errors import HopCompatError, TraceError, warn
from hopcompat._roll.sites import Growing, Policy, Site
from hopcompat._state.paths import Slot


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
        self.in_block = False  # whether a peeled trip or a side of an `if` is running
        self.is_tracing_all = False  # whether `explain` is tracing code that would run for real
        self.has_rolled = False  # whether it has met a rolled function
        self.decides = True  # whether a condition on constant tensors may be decided while tracing
        self.reached: dict[int, str] = {}  # by id, the names of all that the latest traced trip could reach
        self.outside: dict[int, str] = {}  # the same for the trip that is being traced
        self.oldest: dict[int, str] = {}  # and for the outermost such trip
        # The lists outside the running loops that their trips add to: each with its places, and by its id
        self.outer: dict[str, tuple[Growing, list[Slot]]] = {}
        self.hidden: dict[int, Growing] = {}
        # Of the outermost running loop
        self.listens = False  # whether it takes host calls
        self.items: list[object] = []  # what it is over
        self.wrappers: list[Any] = []  # through which the items come
        self.sinks: list[object] = []  # the bars and files that it makes output with
        self.private: dict[int, object] = {}  # by id, all that the wrappers and sinks can change
        self.said = 0  # how much output its latest run has made
        self.repeats = 0  # how much of the coming output a run that failed has made already


current = _Current()


class NotRolled(TraceError):
    """A loop had to be rolled, and could not be."""


setting = functools.partial(Setting, current)


@contextlib.contextmanager
def collecting() -> Iterator[dict[Site, Outcome]]:
    """In here a loop that stays Python is listed, and gives no warning."""
    outcomes: dict[Site, Outcome] = {}
    with setting(outcomes=outcomes):
        yield outcomes


def is_only_listing() -> bool:
    """Whether `explain` is tracing code outside any loop."""
    return current.is_tracing_all and not current.in_trip


def makes_no_output() -> bool:
    """Whether what is being traced will not run in this call."""
    return current.is_tracing_all or _compat.is_exporting() or switches.export is not None


def drops_output() -> None:
    if current.outcomes is None and "output" not in current.policy.warned:
        current.policy.warned.add("output")
        warn("The exported program will not print, log or warn as this loop does.")


def note(site: Site, operator: str | None, detail: str = "") -> None:
    if current.outcomes is not None:
        current.outcomes[site] = Outcome(site.kind, site.line, operator, detail)


def cause_of(error: BaseException) -> str:
    is_ours = isinstance(error, HopCompatError) or type(error).__module__.startswith("hopcompat")
    return str(error) if is_ours else f"Tracing it raised {type(error).__name__}: {error}"


def stays_python(site: Site, cause: str, ends_on_tensor: bool = False) -> None:
    """Raises if it may not. Python can follow a tensor only if that has one value, and not in a trace."""
    ends_on_tensor = ends_on_tensor and (_compat.is_tracing() or in_vmap())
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
