"""Checks and converts what the user passes to an operator, and what a body returns."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hopcompat import _trees
from hopcompat._errors import ArgumentError, describe, fail
from hopcompat._trees import leaf_names

_NUMBERS = (bool, int, float, complex, torch.SymBool, torch.SymInt, torch.SymFloat)


def number_dtype(value: Any) -> torch.dtype:
    if isinstance(value, (bool, torch.SymBool)):
        return torch.bool
    if isinstance(value, (int, torch.SymInt)):
        return torch.int64
    return torch.complex64 if isinstance(value, complex) else torch.get_default_dtype()


def scalar(value: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or number_dtype(value)
    if type(value) not in _NUMBERS and hasattr(value, "tensor"):  # It stands in for a number in a trace.
        return value.tensor.to(dtype).to(device, copy=True)
    if device.type == "xla" and not torch.compiler.is_compiling():
        # As data. `full` would be a constant in the graph, and each new value a new compilation.
        return torch.tensor(value, dtype=dtype).to(device)
    return torch.scalar_tensor(value, dtype=dtype, device=device)


def is_number(value: object) -> bool:
    return isinstance(value, _NUMBERS)


def is_rounded(value: object) -> bool:
    """Whether float32 has too few digits for it."""
    return type(value) is float and math.isfinite(value) and math.frexp(value)[0] * 2**24 % 1 != 0


def tensors_only(tree: Any, device: torch.device, what: str, is_double: bool = False) -> Any:
    """`tree` with 0-d tensors for its numbers. With `is_double`, no float is rounded."""
    if isinstance(tree, Tensor) or tree is None:
        return tree
    leaves, structure = _trees.flatten(tree)
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, _NUMBERS):
            leaves[position] = scalar(leaf, device, torch.float64 if is_double and is_rounded(leaf) else None)
        elif leaf is not None and not isinstance(leaf, Tensor):
            fail(
                ArgumentError,
                f"`{leaf_names(tree, what)[position]}` is a {describe(leaf)}. Only tensors, numbers and None can pass "
                "through a loop or a branch.\n"
                "Close over it, make its class a dataclass, or register that as a pytree node.",
            )
    return _trees.unflatten(leaves, structure)


def predicate(value: Any, device: torch.device, what: str) -> Tensor:
    if isinstance(value, (bool, torch.SymBool)):
        return scalar(value, device)
    if not isinstance(value, Tensor) or value.dtype != torch.bool or value.numel() != 1:
        fail(
            ArgumentError,
            f"{what} must be one boolean.\n  expected: bool[]\n  got:      {describe(value)}\n"
            "Compare it, as in `x > 0`, and reduce several values with `.all()` or `.any()`.",
        )
    return value


def integer(value: Any, device: torch.device, what: str) -> Tensor:
    if isinstance(value, (int, torch.SymInt)):
        return scalar(value, device, torch.int64)
    if not isinstance(value, Tensor) or value.is_floating_point() or value.is_complex() or value.numel() != 1:
        fail(ArgumentError, f"{what} must be one integer.\n  expected: int64[]\n  got:      {describe(value)}")
    return value.reshape(()).to(device, torch.int64)


def check_count(value: Any, name: str, least: int) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)) or value < least):
        fail(ArgumentError, f"`{name}` must be an int of at least {least}, but it is {value!r}.")


def check_callable(function: Any, name: str) -> None:
    if not callable(function):
        fail(ArgumentError, f"`{name}` must be a function or a module, but it is a {describe(function)}.")


def parameter_names(function: Callable[..., Any], defaults: Sequence[str]) -> list[str]:
    """What the user's function calls its first arguments."""
    if torch.compiler.is_dynamo_compiling():
        return list(defaults)
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        return list(defaults)
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return named[: len(defaults)] + list(defaults[len(named) :])


def like(old: object, new: Any) -> Any:
    """A Python number that the body returns takes its carry's dtype, if that can hold it."""
    if not isinstance(new, _NUMBERS) or not isinstance(old, Tensor):
        return new
    fits = old.is_complex() or (not isinstance(new, complex) and old.is_floating_point())
    fits = fits or number_dtype(new) == torch.bool or (number_dtype(new) == torch.int64 and old.dtype != torch.bool)
    return scalar(new, old.device, old.dtype if fits else None)
