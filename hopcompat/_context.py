"""What the `with` blocks around a call have asked for. Each thread has its own."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._call import Request, Tree

# For a loop and the generators' state before it: each state after it, and whether the loop took a seed
Draws = dict[tuple[object, int], set[tuple[int, bool]]]


class Programs(Protocol):
    calls: int
    entry: CodeType | None
    plans: dict[object, Any]
    shortcuts: dict[object, Any]

    def call(self, request: Request) -> tuple[list[Tensor], Tree]: ...

    def warm_call(self, body: object, given: tuple[object, ...]) -> tuple[list[Tensor], Tree] | None: ...


@dataclass
class Export:
    """One try of `hopcompat.export`. A rolled function rolls its loops, is traced whole as a body, or does not roll.

    With `answers`, an `if` whose sides cannot join takes the side that it took when those were "recording".
    """

    way: Literal["loops", "whole", "recording", "unrolled"]
    answers: dict[object, set[bool]] | None = None
    while_loops: bool = True  # whether the program may hold any
    met: list[bool] = field(default_factory=list)  # for each rolled function that was called, whether it is strict


class _Switches(threading.local):
    def __init__(self) -> None:
        # False forbids what would otherwise be lowered for its `checkpoints`.
        self.lowered: bool | None = None
        # Whether `torch.compile` is running an operator that Dynamo did not read
        self.after_break = False
        # How many reentrant checkpoints were running when `lowered` or `after_break` was switched on
        self.checkpoints_outside = 0
        # Inside `lowered()`, how many saved-tensor hooks are around it. Every other kind of checkpoint sets one.
        self.hooks_outside: int | None = None
        # While a reentrant checkpoint recomputes, what its rolled loops drew the first time
        self.first_draws: Draws | None = None
        # Those of the `hopcompat.compile`d function that is running
        self.programs: Programs | None = None
        # Whether the body that is being traced has a `torch.func` transform or a forward-mode level around it
        self.transformed = False
        # Every loop stops after this many trips. `check` finds where a difference begins this way.
        self.most_trips: int | None = None
        # Whether new programs are compared with Python. Tests of the tracer alone switch it off.
        self.validates = True
        # Whether a new program is being compared with Python
        self.is_validating = False
        # Whether the program that is asked for stands for a Python loop, which can run in its place
        self.has_python_loop = False
        # How many trips of the user's loop have run before the program that is asked for
        self.trips_before = 0
        # Takes the host calls of the rolled loop that is running.
        self.channel: Any = None
        # The ids of the lists, and the memory of the tensors, of which the running loop reads copies
        self.copied: frozenset[int] = frozenset()
        # The trace that a rolled loop runs in, if any, and the containers of which it carries copies, by variable
        self.carried: tuple[object, list[tuple[str, object]]] = None, []
        # Set by `hopcompat.export`, for the rolled functions that it meets
        self.export: Export | None = None
        # Whether validation is running the user's code
        self.in_sandbox = False
        # `hopcompat.export` turns assignments to buffers into writes itself, once nothing can read the old value.
        self.follows_assignments = False
        # Symbolic tracing has `diversion(operator, args, kwargs)` called in the place of each operator.
        self.diversion: Callable[..., object] | None = None
        # Each is handed a `Lowering` for each loop and branch that is traced.
        self.observers: tuple[Callable[[Any], None], ...] = ()


switches = _Switches()


class Setting:
    """A block in which a thread's state has these values. A generator would take twice as long to enter."""

    __slots__ = ("_before", "_state", "_values")

    def __init__(self, state: threading.local, **values: object) -> None:
        self._state, self._values = state, values

    def __enter__(self) -> None:
        state, self._before = self._state.__dict__, {}
        for name in self._values:
            self._before[name] = state[name]
        state.update(self._values)

    def __exit__(self, *_: object) -> None:
        self._state.__dict__.update(self._before)


setting = functools.partial(Setting, switches)


def lowered() -> contextlib.AbstractContextManager[None]:
    """Take the lowered path in eager mode, on this thread: trace the body once and run its pure graph.

    It shows what `torch.compile`, export and XLA will run, without a compiler. It also works as a decorator.
    """
    return contextlib.nullcontext() if torch.compiler.is_dynamo_compiling() else _lowered()


@contextlib.contextmanager
def _lowered() -> Iterator[None]:
    hooks = _compat.count_saved_tensor_hooks() if switches.hooks_outside is None else switches.hooks_outside
    with setting(checkpoints_outside=checkpoints_outside(), hooks_outside=hooks, lowered=True):
        yield


def checkpoints_outside() -> int:
    """The value for that switch, in a block that switches lowering on."""
    if switches.lowered or switches.after_break:
        return switches.checkpoints_outside
    return len(_compat.reentrant_checkpoints()) if _compat.in_function_forward() else 0


def lower_in_recomputation() -> None:
    """A checkpoint runs its function again in backward, outside the block or the thread that switched lowering on.

    As a Python loop, the operator that is being lowered would then save other tensors and draw other random numbers.
    """
    if switches.hooks_outside is not None:
        _compat.wrap_recomputation(_lowered(), switches.hooks_outside)
    if switches.lowered or switches.after_break:
        now = {name: getattr(switches, name) for name in ("lowered", "after_break", "programs")}
        for ctx in _compat.reentrant_checkpoints()[switches.checkpoints_outside :]:
            if "lowered" not in (values := switches_in_recomputation(ctx)):
                values.update(now, checkpoints_outside=0)


def switches_in_recomputation(ctx: Any) -> dict[str, Any]:
    """Those that a reentrant checkpoint's backward will set. The caller may add to them."""
    if not isinstance(ctx.run_function, Under):
        ctx.run_function = Under({}, ctx.run_function)
    return ctx.run_function.values


class Under(NamedTuple):
    """A function, and the switches that it runs under."""

    values: dict[str, object]
    function: Callable[..., object]

    def __call__(self, *args: object, **kwargs: object) -> object:
        with setting(**self.values):
            return self.function(*args, **kwargs)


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
