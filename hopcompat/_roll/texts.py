"""A string that is made of traced values. It can only be output, which makes it once the values are known."""

from __future__ import annotations

import builtins
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from hopcompat import _compat, _trees
from hopcompat._errors import describe
from hopcompat._roll import outcomes
from hopcompat._roll.packing import Unrollable
from hopcompat._state.numbers import as_tensor
from hopcompat._state.origins import is_library
from hopcompat._state.paths import ATOMS
from hopcompat._state.snapshot import Snapshot
from hopcompat._trace.numbers import Number

_CONVERSIONS: dict[int, Callable[[object], object]] = {-1: lambda value: value, 97: ascii, 114: repr, 115: str}
_SYMBOLS = (torch.SymBool, torch.SymFloat, torch.SymInt)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor or a number, as it was when the text was made."""

    tensor: Tensor
    is_number: bool


@dataclass(frozen=True)
class Shown:
    """The text of an object that holds no traced value. The object itself may change, or belong to this call alone."""

    as_str: str
    as_repr: str

    def __str__(self) -> str:
        return self.as_str

    def __repr__(self) -> str:
        return self.as_repr


class Deferred:
    """The result of `function(*arguments, **options)`, whose arguments are `frozen`."""

    def __init__(self, function: Callable[..., object], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.function, self.arguments, self.options = function, arguments, options

    @property
    def kind(self) -> type:
        return float if self.function is round else list if self.function is Tensor.tolist else str

    def __add__(self, other: object) -> object:
        return deferred(operator.add, self, other)

    def __radd__(self, other: object) -> object:
        return deferred(operator.add, other, self)

    def __mod__(self, other: object) -> object:
        return deferred(operator.mod, self, other)

    def __getattr__(self, name: str) -> Callable[..., object]:
        if name.startswith("_"):  # Pytrees and torch ask for such names.
            raise AttributeError(name)
        if self.kind is not str or not hasattr(str, name):
            self.refuse()
        return lambda *arguments, **options: deferred(getattr(str, name), self, *arguments, **options)

    def __repr__(self) -> str:
        """An error's message may show it."""
        if is_deferring() and not is_library(sys._getframe(1).f_code.co_filename):
            self.refuse()
        parts = [part if type(part) is str else "<a value>" for part in _trees.leaves(self.arguments)]
        return "".join(parts) if self.function is _concatenated else "<a text>"

    def refuse(self, *_: object) -> NoReturn:
        raise Unrollable(
            "It makes a string, a list or a rounded number of a value that is known only when the loop runs, and does "
            "more with that than print or log it. Keep the tensor, and convert it after the loop."
        )

    __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = __hash__ = __index__ = __float__ = refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = refuse
    __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __neg__ = __abs__ = refuse


def is_deferring() -> bool:
    """Whether the code that runs is a loop's or an `if`'s, and is only being traced."""
    state = outcomes.current
    return (state.in_trip and _compat.is_tracing()) or (state.in_block and _compat.is_exporting())


def deferred(function: Callable[..., object], /, *arguments: object, **options: object) -> Any:
    """`function(*arguments, **options)`: now, or when the loop runs if it needs a traced value."""
    if not is_deferring() or not any(map(_is_traced, _trees.leaves([arguments, options]))):
        return function(*arguments, **options)
    return Deferred(function, frozen(arguments), frozen(options))


def frozen(tree: Any) -> Any:
    """A copy that no later change reaches."""
    leaves, structure = _trees.flatten(tree, lambda leaf: isinstance(leaf, torch.Size))
    return structure.unflatten([*map(_frozen, leaves)])


def _frozen(leaf: Any) -> object:
    if type(leaf) is Number or isinstance(leaf, _SYMBOLS):
        return Value(leaf.tensor if type(leaf) is Number else as_tensor(leaf, torch.device("cpu")), True)
    if isinstance(leaf, Tensor):
        return Value(leaf.detach().clone(), False)
    if isinstance(leaf, torch.Size):
        return Deferred(torch.Size, (frozen(list(leaf)),), {})
    if isinstance(leaf, BaseException):
        return Deferred(type(leaf), frozen(leaf.args), {})
    if type(leaf) in (Deferred, Value, Shown) or isinstance(leaf, (*ATOMS, type)) or hasattr(type(leaf), "__float__"):
        return leaf
    if Snapshot([leaf]).tensors and not isinstance(leaf, torch.nn.Module):
        raise Unrollable(f"It shows a {describe(leaf)} that holds tensors. Show those tensors themselves.")
    return Shown(str(leaf), repr(leaf))


def _is_traced(leaf: object) -> bool:
    return type(leaf) in (Number, Deferred) or isinstance(leaf, (Tensor, *_SYMBOLS))


def _formatted(value: object, conversion: int, spec: str) -> str:
    return builtins.format(_CONVERSIONS[conversion](value), spec)


def _concatenated(*parts: str) -> str:
    return "".join(parts)


def formatted(value: object, conversion: int, spec: object) -> object:
    """One field of an f-string."""
    return deferred(_formatted, value, conversion, spec)


def joined(*parts: object) -> object:
    """An f-string."""
    return deferred(_concatenated, *parts)


def modulo(left: Any, right: Any) -> object:
    return deferred(operator.mod, left, right) if type(left) is str else left % right
