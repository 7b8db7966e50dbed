"""What a guard says when a call does not fit: what differs, and for the log its old and its new value."""

from __future__ import annotations

import reprlib
from types import BuiltinFunctionType, FunctionType

from torch import Tensor

from hopcompat import _compat
from hopcompat._errors import describe
from hopcompat._program.guard.comparisons import is_value

SETTING = "the grad mode, autocast or a setting"
_FEW = 6  # items, which are all shown
_NAMED = (type, FunctionType, BuiltinFunctionType)


class Difference(str):
    """The name of what differs. It holds the new value, so it must not be kept."""

    before: object
    after: object

    @classmethod
    def of(cls, name: str, before: object, after: object) -> Difference:
        difference = cls(name)
        difference.before, difference.after = before, after
        return difference

    def sentence(self) -> str:
        name, before, after = str(self), self.before, self.after
        if isinstance(before, tuple) and isinstance(after, tuple) and len(before) == len(after):
            position = next((i for i, (old, new) in enumerate(zip(before, after)) if shown(old) != shown(new)), None)
            if position is not None and (name == SETTING or len(before) > _FEW):
                name = _compat.SETTINGS[position] if name == SETTING else f"an item of {name}"
                before, after = before[position], after[position]
        return f"{name} was {shown(before)} and is now {shown(after)}"


class Shown(str):
    """The text for an object that a guard must not keep alive."""


def kept(value: object) -> object:
    return value if is_value(value) else Shown(shown(value))


def shown(value: object) -> str:
    """It calls none of the user's code."""
    if isinstance(value, Shown):
        return value
    if isinstance(value, Tensor):
        is_plain = not _compat.is_ordinary(value) or value.is_contiguous()
        strides = "" if is_plain else f" with strides {value.stride()}"
        return f"{describe(value)}{strides}{' requiring grad' * value.requires_grad}"
    if is_value(value) or (type(value) is list and all(map(is_value, value))):
        return reprlib.repr(value)
    return f"`{value.__name__}`" if type(value) in _NAMED else f"a {type(value).__name__}"  # type: ignore[attr-defined]
