"""A limit on the processor time that the traces of one loop may take together. Compiling and running do not count."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterator

from hopcompat._context import Setting


class Passed(BaseException):
    """It passes the handlers of the user's code, and those of the loops inside."""


class _Budget(threading.local):
    def __init__(self) -> None:
        self.left = math.inf
        self.end = math.inf  # the thread's time at which it is used up, while a trace is running


_budget = _Budget()


def of(seconds: float) -> contextlib.AbstractContextManager[None]:
    return Setting(_budget, left=seconds)


def paused() -> contextlib.AbstractContextManager[None]:
    """For code of the user's that runs between the traces."""
    return of(math.inf)


@contextlib.contextmanager
def spending() -> Iterator[None]:
    """An outermost trace runs in here."""
    _budget.end = time.thread_time() + _budget.left
    try:
        yield
    finally:
        _budget.left, _budget.end = _budget.end - time.thread_time(), math.inf


def check() -> None:
    if _budget.end != math.inf and time.thread_time() > _budget.end:
        raise Passed
