"""The ways from a Python object to the values that it holds.

`children` is the one place that knows Python's types. Snapshots, guards and the comparison of layers all walk by it.
"""

from __future__ import annotations

import abc
import array
import collections
import contextvars
import ctypes
import enum
import functools
import gc
import itertools
import logging
import operator
import pathlib
import random
import types
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hopcompat import _compat
from hopcompat._state.origins import Origin, is_users, origin

MISSING: Any = object()
CONTENTS = ...  # the key of a slot that is all the items of a list, a deque or a set
ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, range)
MEMOIZED: type = type(functools.cache(len))
# Their state is memory, which a body can read without changing it.
BUFFERS = (np.ndarray, bytearray, array.array, memoryview, ctypes.Array.__mro__[1])

# The route from a root to a value. A string is an attribute, and a tuple of one is an item.
Path = tuple[Any, ...]

_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_WEAK_TABLES = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__name__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
}
_HAS_PARTS = tuple(_PARTS)
_LOWEST_LEVELS = "({0}.getEffectiveLevel(), {0}.manager.disable)"
# The attributes of these objects are the books of a thread, a process or a file, or caches of a constant.
_HANDLES = frozenset(
    {"threading", "multiprocessing", "concurrent", "asyncio", "queue", "contextlib", "os", "io", "_io"}
)


def show(path: Path) -> str:
    return "".join([f".{step}" if isinstance(step, str) else f"[{step[0]!r}]" for step in path])


def value_at(root: Any, path: Path) -> Any:
    for step in path:
        root = getattr(root, step) if isinstance(step, str) else root[step[0]]
    return root


def assign_at(root: object, path: Path, value: object) -> None:
    if isinstance(path[-1], str):
        setattr(value_at(root, path[:-1]), path[-1], value)
    else:
        value_at(root, path[:-1])[path[-1][0]] = value


@dataclass(eq=False)
class Slot:
    """The end of a path, which can be assigned: an attribute, an item, a global or a closed-over variable."""

    name: str
    holder: Any
    key: Any = None
    is_buffer: bool = False

    @property
    def is_contents(self) -> bool:
        return self.key is CONTENTS and not isinstance(self.holder, dict)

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
        return field(self.holder, self.key)

    def set(self, value: Any) -> None:
        by_item = isinstance(self.holder, (dict, list, collections.deque))
        if self.is_contents:
            self.holder.clear()
            (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(value)
        elif value is not MISSING:
            (operator.setitem if by_item else setattr)(self.holder, self.key, value)
        elif self.get() is not MISSING:
            (operator.delitem if by_item else delattr)(self.holder, self.key)


class Kind(enum.Enum):
    """How an object holds a child, and so what the child's `value` is."""

    PART = enum.auto()  # a value that the object is made of, such as a method's `self`
    FIELD = enum.auto()  # a value in one of the `__slots__`
    CELL = enum.auto()  # the cell of a closed-over variable
    ATTRIBUTES = enum.auto()  # a dict whose keys are attributes
    ITEMS = enum.auto()  # the object itself, a mapping
    ELEMENTS = enum.auto()  # the object itself, a sequence or a set
    MEMO = enum.auto()  # the object itself, a function with a `functools` cache
    STATE = enum.auto()  # the object itself, whose state is no Python object, as an array's or a generator's


class Child(NamedTuple):
    kind: Kind
    value: Any
    code: str = "{}"  # the expression that gives the value, with a blank for the object
    key: str = ""  # the name of the part, field, variable or table


def children(value: Any) -> list[Child]:
    """All that an object holds. Classes and modules have none: they are namespaces, which are read by name."""
    kind = type(value)
    if kind is dict or kind is types.MappingProxyType:
        return [Child(Kind.ITEMS, value)]
    if kind in _SEQUENCES:
        return [Child(Kind.ELEMENTS, value)]
    if kind is types.FunctionType:
        cells = enumerate(zip(value.__code__.co_freevars, value.__closure__ or ()))
        variables = [Child(Kind.CELL, cell, f"{{}}.__closure__[{i}]", name) for i, (name, cell) in cells]
        return [*variables, *_parts(value, ("__defaults__", "__kwdefaults__")), *_attributes(value)]
    if issubclass(kind, Tensor):
        return [] if _compat.is_fake(value) else _attributes(value)
    if issubclass(kind, nn.Module):
        tables = [(name, vars(value).get(name)) for name in _compat.MODULE_TABLES]
        members = [Child(Kind.ATTRIBUTES, t, f"{{}}.__dict__[{name!r}]", name) for name, t in tables if t is not None]
        return [*_attributes(value), *members, *_fields(value)]
    if issubclass(kind, _HAS_PARTS):
        return _parts(value, next(names for base, names in _PARTS.items() if issubclass(kind, base)))
    if issubclass(kind, weakref.ref):
        return [Child(Kind.PART, value(), "{}()")]
    if kind in weakref.ProxyTypes:
        return [Child(Kind.PART, referent(value), "referent({})")]
    if kind is contextvars.ContextVar:
        return [Child(Kind.PART, context_value(value), "context_value({})"), Child(Kind.STATE, value)]
    if issubclass(kind, _WEAK_TABLES):
        return _parts(value, ("data",))
    if issubclass(kind, logging.Logger):
        lowest = Child(Kind.PART, (value.getEffectiveLevel(), value.manager.disable), _LOWEST_LEVELS)
        return [*_parts(value, ("name", "level", "disabled")), lowest]
    if kind is MEMOIZED:
        return [Child(Kind.MEMO, value), *_parts(value, ("__wrapped__",))]
    if issubclass(kind, np.ndarray) and value.dtype == object:
        return [Child(Kind.PART, (value.shape, *value.flat), "({0}.shape, *{0}.flat)")]
    if _state_reader(kind) is not None:
        return [Child(Kind.STATE, value)]
    if issubclass(kind, (type, types.ModuleType)) or _is_sealed(kind):
        return []
    contents = Kind.ITEMS if issubclass(kind, dict) else Kind.ELEMENTS if issubclass(kind, _SEQUENCES) else None
    return [*([Child(contents, value)] if contents else []), *_attributes(value), *_fields(value)]


def _is_sealed(kind: type) -> bool:
    module = str(kind.__module__)
    if origin(module) is Origin.STANDARD:
        return module.partition(".")[0] in _HANDLES or issubclass(kind, pathlib.PurePath)
    return origin(module) is Origin.SEALED


def _parts(value: object, names: tuple[str, ...]) -> list[Child]:
    return [Child(Kind.PART, getattr(value, name), f"{{}}.{name}", name) for name in names]


def _attributes(value: object) -> list[Child]:
    held = getattr(value, "__dict__", None)
    return [Child(Kind.ATTRIBUTES, held, "{}.__dict__")] if isinstance(held, dict) else []


def _fields(value: object) -> list[Child]:
    members = [member for owner in type(value).__mro__ if "__slots__" in vars(owner) for member in vars(owner).values()]
    names = [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]
    return [Child(Kind.FIELD, field(value, name), f"field({{}}, {name!r})", name) for name in names]


def context_value(variable: contextvars.ContextVar[object]) -> object:
    try:
        return variable.get()
    except LookupError:
        return None


def referent(proxy: object) -> object:
    """A weak proxy hands out the bound methods of its object."""
    try:
        return getattr(proxy.__repr__, "__self__", None)
    except ReferenceError:
        return None


def field(holder: object, name: str) -> object:
    try:
        return getattr(holder, name)
    except (AttributeError, ValueError):  # An empty cell raises ValueError.
        return MISSING


def is_read_whole(kind: type) -> bool:
    """Whether code that is not the user's reads an instance's attributes, so that no name in a body tells which."""
    if kind is types.FunctionType or issubclass(kind, Tensor):
        return False
    bases = [origin(str(base.__module__)) for base in kind.__mro__[:-1] if base is not abc.ABC]
    return kind in _compat.pytree.SUPPORTED_NODES or not is_users(kind.__module__) or Origin.STANDARD in bases


def is_same(before: Any, after: Any) -> bool:
    by_value = type(before) is type(after) and issubclass(type(before), (*ATOMS, np.generic, types.MethodType))
    return before is after or (by_value and bool(before == after))


# The caches of `functools`, which only the garbage collector can look into


def memo_table(function: object) -> dict[Hashable, object]:
    return [held for held in gc.get_referents(function) if type(held) is dict and held is not vars(function)][-1]


def memo_entries(function: Any) -> dict[Hashable, object]:
    """The results that the function has kept, by their keys."""
    table = memo_table(function)
    if function.cache_info().maxsize is None:
        return dict(table)
    # A bounded cache holds links. The collector lists each link's key, and then its result.
    entries, keys, held = {}, set(map(id, table)), iter(gc.get_referents(function))
    for key in held:
        if id(key) in keys:
            entries[key] = next(held)
    return entries


# State that is no Python object


def state_of(value: object) -> object:
    """A copy of the state of a `Kind.STATE` child. It compares with `==`."""
    read = _state_reader(type(value))
    assert read is not None
    return read(value)


def set_state(value: Any, state: Any) -> None:
    """An iterator cannot be put back, and stays where it is."""
    if isinstance(value, random.Random):
        value.setstate(state)
    elif isinstance(value, np.random.RandomState):
        value.set_state(_thawed(state))
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = _thawed(state)
    elif isinstance(value, np.ndarray):
        np.copyto(value, _thawed(state))
    elif isinstance(value, (bytearray, array.array)):
        value[:] = state
    elif isinstance(value, BUFFERS):
        memoryview(value).cast("B")[:] = state  # type: ignore[arg-type]
    elif isinstance(value, contextvars.ContextVar):
        value.set(state.value)
    elif isinstance(value, torch.Generator):
        with _compat.outer_modes_off():
            value.set_state(torch.from_numpy(_thawed(state)))


@dataclass
class _Bytes:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    data: bytes


@dataclass(eq=False)
class _Held:
    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Held) and is_same(self.value, other.value)


def _memory(buffer: Any) -> bytes | None:
    try:
        return memoryview(buffer).tobytes()
    except ValueError:  # It has been released.
        return None


def _frozen(state: object) -> object:
    if isinstance(state, dict):
        return {key: _frozen(item) for key, item in state.items()}
    return _Bytes(state.shape, state.dtype, state.tobytes()) if isinstance(state, np.ndarray) else state


def _thawed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _thawed(item) for key, item in state.items()}
    return np.frombuffer(state.data, state.dtype).reshape(state.shape).copy() if isinstance(state, _Bytes) else state


def _torch_state(generator: torch.Generator) -> object:
    with _compat.outer_modes_off():  # those of a body around this one
        return _frozen(generator.get_state().numpy()) if generator.device.type == "cpu" else None


def _position(generator: Any) -> object:
    frame = generator.gi_frame
    return frame and (frame.f_lasti, [id(local) for local in frame.f_locals.values()])


def _progress(iterator: object) -> object:
    """Where an iterator of the standard library stands, and those that it draws from, as `zip` does."""
    if hasattr(iterator, "__length_hint__"):
        return operator.length_hint(iterator)
    held = [item for part in gc.get_referents(iterator) for item in (part if type(part) is tuple else [part])]
    inner = [item for item in held if hasattr(type(item), "__next__") and _state_reader(type(item))]
    return [*map(state_of, inner)]


_READERS: dict[type, Callable[[Any], object]] = {
    np.ndarray: _frozen,
    bytearray: lambda value: value[:],
    array.array: lambda value: value[:],
    **dict.fromkeys(BUFFERS[3:], _memory),
    contextvars.ContextVar: lambda value: _Held(context_value(value)),
    random.SystemRandom: lambda _: None,
    random.Random: random.Random.getstate,
    np.random.RandomState: lambda value: _frozen(value.get_state(legacy=False)),
    np.random.Generator: lambda value: _frozen(value.bit_generator.state),
    torch.Generator: _torch_state,
    types.GeneratorType: _position,
    itertools.count: repr,
}


def _state_reader(kind: type) -> Callable[[Any], object] | None:
    for base in kind.__mro__:
        if base in _READERS:
            return _READERS[base]
    return _progress if kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__") else None
