"""Python's functions, where they would need a value that a traced trip does not have."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._assertions import ensure
from hopcompat._ir.records import counter_device
from hopcompat._roll.packing import Unrollable
from hopcompat._state.numbers import DTYPES, as_tensor, home, kind_of, moved
from hopcompat._trace.numbers import Number

_MATH = ("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "sin", "cos", "tan", "tanh", "erf")


def length(value: Any) -> Any:
    """`len` would make an int of a dynamic size."""
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else len(value)


def item(tensor: Tensor) -> Any:
    if tensor.numel() != 1 or tensor.is_complex():
        return tensor.item()
    kind: Any = bool if tensor.dtype == torch.bool else float if tensor.is_floating_point() else int
    copy = moved(tensor.detach().reshape(()), home(tensor.device, DTYPES[kind]), DTYPES[kind]).clone()
    return Number(copy, "the result of `.item()`")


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


def _type(*arguments: Any) -> Any:
    """That of what a stand-in stands for."""
    if len(arguments) != 1:
        return type(*arguments)
    (value,) = arguments
    return value.kind if type(value) is Number else Tensor if type(value) is _compat.FunctionalTensor else type(value)


def _refuse(message: str, *arguments: object, **options: object) -> NoReturn:
    raise Unrollable(message)


IN_A_TRIP: dict[int, Callable[..., Any]] = {
    **{id(kind): functools.partial(_converted, kind) for kind in DTYPES},
    **{id(getattr(math, name)): functools.partial(_math, name) for name in _MATH},
    **{id(function): functools.partial(_extreme, function) for function in (min, max)},
    id(torch.select): select,
    id(type): _type,
    id(print): functools.partial(_refuse, "It calls `print`, which a graph cannot. Print after the loop."),
    id(next): functools.partial(_refuse, "It calls `next`. Stack the items into a tensor before the loop."),
}
