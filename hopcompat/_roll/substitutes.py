"""Python's functions, where they would need a value that a traced trip does not have."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable
from types import BuiltinFunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor

from hopcompat import _compat, _context
from hopcompat._assertions import ensure
from hopcompat._compat.export import constant_value
from hopcompat._ir.records import counter_device
from hopcompat._operators.branches import cond
from hopcompat._operators.routing import differs_by_lane
from hopcompat._roll import items, nested, outcomes, texts
from hopcompat._roll.packing import Unrollable
from hopcompat._state.local_sizes import used_by
from hopcompat._state.numbers import DTYPES, as_tensor, kind_of
from hopcompat._trace.numbers import Number, item_of
from hopcompat._trace.session import current_session

_MATH = ("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "sin", "cos", "tan", "tanh", "erf")


JOINING: dict[int, Callable[..., Tensor | None]] = {
    id(torch.stack): items.stacked,
    id(sum): items.summed,
    **{id(function): nested.tensor for function in (torch.tensor, torch.as_tensor)},
    **{id(function): items.concatenated for function in (torch.cat, torch.concat, torch.concatenate)},
}


def length(value: Any) -> Any:
    """`len` would make an int of a dynamic size."""
    if isinstance(value, items.Items):
        return value.length()
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else len(value)


def item(tensor: Tensor) -> Any:
    return tensor.item() if tensor.numel() != 1 or tensor.is_complex() else item_of(tensor)


def select(input: Tensor, dim: int, index: Any) -> Tensor:
    """Torch takes a tensor for the index, and would turn a `Number` away before any mode sees it."""
    index = index.tensor if type(index) is Number else index
    return input.select(dim, index)


def _converted(kind: type, *arguments: Any) -> Any:
    value = arguments[0] if len(arguments) == 1 else None
    value = item(value) if isinstance(value, Tensor) else value
    if type(value) is not Number:
        return kind(*arguments)
    return value * 1.0 if kind is float else math.trunc(value) if kind is int else value != 0


def _bool(value: object = False, /) -> object:
    """Export knows the value of a tensor that is computed from constants."""
    is_known = isinstance(value, Tensor) and current_session() is None and constant_value(value) is not None
    return bool(value) if is_known else _converted(bool, value)


def _math(name: str, *arguments: Any) -> Any:
    if len(arguments) != 1 or type(arguments[0]) is not Number:
        return getattr(math, name)(*arguments)
    value = as_tensor(arguments[0], arguments[0].tensor.device, float)
    result = getattr(torch, name)(value)
    ensure(result.isfinite() | ~value.isfinite(), f"`math.{name}` is given a number outside its range.")
    return Number(result, arguments[0].name)


def _extreme(function: Callable[..., Any], *numbers: Any, **options: Any) -> Any:
    """Of an int and a float the result is a float, where Python's is whichever won."""
    traced = [number for number in numbers if type(number) is Number]
    if options or not traced or not all(map(kind_of, numbers)):
        return function(*numbers, **options)
    kind = max(map(kind_of, numbers), key=list(DTYPES).index)  # type: ignore[arg-type]
    device = counter_device([number.tensor for number in traced])
    best, *others = (as_tensor(number, device, kind) for number in numbers)
    for other in others:
        best = torch.where(other > best if function is max else other < best, other, best)
    return Number(best, traced[0].name)


def _extreme_tensor(function: Callable[..., Any], *values: Any, **options: Any) -> Any:
    """In an export, outside the loops. A body asks which is greater, as Python does."""
    if options or len(values) < 2 or not all(isinstance(value, Tensor) and not value.dim() for value in values):
        return (builtins.max if function.__name__ == "max" else builtins.min)(*values, **options)
    best, *others = values
    for other in others:
        best = cond(other > best if function.__name__ == "max" else other < best, _second, _first, (best, other))
    return best


def _first(a: Tensor, _: Tensor) -> Tensor:
    return a


def _second(_: Tensor, b: Tensor) -> Tensor:
    return b


def _is_size(value: object) -> bool:
    """Code that is written for export may ask which sizes are dynamic."""
    return type(value) is torch.SymInt and (not _compat.is_exporting() or bool(used_by(value)))


def _type(*arguments: Any) -> Any:
    """That of what a stand-in stands for."""
    if len(arguments) != 1:
        return type(*arguments)
    (value,) = arguments
    if _is_size(value):
        return int
    return value.kind if type(value) is Number else Tensor if type(value) is _compat.FunctionalTensor else type(value)


def _is_instance(value: Any, kinds: Any) -> bool:
    kind = value.kind if type(value) is texts.Deferred else list if isinstance(value, items.Items) else None
    kind = int if _is_size(value) else kind
    return isinstance(value, kinds) if kind is None else issubclass(kind, kinds)


def _round(number: Any, ndigits: int | None = None) -> Any:
    """No operator rounds to digits as Python does."""
    return round(number) if ndigits is None else texts.deferred(round, number, ndigits)


def _equal(input: Tensor, other: Tensor) -> Number | bool:
    return input.shape == other.shape and Number((input == other).all(), "the result of `torch.equal`")


def _allclose(*arguments: Any, **options: Any) -> Number:
    return Number(torch.isclose(*arguments, **options).all(), "the result of `torch.allclose`")


def _lane_item(tensor: Tensor) -> object:
    """A number that differs by lane stays a tensor."""
    return tensor.detach().reshape(()) if tensor.numel() == 1 and differs_by_lane(tensor) else tensor.item()


def join(function: Callable[..., Any], values: Any, /, *arguments: Any, **options: Any) -> Any:
    """`function(values, ...)`, for one that is `JOINING`."""
    if not isinstance(values, items.Items):
        return function(values, *arguments, **options)
    if not values.has_segments:
        return function(values.plain() if values.is_outer else values.parts, *arguments, **options)
    joining = JOINING[id(function)]
    is_usual = options.keys() <= ({"dtype", "device"} if joining is nested.tensor else {"dim"})
    result = joining(values, *arguments, **options) if is_usual else None
    if result is None:
        return function(values.plain(), *arguments, **options)
    # The result may be the list's own rows.
    return result if torch.is_grad_enabled() or not getattr(result, "requires_grad", False) else result.detach()


def of(function: Any) -> Callable[..., Any] | None:
    """What to call in the place of a function that is written in C, or of a class."""
    if function is len:
        return length
    if not _compat.is_tracing() and not _compat.in_func_transform():
        return None
    if type(function) is functools.partial and id(function) in (id(builtins.min), id(builtins.max)):
        function = function.keywords["real_callable"]  # Export puts functions of its own in their place.
    owner: Any = function.__self__ if type(function) in (BuiltinFunctionType, MethodType) else None
    name = function.__name__ if isinstance(owner, Tensor) else None
    if not _compat.is_tracing():
        return functools.partial(_lane_item, owner) if name == "item" else None
    in_trip = outcomes.current.in_trip
    is_around_loops = _context.switches.export is not None and current_session() is not None
    if in_trip or is_around_loops or _compat.is_exporting():
        if function is bool:
            return _bool
        if id(function) in _EXTREMES and current_session() is None:
            return functools.partial(_extreme_tensor, function)
        if JOINING.get(id(function), nested.tensor) is not nested.tensor:
            return functools.partial(join, function)
        if name in ("equal", "allclose") or id(function) in _COMPARING:
            compare = _COMPARING[id(getattr(torch, function.__name__))]
            return compare if name is None else functools.partial(compare, owner)
    if texts.is_deferring() and (
        (name == "tolist" and owner.numel()) or (type(owner) is str and function.__name__ in ("format", "join"))
    ):
        return functools.partial(_with_text, getattr(Tensor if name else str, function.__name__), owner)
    if in_trip and name in ("item", "select"):
        return functools.partial(item if name == "item" else select, owner)
    is_type_test = (function is isinstance or function is type) and current_session() is not None
    return _IN_A_TRIP.get(id(function)) if in_trip or is_type_test else None


def _with_text(function: Callable[..., object], owner: object, /, *arguments: Any, **options: object) -> object:
    arguments = (list(arguments[0]),) if function is str.join and len(arguments) == 1 else arguments
    return texts.deferred(function, owner, *arguments, **options)


def _refuse(message: str, *arguments: object, **options: object) -> NoReturn:
    raise Unrollable(message)


_EXTREMES = {id(min), id(max)}
_COMPARING: dict[int, Callable[..., Any]] = {id(torch.equal): _equal, id(torch.allclose): _allclose}
_IN_A_TRIP: dict[int, Callable[..., Any]] = {
    **{id(kind): functools.partial(_converted, kind) for kind in (int, float)},
    **{id(getattr(math, name)): functools.partial(_math, name) for name in _MATH},
    **{id(function): functools.partial(_extreme, function) for function in (min, max)},
    id(torch.select): select,
    id(type): _type,
    id(isinstance): _is_instance,
    **{id(function): functools.partial(texts.deferred, function) for function in (str, repr, format)},
    id(round): _round,
    id(next): functools.partial(_refuse, "It calls `next`. Stack the items into a tensor before the loop."),
}
