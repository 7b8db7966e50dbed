"""Recognizes, on every trip of plain eager mode, a value that is just like the first. Pytrees are too slow for that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

# (a value, a list that gains its tensors) -> whether it matches
Matcher = Callable[[Any, list[Tensor]], bool]


def matcher(example: Any) -> Matcher:
    """True means the same containers and types. False means only that the full check must decide."""
    if isinstance(example, Tensor):
        return _tensor(example)
    if type(example) in (tuple, list) or (isinstance(example, tuple) and hasattr(example, "_fields")):
        return _sequence(type(example), [matcher(item) for item in example])
    if type(example) is dict:
        keys, values = list(example), matcher(list(example.values()))
        return lambda value, found: type(value) is dict and list(value) == keys and values(list(value.values()), found)
    return lambda value, found: example is None and value is None


def _tensor(example: Tensor) -> Matcher:
    shape, dtype, device, on_cpu = example.shape, example.dtype, example.device, example.is_cpu

    def match(value: Any, found: list[Tensor]) -> bool:
        found.append(value)
        if not isinstance(value, Tensor) or value.shape != shape or value.dtype is not dtype:
            return False
        return value.is_cpu if on_cpu else value.device == device

    return match


def _sequence(kind: Any, parts: list[Matcher]) -> Matcher:
    def match(value: Any, found: list[Tensor]) -> bool:
        if type(value) is not kind or len(value) != len(parts):
            return False
        for part, item in zip(parts, value):  # noqa: SIM110 (a generator takes twice as long)
            if not part(item, found):
                return False
        return True

    return match
