"""What a layer changes in Python, such as its entry in a cache, as a recipe that is followed after the loop.

The tensors in a recipe are outputs of the step. The objects that were there before are given anew with each call.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from hopcompat import _context
from hopcompat._errors import StateError, describe, fail
from hopcompat._interop import export_buffers
from hopcompat._state.paths import MISSING, Slot
from hopcompat._state.snapshot import Change, Snapshot
from hopcompat._state.types import IMMUTABLE
from hopcompat._trace.numbers import Number

_CONSTANTS = (*IMMUTABLE, slice, np.generic)
_SEQUENCES = (list, tuple, torch.Size)


class Constant(NamedTuple):
    value: object


class Output(NamedTuple):
    position: int
    number: str | None = None  # the name of the `Number` that it is the value of


class Known(NamedTuple):
    position: int


class Made(NamedTuple):
    """A new container or plain object. Recipes for the same one have the same `identity`."""

    identity: int
    kind: type
    items: tuple[Recipe, ...]  # a mapping's keys and values, in turn
    attributes: tuple[tuple[str, Recipe], ...]


Recipe = Constant | Output | Known | Made


class Assignment(NamedTuple):
    name: str
    holder: Known
    key: Recipe
    value: Recipe
    is_buffer: bool


class NewEnd(NamedTuple):
    """A list loses its last items, and gains others."""

    holder: Known
    dropped: int
    items: tuple[Recipe, ...]


class Effects(NamedTuple):
    changes: tuple[Assignment | NewEnd, ...]
    result: Recipe | None  # what the layer returns, if that is not of the type that it was given


class Writer:
    """Writes the recipes of one run of a step."""

    def __init__(self, closure: Snapshot, keeps_symbols: bool) -> None:
        """With `keeps_symbols`, a symbolic size still has a meaning when the recipe is followed."""
        self._closure, self._keeps_symbols = closure, keeps_symbols
        self._written: dict[int, tuple[object, Recipe]] = {}
        self.outputs: list[Tensor | torch.SymInt] = []
        self.objects: list[object] = []

    def change(self, change: Change) -> Assignment | NewEnd:
        name, slot = change.name, change.slot
        if slot is not None and not slot.is_contents:
            key, value = (self.value(value, name) for value in (slot.key, change.after))
            return Assignment(name, self._known(slot.holder), key, value, slot.is_buffer)
        if slot is None or isinstance(slot.holder, set):
            fail(
                StateError,
                f"A layer advances or changes `{name}`. A lowered layer runs in Python only while it is traced.\n"
                "Use torch's random functions, and keep state in tensors, attributes, lists and dicts.",
            )
        pairs = zip(change.before, change.after)
        kept = next((i for i, (a, b) in enumerate(pairs) if a is not b), min(len(change.before), len(change.after)))
        return NewEnd(self._known(slot.holder), len(change.before) - kept, self._values(change.after[kept:], name))

    def value(self, value: Any, name: str) -> Recipe:
        if value is MISSING or issubclass(type(value), _CONSTANTS):
            return Constant(value)
        if isinstance(value, types.FunctionType) and value.__closure__ is None and not value.__defaults__:
            return Constant(value)
        if isinstance(value, torch.SymInt) and self._keeps_symbols:
            return Constant(value)
        if id(value) in self._closure.names and type(value) not in (tuple, torch.Size):
            return self._known(value)
        if id(value) not in self._written:
            self._written[id(value)] = value, Constant(MISSING)  # Until it is done
            self._written[id(value)] = value, self._new(value, name)
        elif self._written[id(value)][1] == Constant(MISSING):
            _refuse(value, name)
        return self._written[id(value)][1]

    def _values(self, values: Iterable[object], name: str) -> tuple[Recipe, ...]:
        return tuple(self.value(value, name) for value in values)

    def _known(self, value: object) -> Known:
        if not any(value is other for other in self.objects):
            self.objects.append(value)
        return Known(next(position for position, other in enumerate(self.objects) if value is other))

    def _new(self, value: Any, name: str) -> Recipe:
        kind = type(value)
        if isinstance(value, (nn.Parameter, nn.Module)):
            _refuse(value, name)
        if kind is Number or isinstance(value, (Tensor, torch.SymInt)):
            self.outputs.append(value.tensor if kind is Number else value)
            return Output(len(self.outputs) - 1, value.name if kind is Number else None)
        if isinstance(value, dict) and not isinstance(value, collections.defaultdict):
            items: Iterable[object] = [part for item in value.items() for part in item]
        elif isinstance(value, _SEQUENCES):
            items = value
        elif kind is types.SimpleNamespace or _is_plain(kind):
            items = ()
        else:
            _refuse(value, name)
        identity, held = len(self._written), getattr(value, "__dict__", {})
        return Made(identity, kind, self._values(items, name), tuple(zip(held, self._values(held.values(), name))))


def _is_plain(kind: type) -> bool:
    """Whether an instance is nothing but its `__dict__`."""
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return kind.__new__ is object.__new__ and kind is not object and not has_slots


def _refuse(value: object, name: str) -> NoReturn:
    what = "Parameter" if isinstance(value, nn.Parameter) else describe(value)
    fail(
        StateError,
        f"A layer puts a new {what} into `{name}`, which cannot be made again after the loop.\n"
        "Create it before the loop, for example by running the layers once.",
    )


class Reader:
    """Follows the recipes of one trip."""

    def __init__(self, outputs: Sequence[Tensor | torch.SymInt | int], objects: Sequence[object]) -> None:
        self._outputs, self._objects = outputs, objects
        self.made: dict[int, object] = {}

    def apply(self, change: Assignment | NewEnd, exporting: bool) -> None:
        holder = self.value(change.holder)
        if isinstance(change, NewEnd):
            for _ in range(change.dropped):
                holder.pop()
            holder.extend(map(self.value, change.items))
            return
        slot, value = Slot(change.name, holder, self.value(change.key)), self.value(change.value)
        if (
            exporting
            and change.is_buffer
            and isinstance(slot.get(), Tensor)
            and describe(slot.get()) == describe(value)
        ):
            # An exported program keeps a write to a buffer, but loses an assignment.
            export_buffers.assign(slot.get(), value, slot.set)
        else:
            slot.set(value)

    def follow(self, effects: Effects) -> None:
        for change in effects.changes:
            self.apply(change, _context.loses_assignments())

    def value(self, recipe: Recipe) -> Any:
        if isinstance(recipe, Constant):
            return recipe.value
        if isinstance(recipe, Known):
            return self._objects[recipe.position]
        if isinstance(recipe, Output):
            output: Any = self._outputs[recipe.position]
            return output if recipe.number is None else Number(output, recipe.number)
        if recipe.identity not in self.made:
            self.made[recipe.identity] = self._make(recipe)
        return self.made[recipe.identity]

    def _make(self, recipe: Made) -> object:
        kind: Any = recipe.kind
        items = [*map(self.value, recipe.items)]
        if issubclass(kind, tuple):
            made = kind(*items) if hasattr(kind, "_fields") else kind(items)
        else:
            made = kind.__new__(kind)
        if isinstance(made, list):
            made.extend(items)
        for key, item in zip(items[::2], items[1::2]) if isinstance(made, dict) else ():
            made[key] = item
        if recipe.attributes:
            vars(made).update({name: self.value(item) for name, item in recipe.attributes})
        return made
