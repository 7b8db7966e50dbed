"""`print`, `logging`, `warnings.warn` and progress bars in a rolled loop. Each becomes a host call of the graph."""

from __future__ import annotations

import builtins
import functools
import io
import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType
from typing import Any, NoReturn

from torch import Tensor

from hopcompat import _trees
from hopcompat._context import switches
from hopcompat._roll import outcomes, texts
from hopcompat._roll.packing import Unrollable
from hopcompat._roll.texts import Deferred, Value
from hopcompat._state.origins import is_users
from hopcompat._state.snapshot import Snapshot

_LEVELS = ("debug", "info", "warn", "error", "critical", "fatal", "exception", "log")
_FUNCTIONS = {id(print), id(warnings.warn)}
_FUNCTIONS |= {id(getattr(logging, name)) for name in (*_LEVELS, "warning") if hasattr(logging, name)}
_STREAMS = ("stdout", "stderr")


class Wanted(BaseException):
    """The outermost rolled loop needs a channel for its output, and perhaps a `StandIn` in the place of an object."""

    def __init__(self, sink: object = None) -> None:
        self.sink = sink


def is_diverted() -> bool:
    """Whether output must not simply happen now."""
    return outcomes.current.repeats > 0 or switches.in_sandbox or texts.is_deferring()


def diverted(function: Any, is_dropped: bool = False) -> Callable[..., None] | None:
    """What to call in the place of `function`, if that makes output. `is_dropped` says that its result is."""
    owner = getattr(function, "__self__", None) if type(function) in (MethodType, BuiltinFunctionType) else None
    if id(function) in _FUNCTIONS or function is builtins.print or _is_logging(function, owner):
        return functools.partial(_emit, function)
    if type(function) is SinkMethod:
        return functools.partial(_emit, function) if is_dropped else function.refuse()
    if owner is None or not is_dropped:
        return None
    if (stream := _standard(owner)) is not None:
        return functools.partial(_emit, Deferred(getattr, (stream, function.__name__), {}))
    if not _is_sink(owner, function.__name__):
        return None
    return functools.partial(_emit, function if isinstance(owner, type) else _for_a_sink(owner, function))


def _is_logging(function: Any, owner: object) -> bool:
    is_logger = isinstance(owner, (logging.Logger, logging.LoggerAdapter))
    return is_logger and getattr(function, "__name__", "").startswith(_LEVELS)


def _standard(stream: object) -> Deferred | None:
    """A standard stream is looked up when the loop runs, since programs redirect it."""
    return next((Deferred(getattr, (sys, name), {}) for name in _STREAMS if stream is getattr(sys, name)), None)


def _is_sink(owner: object, method: str) -> bool:
    """Whether it is a text file, or shows progress: it is updated and closed, and computes nothing."""
    if isinstance(owner, io.TextIOBase):
        return method in ("write", "writelines", "flush")
    kind = owner if isinstance(owner, type) else type(owner)
    if not is_users(kind.__module__):
        return False
    has_stream = any(isinstance(value, io.TextIOBase) for value in getattr(owner, "__dict__", {}).values())
    if not has_stream and not all(callable(getattr(kind, name, None)) for name in ("update", "close")):
        return False
    return isinstance(owner, type) or all(id(t) in Snapshot(wrapped_by(owner)).names for t in Snapshot([owner]).tensors)


def wrapped_by(sink: object) -> list[object]:
    """The tensors, and lists of them, whose items a bar may yield."""
    held = getattr(sink, "__dict__", {}).values() if hasattr(type(sink), "__iter__") else ()
    tensors = [part for part in held if isinstance(part[0] if type(part) is list and part else part, Tensor)]
    return [*tensors, *outcomes.current.items]


def _for_a_sink(owner: object, function: Callable[..., object]) -> Callable[..., object]:
    if texts.is_deferring() and _has_listener():
        raise Wanted(owner)
    return function


@dataclass(frozen=True)
class SinkMethod:
    """An attribute of the object that a `StandIn` stands for."""

    sink: StandIn
    name: str

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise Unrollable(f"It uses the result of `.{self.name}()` of an object that it makes output with.")

    __call__ = refuse


class StandIn:
    """It holds the place of a bar or a file while a loop runs, so that no trace reads what its output changes."""

    def __init__(self, position: int) -> None:
        self.position = position  # among the running loop's sinks

    def __getattr__(self, name: str) -> SinkMethod:
        if name.startswith("_"):
            raise AttributeError(name)
        if not isinstance(getattr(outcomes.current.sinks[self.position], name), (MethodType, BuiltinFunctionType)):
            raise Unrollable(f"It reads `.{name}` of an object that it makes output with. Keep that in a variable.")
        return SinkMethod(self, name)


def _has_listener() -> bool:
    return outcomes.current.listens and not switches.transformed


def _emit(function: Any, /, *arguments: object, **options: object) -> None:
    channel = switches.channel
    if switches.in_sandbox:
        if channel is not None:
            channel.count.add_(1)
    elif not texts.is_deferring():
        _unless_repeated(_Place.of(sys._getframe(1)), function, arguments, options)
    elif outcomes.makes_no_output():
        outcomes.drops_output()
    elif not _has_listener():
        raise Unrollable("It prints, logs or warns, which a graph cannot do here. Do that after the loop.")
    elif channel is None:
        raise Wanted
    else:
        if (file := options.get("file")) is not None:
            options["file"] = _as_file(file)
        values: list[Tensor] = []
        place, frozen = _Place.of(sys._getframe(1)), map(texts.frozen, (arguments, options))
        call = _template(Deferred(place, (function, *frozen), {}), values)
        channel.record(_Action(call), values)


def _as_file(file: object) -> object:
    if type(file) is StandIn:
        return Deferred(_sink, (file.position,), {})
    if (stream := _standard(file)) is None:
        raise Wanted(file)
    return stream


def _sink(position: int) -> object:
    return outcomes.current.sinks[position]


def _unless_repeated(place: _Place, function: Any, arguments: Sequence[object], options: dict[str, object]) -> None:
    """A loop that has failed halfway runs again in Python, and must not say again what it has said."""
    if outcomes.current.repeats > 0:
        outcomes.current.repeats -= 1
    else:
        place(_made(function, ()), arguments, options)


def _caller(function: Callable[..., object], arguments: Sequence[object], options: dict[str, object]) -> object:
    return function(*arguments, **options)


@dataclass(frozen=True)
class _Place:
    """Where the user's code makes a call. Warnings and log records name it."""

    code: CodeType
    namespace: dict[str, object] = field(compare=False)

    @classmethod
    def of(cls, frame: FrameType) -> _Place:
        name = frame.f_code.co_name
        outer: FrameType | None = frame
        while outer is not None and name.startswith("__") and name.strip("_").rpartition("_")[2].isdigit():
            outer = outer.f_back  # The body of a loop is a function of ours, inside the user's.
            name = outer.f_code.co_name if outer and outer.f_globals is frame.f_globals else name
        where = {"co_filename": frame.f_code.co_filename, "co_firstlineno": max(frame.f_lineno - 1, 1), "co_name": name}
        return cls(_caller.__code__.replace(**where), frame.f_globals)  # type: ignore[arg-type]

    def __call__(self, function: Any, arguments: Sequence[object], options: dict[str, object]) -> None:
        FunctionType(self.code, self.namespace)(function, arguments, options)


@dataclass(frozen=True)
class _Operand:
    position: int
    is_number: bool


@dataclass(frozen=True)
class _Call:
    function: Callable[..., object]
    structure: Any
    leaves: tuple[object, ...]
    kinds: tuple[type, ...]  # To a text, 1 and 1.0 differ.


def _template(value: object, values: list[Tensor]) -> object:
    """`value` with an operand for each traced value, which `values` gains."""
    if type(value) is Value:
        values.append(value.tensor)
        return _Operand(len(values) - 1, value.is_number)
    if type(value) is SinkMethod:
        return _template(Deferred(getattr, (Deferred(_sink, (value.sink.position,), {}), value.name), {}), values)
    if type(value) is not Deferred:
        return value
    leaves, structure = _trees.flatten((value.arguments, value.options), lambda leaf: type(leaf) in _WHOLE)
    parts = tuple(_template(leaf, values) for leaf in leaves)
    return _Call(value.function, structure, parts, tuple(map(type, parts)))


_WHOLE = (Value, SinkMethod, texts.Shown)


def _made(template: Any, values: Sequence[Tensor]) -> Any:
    if type(template) is Deferred:
        return _made(_template(template, []), values)
    if type(template) is _Operand:
        return values[template.position].item() if template.is_number else values[template.position].clone()
    if type(template) is not _Call:
        return template
    arguments, options = template.structure.unflatten([_made(leaf, values) for leaf in template.leaves])
    return template.function(*arguments, **options)


@dataclass(frozen=True)
class _Action:
    call: object

    def __call__(self, values: Sequence[Tensor]) -> None:
        outcomes.current.said += 1
        if outcomes.current.repeats > 0:
            outcomes.current.repeats -= 1
        else:
            _made(self.call, values)
