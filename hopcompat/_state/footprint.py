"""Notes which Python code runs while a body is traced, and so what the body can have read and written.

A guard on all that a body can reach would fail whenever anything near it changed, such as a trainer's step count.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from hopcompat import _trees
from hopcompat._state import collector
from hopcompat._state.bytecode import Uses, uses_of
from hopcompat._state.origins import Origin, module_of, origin
from hopcompat._state.volatile import volatile_builtin, volatile_frame

P = ParamSpec("P")
T = TypeVar("T")
Namespace = dict[str, Any]

# The id of code that `hopcompat.roll` made -> the user's code, in whose place it runs
originals: dict[int, CodeType] = {}

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SIZES = frozenset({"shape", "size", "numel"})
_SHOWS_SYMBOL = {id(f.__code__) for f in (*(kind.__repr__ for kind in _SYMBOLS), torch.SymInt.__hash__)}
_READS_ENVIRONMENT = {id(getattr(type(os.environ), name).__code__) for name in ("__getitem__", "__iter__", "__len__")}
_MUTED = ("importlib.", "_frozen_importlib", "logging.", "warnings.", "_py_warnings.", "hopcompat._roll.convert.")
_SETS_ANY_NAME = frozenset({"setattr", "delattr", "__setattr__", "__dict__", "vars", "globals", "exec"})


class Decision(NamedTuple):
    """A condition on constant tensors, which was decided while tracing."""

    truth: Callable[..., bool]  # of the tensors
    tensors: list[torch.Tensor]
    answer: bool
    key: str  # equal for two that compute the same


@dataclass(eq=False)
class Footprint:
    on_code: Callable[[CodeType, Namespace], None] | None = None  # is told of a body's code before that first runs
    on_volatile: Callable[[str], None] | None = None  # is told the name of a volatile call before that is made
    codes: set[tuple[str, int, str]] = field(default_factory=set)  # by where they stand, as some is rewritten
    uses: Uses = field(default_factory=Uses)  # of the user's code and torch's layers together
    globals: list[tuple[Namespace, set[str]]] = field(default_factory=list)
    environment: set[str | None] = field(default_factory=set)  # the variables that were read. None stands for all.
    receivers: set[int] = field(default_factory=set)  # the ids of the objects whose built-in methods were called
    opened: set[int] = field(default_factory=set)  # the ids of the dataclasses that were flattened
    touched: set[int] = field(default_factory=set)  # the ids of the tensors that got a stand-in, at any depth
    fetched: set[int] = field(default_factory=set)  # and of those whose values were read
    decisions: list[Decision] = field(default_factory=list)
    sets_any_name: bool = False
    sees_symbol: bool = False  # whether the code did with a symbolic size what gives another result for an int
    is_blind: bool = False  # whether calls were missed, so that nothing is known
    _added: dict[int, CodeType] = field(default_factory=dict)

    def ran(self, function: object) -> bool:
        return isinstance(code := getattr(function, "__code__", None), CodeType) and self.includes(code)

    def includes(self, code: CodeType) -> bool:
        return _place(code) in self.codes

    def add(self, code: CodeType, namespace: Namespace, kind: Origin) -> None:
        if id(code) in self._added:
            return
        self._added[id(code)] = code
        self.codes.add(_place(code))
        if (original := originals.get(id(code))) is not None:
            self.codes.add(_place(original))
        if kind is not Origin.USER and kind is not Origin.LAYERS:
            return
        uses = uses_of(code)
        self.uses.update(uses)
        is_users = kind is Origin.USER
        reads_any = is_users and ("globals" in uses.globals or {"modules", "__name__"} <= uses.names)
        self.globals.append((namespace, {key for key in namespace if key[:2] != "__"} if reads_any else uses.globals))
        self.sets_any_name |= not uses.names.isdisjoint(_SETS_ANY_NAME if is_users else ["setattr"])
        if is_users:
            self.uses.is_reflective |= uses.is_reflective
            self.uses.int_tests |= uses.int_tests
            self.uses.reads_strides |= uses.reads_strides
            self.sees_symbol |= not _SIZES.isdisjoint(uses.int_tests)
        if self.on_code is not None:
            self.on_code(code, namespace)


def _place(code: CodeType) -> tuple[str, int, str]:
    return code.co_filename, code.co_firstlineno, code.co_name


class _Thread(threading.local):
    def __init__(self) -> None:
        self.footprints: list[Footprint] = []
        self.seen: dict[int, tuple[CodeType, Origin]] = {}  # the code that all of them know of
        self.hook: Callable[..., object] | None = None
        self.resume: Callable[[], object] = lambda: None  # Python removes a hook that raises. This puts it back.
        self.is_paused = False
        self.profiler: Any = None  # the one whose place the hook has taken


_thread = _Thread()


def active() -> list[Footprint]:
    return _thread.footprints


@contextlib.contextmanager
def recording(footprint: Footprint | None = None) -> Iterator[Footprint]:
    """Fills the footprint with what runs under `watching` in this block."""
    _thread.footprints.append(footprint := footprint or Footprint())
    # A footprint that is told of code has no use for that of the machinery, which is most.
    for key, (_, kind) in list(_thread.seen.items()):
        if footprint.on_code is None or kind is Origin.USER or kind is Origin.LAYERS:
            del _thread.seen[key]
    try:
        yield footprint
    finally:
        _thread.footprints.remove(footprint)
        if not _thread.footprints:
            _thread.seen.clear()
        _thread.resume()


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """A body runs in here. A debugger, a profiler or a coverage tool goes on seeing every call."""
    if _thread.hook is not None or not _thread.footprints:
        is_paused = _thread.is_paused
        if is_paused:
            _pause(False)
        try:
            yield
        finally:
            if is_paused:
                _pause(True)
        return
    # A profiler that is written in C could not be put back. A tracer sees as much, except the calls of builtins.
    sees_builtins = sys.getprofile() is None or callable(sys.getprofile())
    get, install = (sys.getprofile, sys.setprofile) if sees_builtins else (sys.gettrace, sys.settrace)
    previous: Any = get()
    watcher = _Watcher(id(sys._getframe(2)), sees_builtins)
    notice = watcher.hook()

    def chained(frame: FrameType, event: Any, argument: object) -> Any:
        local = previous(frame, event, argument)
        install(chained)  # A tracer written in C puts itself back when it is called.
        notice(frame, event, argument)
        return local

    hook: Any = notice if previous is None else chained
    _thread.hook = hook
    _thread.profiler, _thread.resume = previous, lambda: watcher.has_raised and install(hook)
    _thread.seen.pop(id(_probe.__code__), None)
    with collector.paused():  # Its callbacks and finalizers are no part of the body.
        install(hook)
        try:
            _probe()
            yield
        finally:
            is_displaced = get() is not hook
            if not is_displaced or get() is None:
                install(previous)
            for footprint in _thread.footprints:
                footprint.is_blind |= not watcher.has_run or (is_displaced and not watcher.has_raised)
            _thread.hook, _thread.profiler, _thread.resume = None, None, lambda: None


def _probe() -> None:
    """The hook sees this call, unless Python has switched hooks off."""


def unwatched(function: Callable[P, T]) -> Callable[P, T]:
    """For machinery, which the hook would only slow down. A body that it runs under `watching` is still seen."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if _thread.hook is None or sys.getprofile() is not _thread.hook:
            return function(*args, **kwargs)
        _pause(True)
        try:
            return function(*args, **kwargs)
        finally:
            _pause(False)

    return call


def _pause(is_paused: bool) -> None:
    _thread.is_paused = is_paused
    sys.setprofile(_thread.profiler if is_paused else _thread.hook)


def with_hooks(function: Callable[[], T]) -> T:
    """`function()`, with hooks even at a debugger's prompt, where Python has switched them off."""
    tracer = sys.gettrace()
    events: list[None] = []
    if tracer is None or _thread.hook is not None:
        return function()
    sys.settrace(lambda *_: events.append(None))
    _probe()
    sys.settrace(tracer if events else None)
    if events:
        return function()
    try:
        return sys.call_tracing(function, ())
    finally:
        sys.settrace(tracer)


class _Watcher:
    def __init__(self, root: int, sees_builtins: bool) -> None:
        """`root` is the id of the frame that runs the body."""
        self._root, self._sees_builtins = root, sees_builtins
        self.has_run = self.has_raised = False

    def hook(self) -> Callable[[FrameType, str, Any], None]:
        seen, user, standard = _thread.seen, Origin.USER, Origin.STANDARD

        def notice(frame: FrameType, event: str, argument: Any) -> None:
            """It runs for every call and return, so most events must leave it at once."""
            known = seen.get(id(frame.f_code))
            if known is None:
                if event == "call":
                    self._enter(frame)
            elif known[1] is user or known[1] is standard:
                if event == "c_call":
                    self._builtin(frame, argument)
                elif event == "return" and known[1] is user and "int" in frame.f_code.co_names:
                    _check_int_tests(frame)

        return notice

    def _enter(self, frame: FrameType) -> None:
        code, kind = frame.f_code, origin(module_of(frame))
        self.has_run = True
        if id(code) in _SHOWS_SYMBOL or id(code) in _READS_ENVIRONMENT:
            self._note_read(frame)
        elif code is _trees.fields_of.__code__:
            for footprint in _thread.footprints:
                footprint.opened.add(id(frame.f_locals["instance"]))
        elif kind is Origin.STANDARD and (name := volatile_frame(frame)):
            self._volatile(frame, name)
        elif kind not in (Origin.USER, Origin.LAYERS) or not self._is_muted(frame):
            # Until it is called with no seed, `random.seed` must stay unknown.
            if kind is not Origin.STANDARD or code.co_name not in ("seed", "wait", "is_set"):
                _thread.seen[id(code)] = code, kind
            for footprint in _thread.footprints:
                footprint.add(code, frame.f_globals, kind)
            for function in _builtins_named(frame) if kind is Origin.USER and not self._sees_builtins else ():
                self._builtin(frame, function)

    def _note_read(self, frame: FrameType) -> None:
        for footprint in _thread.footprints if frame.f_back and self._is_for_user(frame.f_back) else ():
            if id(frame.f_code) in _SHOWS_SYMBOL:
                footprint.sees_symbol = True
            else:
                footprint.environment.add(frame.f_locals.get("key"))

    def _builtin(self, frame: FrameType, function: Any) -> None:
        for footprint in _thread.footprints:
            footprint.receivers.add(id(getattr(function, "__self__", None)))
        if name := volatile_builtin(function, frame):
            self._volatile(frame, name)

    def _volatile(self, frame: FrameType, name: str) -> None:
        listeners = [footprint.on_volatile for footprint in _thread.footprints if footprint.on_volatile]
        if listeners and self._is_for_user(frame):
            self.has_raised = True
            listeners[-1](name)

    def _callers(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None and id(frame) != self._root:
            yield frame
            frame = frame.f_back

    def _is_for_user(self, frame: FrameType) -> bool:
        """Whether the frame is the user's, or is the standard library's and was called from there."""
        kinds = (origin(module_of(caller)) for caller in self._callers(frame))
        return next((k for k in kinds if k is not Origin.STANDARD), None) is Origin.USER and not self._is_muted(frame)

    def _is_muted(self, frame: FrameType) -> bool:
        """Whether it runs for an import, a conversion or a message, which happen once or leave the result alone."""
        methods = [getattr(stream, name, None) for stream in (sys.stdout, sys.stderr) for name in ("write", "flush")]
        prints = {id(getattr(method, "__code__", None)) for method in methods}  # A notebook's streams are Python's.
        callers = [*self._callers(frame)]
        # Torch's interpreter makes a hidden progress bar, as when Dynamo's graph applies an `autograd.Function`.
        calls = itertools.pairwise(map(module_of, callers))
        if any(inner.startswith("tqdm.") and outer == "torch.fx.interpreter" for inner, outer in calls):
            return True
        return any(id(caller.f_code) in prints or f"{module_of(caller)}.".startswith(_MUTED) for caller in callers)


def _check_int_tests(frame: FrameType) -> None:
    if tested := uses_of(frame.f_code).int_tests:
        values: list[Any] = [frame.f_locals.get(name) for name in tested]
        values = [[*value.values()] if type(value) is dict else value for value in values]
        items = [item for value in values for item in (value if type(value) in (tuple, list, torch.Size) else [value])]
        for footprint in _thread.footprints:
            footprint.sees_symbol |= any(type(item) is torch.SymInt for item in items)


def _builtins_named(frame: FrameType) -> list[object]:
    """Those that the frame's code may call, for want of seeing which it does."""
    uses, namespace = uses_of(frame.f_code), {**frame.f_builtins, **frame.f_globals}
    found = [(name, namespace[name]) for name in uses.globals if name in namespace]
    for name, value in found:  # It grows meanwhile.
        if isinstance(value, (types.ModuleType, type)) and len(found) < 1000:
            found += [(key, getattr(value, key)) for key in uses.attributes.get(name, ()) if key in vars(value)]
    return [value for _, value in found]
