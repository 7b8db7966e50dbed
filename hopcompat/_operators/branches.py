"""`cond` and `switch`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from hopcompat import _compat, _trees
from hopcompat._backends.copies import unfoldable
from hopcompat._call import Call, Function, Request, Revised, Tree
from hopcompat._errors import ArgumentError, describe, fail
from hopcompat._operators import values
from hopcompat._operators.routing import device_of, differs_by_lane, lower, lowers, operator

R = TypeVar("R")


@operator
def cond(
    pred: bool | Tensor, true_fn: Callable[..., R], false_fn: Callable[..., R], operands: Sequence[object] = ()
) -> R:
    """Run one of two functions::

        return true_fn(*operands) if pred else false_fn(*operands)

    Only that one's writes happen. Both return the same structure, shapes, dtypes and devices, or nothing.
    """
    device = _check(pred, {"true_fn": true_fn, "false_fn": false_fn}, operands)
    if _is_constant(pred):
        return _take(true_fn if pred else false_fn, operands, device)
    pred = values.predicate(pred, device, "`pred`")
    if not lowers(device) and not differs_by_lane(pred):
        return _take(true_fn if pred else false_fn, operands, device)
    return _lower("cond", (~_kept(pred)).reshape(()).to(torch.int64), [true_fn, false_fn], operands, device)


@operator
def switch(index: int | Tensor, branches: Sequence[Callable[..., R]], operands: Sequence[object] = ()) -> R:
    """Run one of several functions::

        return branches[min(max(index, 0), len(branches) - 1)](*operands)

    Only that one's writes happen. All return the same structure, shapes, dtypes and devices, or nothing.
    """
    if not isinstance(branches, (tuple, list, torch.nn.ModuleList)) or not len(branches):
        fail(ArgumentError, f"`branches` must be a list of at least one function, but it is a {describe(branches)}.")
    branches = list(branches)
    device = _check(index, {f"branches[{i}]": branch for i, branch in enumerate(branches)}, operands)
    if not _is_constant(index):
        index = values.integer(index, index.device if isinstance(index, Tensor) else device, "`index`")
        if lowers(device) or differs_by_lane(index):
            return _lower("switch", _kept(index).clamp(0, len(branches) - 1), branches, operands, device)
    return _take(branches[min(max(int(index), 0), len(branches) - 1)], operands, device)


def _check(selector: object, functions: dict[str, object], operands: object) -> torch.device:
    for name, function in functions.items():
        values.check_callable(function, name)
    if not isinstance(operands, (tuple, list)):
        fail(ArgumentError, f"`operands` must be a tuple, but it is a {describe(operands)}. Write `(x,)` for one.")
    return device_of([selector, *operands], list(functions.values()))


def _is_constant(value: object) -> bool:
    """Dynamo shows a comparison of dynamic sizes as a plain bool."""
    if not isinstance(value, int):
        return False
    if not torch.compiler.is_dynamo_compiling():
        return True
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return has_static_value(value)


def _kept(selector: Tensor) -> Tensor:
    """AOTInductor would take a flag that is a buffer for a constant."""
    return unfoldable(selector) if _compat.export_is_running() else selector


def _take(function: Callable[..., R], operands: Sequence[object], device: torch.device) -> R:
    return values.tensors_only(function(*operands), device, "result")


def _lower(
    label: str, index: Tensor, branches: Sequence[Callable[..., R]], operands: Sequence[object], device: torch.device
) -> R:
    if _is_under_no_grad():  # What a side only hands on keeps its gradient.
        sides = [torch.no_grad()(functools.partial(function, *operands)) for function in branches]
        with torch.enable_grad():
            return _lower(label, index, sides, (), device)
    operands = list(operands)  # In a list, an int that varies can give way to a symbol.

    def take(function: Callable[..., R]) -> R:
        return function(*operands)

    def build() -> Call:
        if torch.compiler.is_dynamo_compiling():
            return Call("branch", label, [closed(function, None) for function in branches], index=index)
        homes = _Homes()
        functions = [closed(function, homes) for function in branches]
        return Call("branch", label, functions, index=index)

    def closed(function: Callable[..., R], homes: _Homes | None) -> Function:
        def branch(carry: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], Tree]:
            result = take(function)
            return carry, values.tensors_only(
                result if homes is None else homes.placed(result, device), device, "result"
            )

        return branch

    return lower(Request(branches[0], (label, index, tuple(branches), take, device), build))[1]


def _is_under_no_grad() -> bool:
    if torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled() or not _compat.is_tracing():
        return False
    from hopcompat._trace.session import is_under_no_grad

    return is_under_no_grad()


class _Homes:
    """Puts a number that one branch returns on the device of the tensor that another returns in its place."""

    def __init__(self) -> None:
        self._tensors: dict[int, torch.device] = {}
        self._numbers: dict[int, torch.device] = {}

    def placed(self, result: Tree, default: torch.device) -> Tree:
        leaves, structure = _trees.flatten(result)
        for position, leaf in enumerate(leaves):
            if values.is_number(leaf):
                self._numbers[position] = self._tensors.get(position, default)
                leaves[position] = values.scalar(leaf, self._numbers[position])
            elif isinstance(leaf, Tensor) and position not in self._tensors:
                self._tensors[position] = leaf.device
                if self._numbers.get(position, leaf.device) != leaf.device:
                    raise Revised  # An earlier side has put its number on another device.
        return structure.unflatten(leaves) if self._numbers else result
