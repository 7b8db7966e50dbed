"""Finds, while Dynamo traces a body, the assignments that it would refuse as unsafe side effects, and undoes them.

The public functions are traced by Dynamo. What they pass to `comptime` runs for real, on Dynamo's own variables.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from hopcompat._compat import comptime
from hopcompat._compat import dynamo as insides
from hopcompat._errors import StateError, fail
from hopcompat._operators.rebinding import can_carry
from hopcompat._trace.rules.indexing import Indexing


class Place:
    """An attribute, an item or a closed-over variable, as traced code sees it."""

    def __init__(self, kind: str, holder: Any, key: Any, name: str) -> None:
        self.kind, self.holder, self.key, self.name = kind, holder, key, name
        self.is_buffer = "._buffers" in name

    def get(self) -> Any:
        if self.kind == "cell":
            cell, found = self.holder, []  # type: ignore[var-annotated]  # noqa: F841
            comptime(insides.load_cell)
            return found[0]
        return getattr(self.holder, self.key) if self.kind == "attribute" else self.holder[self.key]

    def set(self, value: Any) -> None:
        if self.kind == "cell":
            cell = self.holder  # noqa: F841
            comptime(insides.store_cell)
        elif self.kind == "attribute":
            setattr(self.holder, self.key, value)
        else:
            self.holder[self.key] = value


def _shapes_only() -> Indexing:
    """Dynamo runs each call on fake tensors for its shape, and on 2.13 `xs[i]` then asks for the value of `i`."""
    return Indexing(shapes_only=True)


def watch() -> None:
    make_mode = _shapes_only  # noqa: F841
    comptime(insides.watch)


def undo() -> list[Place]:
    """Undo the side effects since `watch`. Returns the places that were assigned, if all of them can be carried."""
    found: list[Any] = []
    comptime(insides.undo)
    places = []
    for kind, holder, key, name, value in found:
        place = Place(kind, holder, key, name)
        if kind == "other" or (kind == "attribute" and not hasattr(holder, key)):
            fail(StateError, f"The body changes `{name}`, a Python side effect that cannot be carried.")
        before = place.get()
        if _unchanged(before, value):
            continue
        if not can_carry(before, value):
            fail(StateError, f"The body changes `{name}`, a Python side effect that cannot be carried.")
        places.append(place)
    return places


def _unchanged(before: Any, after: Any) -> bool:
    if after is None or isinstance(after, Tensor):
        return before is after
    return isinstance(after, (bool, int, float, str)) and type(before) is type(after) and before == after


def post(mailbox: list[Any], value: Any) -> None:
    """Append to a list from outside the wrapper, which Dynamo would refuse."""
    comptime(insides.post)


def adopt() -> None:
    """After the wrapper, keep what Dynamo learned inside it: what was posted refers to it."""
    comptime(insides.adopt)


def untraced(function: Callable[..., Any], objects: Sequence[object], *others: object) -> Any:
    """`function(objects, *others)` on the real objects, as a constant. Nothing that it reads is guarded.

    Each of `others` may be made by the traced code, and arrives as a list of the real objects that it holds.
    """
    found: list[Any] = []
    comptime(insides.untraced)
    return found[0]
