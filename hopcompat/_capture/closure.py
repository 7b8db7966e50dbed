"""The Python objects that a body can reach: their names, and what tracing changed in them.

A traced body runs once, however many trips the loop makes. So a change to a Python object is either a tensor that was
assigned, which can be carried, or an error. Either way it is undone.
"""

from __future__ import annotations

import argparse
import collections
import functools
import itertools
import operator
import random
import site
import sys
import sysconfig
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._errors import is_library

MISSING: Any = object()
_CONTENTS = ...  # the key of a slot that is all the items of a list, a deque or a set
ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, range)
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_OURS = ("hopcompat._operators", "hopcompat._fx", "hopcompat._context", "hopcompat._program", "hopcompat._roll.sites")
# Ints in a container of more items than this are data, and not sizes.
_MAX_NUMBERS = 16
# Larger containers, such as a data set, are watched but not entered. Larger arrays are not watched.
_MAX_ITEMS = 10_000


@dataclass(eq=False)
class Slot:
    """A place that holds a value: an attribute, an item, a global or a closed-over variable."""

    name: str
    holder: Any
    key: Any = None
    is_buffer: bool = False

    @property
    def is_contents(self) -> bool:
        return self.key is _CONTENTS and not isinstance(self.holder, dict)

    @property
    def place(self) -> tuple[int, object]:
        """Equal for two slots of the same place."""
        return id(self.holder), self.key

    def get(self) -> Any:
        if self.is_contents:
            return list(self.holder)
        # Subclasses and metaclasses give lookups other meanings, so they are passed by.
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, MISSING)
        if isinstance(self.holder, type):
            return vars(self.holder).get(self.key, MISSING)
        if isinstance(self.holder, (list, collections.deque)):
            return self.holder[self.key]
        try:
            return getattr(self.holder, self.key)
        except (AttributeError, ValueError):  # an empty cell raises ValueError
            return MISSING

    def set(self, value: Any) -> None:
        by_item = isinstance(self.holder, (dict, list, collections.deque))
        if self.is_contents:
            self.holder.clear()
            (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(value)
        elif value is not MISSING:
            (operator.setitem if by_item else setattr)(self.holder, self.key, value)
        elif self.get() is not MISSING:
            (operator.delitem if by_item else delattr)(self.holder, self.key)


@dataclass
class Change:
    name: str
    before: Any
    after: Any
    slot: Slot | None = None  # None for what holds its state out of reach, as an iterator does


class Closure:
    def __init__(self, roots: Iterable[Any], name: str = "body") -> None:
        self.names: dict[int, str] = {}
        self.tensors: list[Tensor] = []
        self.keys: set[int] = set()  # of dicts, where they are ints and so may be ids
        self.holders: set[int] = set()  # the ids of what has the watched places
        self.floats: list[Slot] = []  # that hold a symbolic one, as `.item()` gives under export
        self.numbers: list[Slot] = []  # the user's own that hold an int or a shape
        self._undo: list[Callable[[], Iterable[Change]]] = []
        self._queue = collections.deque((root, name) for root in roots)
        self.objects: list[object] = []  # Held, so that their ids stay theirs.
        with _compat.disable_torch_function():
            while self._queue:  # breadth first, so that each thing gets its shortest name
                value, name = self._queue.popleft()
                if id(value) not in self.names:
                    self.names[id(value)] = name
                    self.objects.append(value)
                    self._visit(value, name)

    def restore(self) -> list[Change]:
        """Undo what has changed since construction, and list it."""
        return [change for undo in self._undo for change in undo()]

    def _enter(self, value: Any, name: str) -> None:
        if not isinstance(value, ATOMS):
            self._queue.append((value, name))

    def _visit(self, value: Any, name: str) -> None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, (types.MethodType, types.BuiltinMethodType)):
            self._enter(getattr(value, "__func__", None), name)
            self._enter(value.__self__, "self" if isinstance(value, types.MethodType) else name)
        elif isinstance(value, functools.partial):
            self._enter(value.func, name)
            self._enter(value.args, f"{name}.args")
            self._enter(value.keywords, f"{name}.keywords")
        elif isinstance(value, dict):
            self._note_numbers(value, name)
            self._mapping(
                value, lambda key: f"{name}[{repr(key) if isinstance(key, ATOMS) else '...'}]".replace("'", '"')
            )
        elif isinstance(value, weakref.ref):
            self._enter(value(), name)
        elif isinstance(value, (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)):
            self._enter(vars(value)["data"], name)
        elif isinstance(value, (list, tuple, set, frozenset, collections.deque)):
            self._note_numbers(value, name)
            self._sequence(value, name)
        elif isinstance(value, type):
            self._class(value)
        elif not self._opaque(value, name):
            self._object(value, name)

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self._slot(Slot(name, cell, "cell_contents"))
        if _is_installed(code.co_filename):
            return
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1])
        for name, default in (*defaults, *(function.__kwdefaults__ or {}).items()):
            self._enter(default, name)
        used = set(_names(code))
        for name in used & function.__globals__.keys():
            self._slot(Slot(name, function.__globals__, name))
            module = function.__globals__[name]
            if isinstance(module, types.ModuleType) and not _is_installed(_file(module)):
                for attribute in used & vars(module).keys():
                    self._slot(Slot(f"{name}.{attribute}", vars(module), attribute))

    def _class(self, cls: type) -> None:
        if _is_installed(_file(sys.modules.get(cls.__module__))):
            return
        for key, value in list(vars(cls).items()):
            if isinstance(value, (types.FunctionType, staticmethod, classmethod, property)):
                self._enter(getattr(value, "fget", None) or getattr(value, "__func__", value), key)
            elif not key.startswith("_") and not hasattr(value, "__get__"):
                self._slot(Slot(f"{cls.__name__}.{key}", cls, key))
        for base in cls.__bases__:
            self._enter(base, base.__name__)

    def _object(self, value: Any, name: str) -> None:
        package = type(value).__module__
        if isinstance(value, torch.nn.Module):
            for table in _compat.MODULE_TABLES:
                if id(held := vars(value).get(table)) not in self.names and isinstance(held, dict):
                    self.names[id(held)] = name
                    self._mapping(held, lambda key: f"{name}.{key}", held is _compat.buffers_of(value))
        elif (
            isinstance(value, (threading.Thread, types.ModuleType))
            or package.startswith(("torch._", "torch.fx", *_OURS))
            or (
                package.partition(".")[0] in sys.stdlib_module_names
                and not isinstance(value, (types.SimpleNamespace, argparse.Namespace))
            )
        ):
            return  # loggers, locks, files, tracers and lazy imports keep books of their own
        self._enter(type(value), type(value).__name__)
        if isinstance(held := getattr(value, "__dict__", None), dict):
            self._mapping(held, lambda key: f"{name}.{key}")
            if not package.startswith("torch."):
                self.numbers += [Slot(f"{name}.{key}", held, key) for key in held if _is_number(held[key])]
        for cls in type(value).__mro__:
            for key, member in vars(cls).items() if "__slots__" in vars(cls) else ():
                if isinstance(member, types.MemberDescriptorType):
                    self._slot(Slot(f"{name}.{key}", value, key))

    def _note_numbers(self, held: Any, name: str) -> None:
        if type(held) in (list, dict) and len(held) <= _MAX_NUMBERS:
            keys = range(len(held)) if type(held) is list else [key for key in held if isinstance(key, ATOMS)]
            self.numbers += [Slot(f"{name}[{key!r}]", held, key) for key in keys if _is_number(held[key])]

    def _slot(self, slot: Slot) -> None:
        before = slot.get()
        self.holders.add(id(slot.holder))
        self._enter(before, slot.name)
        if _is_number(before):
            self.numbers.append(slot)
        elif _holds_symbolic_float(before):
            self.floats.append(slot)

        def undo() -> Iterator[Change]:
            if not is_same(before, after := slot.get()):
                slot.set(before)
                yield Change(slot.name, before, after, slot)

        self._undo.append(undo)

    def _mapping(self, held: dict[Any, Any], label: Callable[[Any], str], buffers: bool = False) -> None:
        before = dict(dict.items(held))
        self.holders.add(id(held))
        for key, value in before.items() if len(before) <= _MAX_ITEMS else ():
            if not isinstance(value, ATOMS):
                self._enter(value, label(key))
            if type(key) is int:
                self.keys.add(key)
            elif type(key) is not str:
                self._enter(key, label(...))

        def undo() -> list[Change]:
            changes = [
                Change(label(key), old, new, Slot(label(key), held, key, buffers))
                for key in {**before, **dict(dict.items(held))}
                if not is_same(old := before.get(key, MISSING), new := dict.get(held, key, MISSING))
            ]
            for change in changes:
                change.slot.set(change.before)  # type: ignore[union-attr]
            return [change for change in changes if change.slot and change.slot.key not in _compat.MODULE_CACHES]

        self._undo.append(undo)

    def _sequence(self, held: Any, name: str) -> None:
        before = list(held)
        self.holders.add(id(held))
        for position, value in enumerate(before) if len(before) <= _MAX_ITEMS else ():
            self._enter(value, f"{name}[{position}]")

        def undo() -> list[Change]:
            after = list(held)
            if len(after) == len(before) and all(map(is_same, before, after)):
                return []
            contents = Slot(name, held, _CONTENTS)
            contents.set(before)
            if len(after) != len(before) or isinstance(held, set):
                return [Change(name, before, after, contents)]
            changed = [(i, f"{name}[{i}]") for i in range(len(before)) if not is_same(before[i], after[i])]
            return [Change(label, before[i], after[i], Slot(label, held, i)) for i, label in changed]

        if not isinstance(held, (tuple, frozenset)):
            self._undo.append(undo)

    def _opaque(self, value: Any, name: str) -> bool:
        """Watch the things whose state is no Python object: random generators, arrays and iterators."""
        read: Callable[[], Any]
        write: Callable[[Any], Any] | None = None
        if value is random or (isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)):
            read, write = value.getstate, value.setstate
        elif value is np or value is np.random or isinstance(value, np.random.RandomState):
            value = np.random if value is np else value
            read, write = value.get_state, value.set_state
        elif isinstance(value, np.random.Generator):
            read = functools.partial(getattr, value.bit_generator, "state")
            write = functools.partial(setattr, value.bit_generator, "state")
        elif isinstance(value, np.ndarray) and value.size <= _MAX_ITEMS and value.dtype != object:
            read, write = value.copy, functools.partial(np.copyto, value)
        elif isinstance(value, torch.Generator) and value.device.type == "cpu":
            read, write = functools.partial(_state_of, value), functools.partial(_set_state, value)
        elif isinstance(value, types.GeneratorType):
            read = functools.partial(_position, value)
        elif isinstance(value, itertools.count):
            read = value.__repr__
        elif type(value).__module__ == "builtins" and hasattr(value, "__length_hint__"):
            read = value.__length_hint__
        else:
            return False
        before = read()

        def undo() -> Iterator[Change]:
            if _frozen(read()) != _frozen(before):
                if write is not None:
                    write(before)
                yield Change(name, value, value)

        self._undo.append(undo)
        return True


def kept_by_classes(module: torch.nn.Module) -> list[object]:
    """Such as a list of all instances, through which a library may reset other models too."""
    kinds = {kind for layer in module.modules() for kind in type(layer).__mro__}
    return [value for kind in kinds for value in vars(kind).values() if type(value) is list]


def _is_number(value: object) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(type(item) is int for item in value)  # type: ignore[attr-defined]
    return type(value) is int


def _holds_symbolic_float(value: object) -> bool:
    return any(map(_holds_symbolic_float, value)) if isinstance(value, tuple) else type(value) is torch.SymFloat


def _state_of(generator: torch.Generator) -> np.ndarray:
    with _compat.outer_modes_off():  # those of a body around this one
        return generator.get_state().numpy()


def _set_state(generator: torch.Generator, state: np.ndarray) -> None:
    with _compat.outer_modes_off():
        generator.set_state(torch.from_numpy(state))


def _position(generator: Any) -> Any:
    frame = generator.gi_frame
    return frame and (frame.f_lasti, [id(local) for local in frame.f_locals.values()])


def _frozen(state: Any) -> Any:
    return _compat.pytree.tree_map_only(np.ndarray, np.ndarray.tobytes, state)


def is_same(before: Any, after: Any) -> bool:
    by_value = type(before) is type(after) and issubclass(type(before), (*ATOMS, np.generic, types.MethodType))
    return before is after or (by_value and bool(before == after))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _file(module: Any) -> str | None:
    """None for a built-in module. A notebook's code counts as the user's."""
    return getattr(module, "__file__", None) or ("" if getattr(module, "__name__", "") == "__main__" else None)


def _is_installed(filename: str | None) -> bool:
    return filename is None or filename.startswith(_INSTALLED) or is_library(filename)
