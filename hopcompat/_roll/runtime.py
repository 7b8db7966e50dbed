"""All that converted code calls. `reach` converts each function when it is first called."""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hopcompat import _context
from hopcompat._compat.roll import MODULE_CALL, MODULE_CALL_WITH_HOOKS
from hopcompat._ir.tracer import lock
from hopcompat._roll import items, outcomes, sequences, substitutes
from hopcompat._roll.branches import branch, negated, truth
from hopcompat._roll.convert import convert
from hopcompat._roll.convert.source import NoSource
from hopcompat._roll.items import Items, Recording, backwards, plain
from hopcompat._roll.loops import iterate, repeat, unconverted
from hopcompat._roll.objects import distinct, identical
from hopcompat._roll.sites import RUNTIME, Site
from hopcompat._roll.slices import indexed
from hopcompat._state import footprint
from hopcompat._state.origins import is_users

__all__ = [
    "Items",
    "backwards",
    "branch",
    "consume",
    "distinct",
    "identical",
    "indexed",
    "iterate",
    "negated",
    "plain",
    "reach",
    "repeat",
    "source",
    "truth",
    "unconverted",
]

_JOINING: dict[int, Callable[..., Tensor | None]] = {
    id(torch.stack): items.stacked,
    id(sum): items.summed,
    **{id(function): items.concatenated for function in (torch.cat, torch.concat, torch.concatenate)},
}
_DECORATORS = ("contextlib", "torch.utils._contextlib", "torch.amp.autocast_mode")
_HIGHER_ORDER = ("hopcompat._operators", "torch._functorch", "torch.utils.checkpoint")
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_OWN_CELL = CellType(sys.modules[__name__])
# By the id of the original code, which is kept alive: the converted code, or why there is none
_conversions: dict[int, tuple[CodeType, CodeType | NoSource]] = {}


def reach(function: Any) -> Any:
    """What to call in the place of `function`."""
    kind = type(function)
    if kind is FunctionType:
        if _is_users(function) or _hands_on(function):
            return _function(function)
        return functools.partial(_with_reached, function) if _takes_functions(function) else function
    if kind is MethodType:
        inner = function.__func__
        is_container = getattr(inner, "__name__", "") == "forward" and _holds_users_code(function.__self__)
        new = _function(inner) if is_container and type(inner) is FunctionType else reach(inner)
        return function if new is inner else MethodType(new, function.__self__)
    if kind is BuiltinFunctionType or kind is type:
        return _builtin(function)
    if kind is functools.partial:
        # Export puts functions of its own in the place of `min` and `max`.
        if outcomes.current.in_trip and id(function) in (id(builtins.min), id(builtins.max)):
            return _builtin(function.keywords["real_callable"])
        return functools.partial(reach(function.func), *function.args, **function.keywords)
    call = getattr(kind, "__call__", None)  # noqa: B004
    if type(call) is FunctionType and _is_users(call):
        return MethodType(_function(call), function)
    return MethodType(_function(MODULE_CALL), function) if _holds_users_code(function) else function


def source(function: Any) -> Any:
    """`reach`, for a call whose result only a loop sees."""
    if (substitute := sequences.source(function)) is not None:
        return substitute
    return lambda *arguments, **options: reach(function)(*map(plain, arguments), **options)


def consume(is_last_use: bool, function: Any, values: Any, /, *arguments: Any, **options: Any) -> Any:
    """`function(values, ...)`, where `values` may be an `Items`."""
    join = _JOINING.get(id(function))
    if not isinstance(values, Items) or (join is None and function is not len):
        return reach(function)(plain(values), *arguments, **options)
    if join is None:
        return values.length()
    if isinstance(values, Recording):
        values.plain()
    if not values.has_segments:
        return function(values.parts, *arguments, **options)
    values.is_spent = is_last_use
    result = join(values, *arguments, **options) if options.keys() <= {"dim"} else None
    return function(values.plain(), *arguments, **options) if result is None else result


def converted(function: FunctionType) -> CodeType | NoSource:
    code = function.__code__
    if id(code) not in _conversions:
        with lock:
            try:
                new: CodeType | NoSource = convert(code, function.__globals__, with_loops=_is_users(function))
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
    cells = dict(zip(old.co_freevars, function.__closure__ or ()))
    closure = tuple([cells.get(name, _OWN_CELL) for name in code.co_freevars])
    new = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def _report_missing(code: CodeType, error: NoSource) -> None:
    if "range" in code.co_names and any(step.opname == "FOR_ITER" for step in dis.get_instructions(code)):
        site = Site("for", f"{code.co_filename}:{code.co_firstlineno}")
        outcomes.stays_python(
            site, f"`{code.co_name}` cannot be converted: {error}. Define it in a file or a notebook."
        )


def _builtin(function: Any) -> Any:
    if function is len:
        return substitutes.length
    if not outcomes.current.in_trip:
        return function
    if function.__name__ in ("item", "select") and isinstance(tensor := getattr(function, "__self__", None), Tensor):
        return functools.partial(getattr(substitutes, function.__name__), tensor)
    return substitutes.IN_A_TRIP.get(id(function), function)


def _is_users(function: FunctionType) -> bool:
    return is_users(function.__globals__.get("__name__"))


def _hands_on(function: FunctionType) -> bool:
    """Whether it is torch's or Python's, and calls the user's code. Its calls are converted, but not its loops."""
    if function is MODULE_CALL or function is MODULE_CALL_WITH_HOOKS:
        return True
    return "__wrapped__" in vars(function) and function.__globals__.get("__name__") in _DECORATORS


def _takes_functions(function: FunctionType) -> bool:
    return str(function.__module__).startswith(_HIGHER_ORDER)


def _with_reached(function: FunctionType, *arguments: Any, **options: Any) -> Any:
    if function is checkpoint and arguments:
        # Backward calls it again, and must save the same tensors.
        switches = {name: getattr(_context.switches, name) for name in ("lowered", "programs", "after_break")}
        policy, inner = outcomes.current.policy, reach(arguments[0])

        def recomputed(*arguments: Any, **options: Any) -> Any:
            with _context.setting(**switches), outcomes.setting(policy=policy):
                return inner(*arguments, **options)

        return function(recomputed, *arguments[1:], **options)
    reached = [reach(value) if type(value) in (FunctionType, MethodType) else value for value in arguments]
    return function(*reached, **options)


def _holds_users_code(value: object) -> bool:
    return isinstance(value, nn.Module) and any(
        is_users(type(module).__module__) or "forward" in vars(module) for module in value.modules()
    )
