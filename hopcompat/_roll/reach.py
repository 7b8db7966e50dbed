"""Decides what converted code calls in the place of a function. Each is converted when it is first reached."""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib
import inspect
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
)
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hopcompat import _compat, _context
from hopcompat._compat.roll import MODULE_CALL, MODULE_CALL_WITH_HOOKS, bare_forward
from hopcompat._context import switches
from hopcompat._ir.tracer import lock
from hopcompat._roll import outcomes, output, substitutes
from hopcompat._roll.convert import convert
from hopcompat._roll.convert.source import NoSource
from hopcompat._roll.sites import RUNTIME, Site
from hopcompat._state import collector, footprint
from hopcompat._state.origins import is_users
from hopcompat._trace import data_branches
from hopcompat._trace.session import current_session

T = TypeVar("T")

# Their wrappers, such as that of `@torch.no_grad()`, call the function that they were given.
_DECORATORS = ("contextlib", "torch.utils._contextlib", "torch.amp.autocast_mode", "torch.jit._trace")
_HIGHER_ORDER = ("hopcompat._operators", "torch._functorch", "torch.utils.checkpoint", "torch.autograd.functional")
# This part of torch has loops that end on a tensor, and calls back the methods of the user's subclasses.
_DISTRIBUTIONS = "torch.distributions."
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# By the id of the original code, which is kept alive: the converted code, or why there is none
_conversions: dict[int, tuple[CodeType, CodeType | NoSource]] = {}
_untraced: dict[int, tuple[CodeType, CodeType | None]] = {}  # the same where nothing is being traced
_SEQUENTIAL_FORWARD = nn.Sequential.forward
_IN_C = frozenset({BuiltinFunctionType, MethodDescriptorType, MethodWrapperType})


def reach(function: Any) -> Any:
    """What to call, at once, in the place of `function`."""
    if _compat.count_dispatch_modes() or _compat.in_func_transform() or outcomes.current.repeats:
        return _reached(function)
    return _reached(function) if switches.in_sandbox or switches.export is not None else reach_untraced(function)


def reach_untraced(function: Any) -> Any:
    """`reach`, where nothing is being traced. The code around the loops calls this, and must not be slowed down.

    What it costs is won back on modules without hooks, whose `forward` is called directly.
    """
    kind = type(function)
    if kind in _IN_C:
        return function if function.__name__ != "apply" else _reached(function)
    if kind is FunctionType:
        return _untraced_function(function)
    if kind is MethodType:
        inner = function.__func__
        if type(inner) is FunctionType and inner.__name__ not in ("apply", "forward"):
            return MethodType(_untraced_function(inner), function.__self__)
    elif kind is type:
        return function if function.__module__ == "builtins" else _reached(function)
    elif kind.__call__ is MODULE_CALL and (inner := bare_forward(function)) is not None:
        if inner is _SEQUENTIAL_FORWARD:
            return MethodType(_in_sequence, function)
        if not _compat.submodules_of(function) or _has_own_loops(inner):
            return MethodType(_untraced_function(inner), function)
        return _reached(function.forward)
    return _reached(function)


def _in_sequence(modules: nn.Sequential, input: object) -> object:
    for module in modules:
        input = reach_untraced(module)(input)
    return input


def _untraced_function(function: FunctionType) -> Any:
    if (known := _untraced.get(id(old := function.__code__))) is None:
        with lock, collector.paused():
            known = _untraced.setdefault(id(old), (old, _untraced_code(function)))
    if known[1] is old:
        return function
    return _reached(function) if known[1] is None else _with_code(function, known[1])


def _untraced_code(function: FunctionType) -> CodeType | None:
    """The function's own code if it can stay, and None where `_reached` must decide on each call."""
    code = function.__code__
    if RUNTIME in code.co_freevars or code.co_flags & _ASYNC:
        return code
    if not _has_own_loops(function):
        is_plain = not (
            _hands_on(function) or _takes_functions(function) or _is_decorator(function) or code.co_freevars
        )
        return code if is_plain else None
    with contextlib.suppress(NoSource):
        return convert(code, function.__globals__, with_loops=True, is_untraced=True)
    return None


def _reached(function: Any) -> Any:
    """What to call in the place of `function`, now or later, in a trace or not."""
    kind = type(function)
    if output.is_diverted() and (diverted := output.diverted(function)) is not None:
        return diverted
    if kind is FunctionType:
        if _has_own_loops(function) or _hands_on(function):
            return _function(function)
        return functools.partial(_with_reached, function) if _takes_functions(function) else function
    if (
        kind in (MethodType, BuiltinFunctionType)
        and getattr(function, "__name__", "") == "apply"
        and _is_users_function(function.__self__)
    ):
        return _reached_function(function.__self__).apply
    if kind is MethodType and not isinstance(function.__self__, _compat.FunctionalTensor):
        return _method(function)
    if (substitute := substitutes.of(function)) is not None:
        return substitute
    if kind is functools.partial:
        return functools.partial(_reached(function.func), *function.args, **function.keywords)
    if isinstance(function, type):
        return functools.partial(_construct, function) if _has_plain_constructor(function) else function
    call = getattr(kind, "__call__", None)  # noqa: B004
    if type(call) is FunctionType and _has_own_loops(inspect.unwrap(call)):
        return MethodType(_reached(call), function)
    return MethodType(_function(MODULE_CALL), function) if _holds_users_code(function) else function


def statement(function: Any) -> Any:
    """`reach`, for a call whose result is dropped."""
    return (output.is_diverted() and output.diverted(function, is_dropped=True)) or reach(function)


@footprint.unwatched
def converted(function: FunctionType) -> CodeType | NoSource:
    outlines = data_branches.current()
    code = function.__code__ if outlines is None else outlines.original_code(function)
    if id(code) not in _conversions:
        with lock, collector.paused():
            try:
                new: CodeType | NoSource = convert(code, function.__globals__, with_loops=_has_own_loops(function))
                footprint.originals[id(new)] = code
            except NoSource as error:
                new = error.with_traceback(None)
            _conversions.setdefault(id(code), (code, new))
    return _conversions[id(code)][1]


def _function(function: FunctionType) -> FunctionType:
    old = function.__code__
    if RUNTIME in old.co_freevars or old.co_flags & _ASYNC:
        return function
    code = converted(function)
    if isinstance(code, NoSource):
        _report_missing(old, code)
        return function
    return _with_code(function, code)


def _with_code(function: FunctionType, code: CodeType) -> FunctionType:
    if function.__closure__ is None:
        closure = (_runtime_cell(),) * len(code.co_freevars)
    else:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__))
        closure = tuple([cells.get(name) or _runtime_cell() for name in code.co_freevars])
    new = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


@functools.cache
def _runtime_cell() -> CellType:
    return CellType(importlib.import_module("hopcompat._roll.runtime"))


def _report_missing(code: CodeType, error: NoSource) -> None:
    if _may_loop_over_tensors(code):
        site = Site("for", f"{code.co_filename}:{code.co_firstlineno}")
        cause = f"`{code.co_name}` cannot be converted: {error}. Define it in a file or a notebook."
        outcomes.stays_python(site, cause)


@functools.lru_cache(maxsize=1024)
def _may_loop_over_tensors(code: CodeType) -> bool:
    """Whether it jumps back, and names `range` or something that tensors have."""
    loops = any(step.opcode in dis.hasjrel + dis.hasjabs and step.argval < step.offset for step in dis.Bytecode(code))
    return loops and any(name in ("range", "torch") or hasattr(Tensor, name) for name in code.co_names)


def _method(method: MethodType) -> Any:
    inner, owner = method.__func__, method.__self__
    is_container = getattr(inner, "__name__", "") == "forward" and _holds_users_code(owner)
    new = _function(inner) if is_container and type(inner) is FunctionType else _reached(inner)
    return method if new is inner else MethodType(new, owner)


def _has_plain_constructor(kind: type) -> bool:
    start = inspect.getattr_static(kind, "__init__")
    is_plain = type(kind).__call__ is type.__call__ and kind.__new__ is object.__new__
    if not is_plain or type(start) is not FunctionType:
        return False
    # Only an export has no other way to trace the checks that a distribution makes of its arguments.
    return _has_own_loops(start) if switches.export else is_users(start.__globals__.get("__name__"))


def _construct(kind: type[T], /, *arguments: object, **options: object) -> T:
    """A constructor that is given no tensor is not worth a conversion."""
    if not any(isinstance(value, Tensor) for value in (*arguments, *options.values())):
        return kind(*arguments, **options)
    instance = object.__new__(kind)
    reach(kind.__init__)(instance, *arguments, **options)
    return instance


def _is_users_function(kind: object) -> bool:
    """Whether it is an `autograd.Function` of the user's, outside any body. A trace deals with one inside."""
    is_function = isinstance(kind, type) and issubclass(kind, torch.autograd.Function)
    return is_function and is_users(kind.__module__) and current_session() is None


@functools.lru_cache(maxsize=256)
def _reached_function(kind: Any) -> Any:
    """A subclass of an `autograd.Function`, which reaches its `forward` and `backward`."""
    has_context = kind.setup_context is torch.autograd.Function.setup_context
    if not has_context or kind.backward is torch.autograd.Function.backward:
        return kind

    def forward(ctx: Any, *arguments: object, **options: object) -> object:
        ctx.backward_as_now = _as_now(kind.backward)
        return reach(kind.forward)(ctx, *arguments, **options)

    def backward(ctx: Any, *cotangents: Tensor) -> object:
        return ctx.backward_as_now(ctx, *cotangents)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward), "__module__": kind.__module__}
    return type(kind)(kind.__name__, (kind,), members)


def _as_now(function: Callable[..., T]) -> Callable[..., T]:
    """For backward, which runs when the blocks that have switched rolling on have ended."""
    now = {name: getattr(switches, name) for name in ("lowered", "programs", "after_break", "observers")}
    policy = outcomes.current.policy

    def again(*arguments: object, **options: object) -> T:
        with _context.setting(**now), outcomes.setting(policy=policy):
            return _compat.without_dynamo(lambda: reach(function)(*arguments, **options))

    return again


def _has_own_loops(function: FunctionType) -> bool:
    """Whether its loops and `if`s are to be converted."""
    return type(function) is FunctionType and _is_converted_module(function.__globals__.get("__name__"))


@functools.cache
def _is_converted_module(module: object) -> bool:
    return is_users(module) or str(module).startswith(_DISTRIBUTIONS)


def _hands_on(function: FunctionType) -> bool:
    """Whether it is torch's or Python's, and calls the user's code. Its calls are converted, but not its loops."""
    if function is MODULE_CALL or function is MODULE_CALL_WITH_HOOKS:
        return True
    return "__wrapped__" in vars(function) and _is_decorator(function)


def _is_decorator(function: FunctionType) -> bool:
    return function.__globals__.get("__name__") in _DECORATORS


def _takes_functions(function: FunctionType) -> bool:
    return str(function.__module__).startswith(_HIGHER_ORDER)


def _with_reached(function: FunctionType, *arguments: Any, **options: Any) -> Any:
    if function is checkpoint and arguments:  # Backward calls it again, and must save the same tensors.
        return function(_as_now(arguments[0]), *arguments[1:], **options)
    reached = [_reached(value) if type(value) in (FunctionType, MethodType) else value for value in arguments]
    return function(*reached, **options)


def _holds_users_code(value: object) -> bool:
    return isinstance(value, nn.Module) and any(
        is_users(type(module).__module__) or "forward" in vars(module) for module in value.modules()
    )
