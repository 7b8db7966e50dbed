"""What the `with` blocks around a call have asked for. Each thread has its own."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch


class _Settings(threading.local):
    lowered: bool = False
    observers: tuple[Callable[[Any], None], ...] = ()


_settings = _Settings()


@contextlib.contextmanager
def _set(name: str, value: Any) -> Iterator[None]:
    before = getattr(_settings, name)
    setattr(_settings, name, value)
    try:
        yield
    finally:
        setattr(_settings, name, before)


def lowered() -> contextlib.AbstractContextManager[None]:
    """Take the lowered path in eager mode, on this thread: trace the body once and run its pure graph.

    It shows what `torch.compile`, export and XLA will run, without a compiler.
    """
    return contextlib.nullcontext() if torch.compiler.is_dynamo_compiling() else _set("lowered", True)


def is_lowered() -> bool:
    return _settings.lowered


def observing(observer: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    """Hand `observer` a `Lowering` for each loop and branch that is lowered."""
    return _set("observers", (*_settings.observers, observer))


def observers() -> tuple[Callable[[Any], None], ...]:
    return _settings.observers
