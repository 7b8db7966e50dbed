"""What the `with` blocks around a call have asked for. Each thread has its own."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._call import Request, Tree


class Programs(Protocol):
    calls: int

    def call(self, request: Request) -> tuple[list[Tensor], Tree]: ...


class _Switches(threading.local):
    def __init__(self) -> None:
        # False forbids what would otherwise be lowered for its `checkpoints`.
        self.lowered: bool | None = None
        # Whether `torch.compile` is running an operator that Dynamo did not read
        self.after_break = False
        # Those of the `hopcompat.compile`d function that is running
        self.programs: Programs | None = None
        # Whether the body that is being traced has a `torch.func` transform or a forward-mode level around it
        self.transformed = False
        # Every loop stops after this many trips. `check` finds where a difference begins this way.
        self.most_trips: int | None = None
        # `hopcompat.export` turns assignments to buffers into writes itself, once nothing can read the old value.
        self.follows_assignments = False
        # Symbolic tracing has `diversion(operator, args, kwargs)` called in the place of each operator.
        self.diversion: Callable[..., object] | None = None
        # Each is handed a `Lowering` for each loop and branch that is traced.
        self.observers: tuple[Callable[[Any], None], ...] = ()


switches = _Switches()


@contextlib.contextmanager
def setting(**values: object) -> Iterator[None]:
    before = {name: getattr(switches, name) for name in values}
    vars(switches).update(values)
    try:
        yield
    finally:
        vars(switches).update(before)


def lowered() -> contextlib.AbstractContextManager[None]:
    """Take the lowered path in eager mode, on this thread: trace the body once and run its pure graph.

    It shows what `torch.compile`, export and XLA will run, without a compiler.
    """
    return contextlib.nullcontext() if torch.compiler.is_dynamo_compiling() else setting(lowered=True)


@contextlib.contextmanager
def beneath_transforms() -> Iterator[None]:
    """A body is traced as if for one lane and one value. The transforms then act on its records."""
    with setting(transformed=switches.transformed or _compat.is_transformed()), _compat.func_transforms_off():
        yield


def observing(observer: Callable[[Any], None]) -> contextlib.AbstractContextManager[None]:
    return setting(observers=(*switches.observers, observer))


def following_assignments() -> contextlib.AbstractContextManager[None]:
    return setting(follows_assignments=True)


def loses_assignments() -> bool:
    """Whether torch's own export is tracing, which keeps a write to a buffer but loses an assignment."""
    if torch.compiler.is_dynamo_compiling():
        return _compat.export_is_running()
    if not _compat.is_exporting() or switches.follows_assignments:
        return False
    from hopcompat._ir import tracer

    return tracer.current() is None  # A body around this one carries the assignment.
