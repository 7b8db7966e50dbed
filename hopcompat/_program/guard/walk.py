"""Follows every path by which a traced body may have read a Python object, and writes a check for what is there."""

from __future__ import annotations

import array
import collections
import contextvars
import enum
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from hopcompat import _compat
from hopcompat._capture.forms import Form
from hopcompat._program.guard import comparisons
from hopcompat._program.guard.comparisons import is_value
from hopcompat._program.guard.footprint import Footprint, is_machinery, is_standard
from hopcompat._program.guard.source import Source
from hopcompat._program.guard.tensors import Tensors
from hopcompat._program.sizes import Sizes

_BY_EQUALITY = (int, float, complex, str, bytes, enum.Enum, type, types.ModuleType)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque, types.MappingProxyType, np.ndarray)
# Of the standard library, only these keep a user's values in their attributes.
_HOLDERS = frozenset({"types", "argparse", "collections", "weakref", "functools", "_thread"})
_OURS = ("hopcompat._context", "hopcompat._program", "hopcompat._roll.sites")
_TRACERS = ("torch._", "torch.fx", "torch.utils._", "sympy", *_OURS)
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", *_compat.MODULE_TABLES}
_ROOT = "an argument"


class Walk:
    def __init__(self, source: Source, tensors: Tensors, footprint: Footprint, sizes: Sizes, everything: bool) -> None:
        """Without `everything`, an attribute of the user's counts only if some code that ran names it."""
        self._source, self._tensors, self._footprint, self._everything = source, tensors, footprint, everything
        self._numbers = {slot.place: value for slot, value in sizes.numbers.items()}
        self._members: set[tuple[int, str | None]] = set()  # of the classes and namespaces that were checked
        self._queue: collections.deque[tuple[str, object, str]] = collections.deque()

    def run(self, given: tuple[object, ...]) -> None:
        source = self._source
        source.require(f"modes() == {source.constant(comparisons.modes())}", "the grad mode, autocast or a setting")
        self._child("given", given, _ROOT)
        for namespace, names in self._footprint.globals:
            self._namespace(namespace, names, "")
        for module in sorted(self._footprint.imports & sys.modules.keys()):
            self._child(source.constant(sys.modules[module]), sys.modules[module], module)
        while self._queue:  # breadth first, so that each thing gets its shortest name
            self._visit(*self._queue.popleft())

    def _child(self, code: str, value: object, name: str, holder: object = None, key: object = None) -> None:
        if (id(holder), key) in self._tensors.counted:
            self._counted(code, *self._tensors.counted[id(holder), key], name)
            return
        opened = self._numbers.get((id(holder), key))
        if opened is None:
            self._queue.append((code, value, name))
            return
        numbers = (
            {f"{code}[{i}]": size for i, size in enumerate(opened)} if isinstance(opened, tuple) else {code: opened}
        )
        if isinstance(opened, tuple):
            kind = self._source.constant(type(value))
            self._source.require(f"type({code}) is {kind} and len({code}) == {len(opened)}", f"`{name}`")
        for item, size in numbers.items():
            self._source.require(f"type({item}) is int", f"`{name}`")
            self._source.require_size(item, size, f"`{name}`")

    def _counted(self, code: str, form: Form, operands: list[Tensor], name: str) -> None:
        """A number that is carried may have any value."""
        device = next(tensor.device for tensor, leaf in zip(operands, form.changing) if isinstance(leaf, type))
        tensors = self._source.keep(
            f"{self._source.constant(form)}.tensors({code}, {self._source.constant(device)})", f"`{name}`"
        )
        self._queue.extend((f"{tensors}[{position}]", tensor, name) for position, tensor in enumerate(operands))

    def _visit(self, code: str, value: Any, name: str) -> None:
        source, label = self._source, f"`{name}`"
        # The tuples of a request are made anew for each call, so their items are quicker to compare.
        if (is_value(value) and not (name == _ROOT and type(value) is tuple)) or isinstance(value, _BY_EQUALITY):
            source.require_equal(code, value, label)
            if isinstance(value, type):
                self._class(value)
            elif isinstance(value, types.ModuleType) and not is_machinery(value.__name__):
                self._namespace(vars(value), self._footprint.names, f"{name}.")
            return
        has_no_identity = type(value) in (tuple, types.MethodType, types.BuiltinMethodType)
        if (variable := source.keep(code, label) if has_no_identity else source.load(code, value, label)) is None:
            return
        source.require(f"type({variable}) is {source.constant(type(value))}", label)
        if isinstance(value, Tensor):
            self._tensor(variable, value, name)
        elif isinstance(value, types.FunctionType):
            self._function(variable, value, name)
        elif isinstance(value, (np.ndarray, bytearray, array.array)) and np.asarray(value).dtype != object:
            source.require_equal(f"contents({variable})", comparisons.contents(value), label)
        elif parts := _parts(value):
            for suffix, part in parts.items():
                self._child(variable + suffix, part, name)
        elif isinstance(value, _CONTAINERS):
            self._container(variable, value, name)
            self._object(variable, value, name)
        elif self._object(variable, value, name):
            source.keep_distinct(variable)
        else:
            source.require_equal(variable, value, label)

    # What is the same object in every call

    def _is_new(self, holder: object, key: str | None = None) -> bool:
        count = len(self._members)
        self._members.add((id(holder), key))
        return len(self._members) > count

    def _namespace(self, namespace: dict[str, object], names: Iterable[str], prefix: str) -> None:
        is_torch = is_machinery(str(namespace.get("__name__")))
        for key in sorted(namespace.keys() & set(names)):
            # Of torch's own globals, only the tables of hooks change.
            if (not is_torch or key.startswith("_global")) and self._is_new(namespace, key):
                self._child(f"{self._source.fixed(namespace)}[{key!r}]", namespace[key], prefix + key, namespace, key)

    def _class(self, kind: type) -> None:
        source = self._source
        for owner in kind.__mro__:
            is_users = not is_machinery(owner.__module__)
            if not (is_users or issubclass(owner, nn.Module)) or not self._is_new(owner):
                continue
            source.fixed(owner)
            variable = source.constant(members := vars(owner))
            for key, member in list(members.items()):
                code, name = f"{variable}[{key!r}]", f"{owner.__name__}.{key}"
                is_named = key in self._footprint.names or (self._everything and not key.startswith("_"))
                has_run = any(map(self._footprint.ran, [member, *_parts(member).values()]))
                if is_users and (has_run or (is_named and not key.startswith("__"))):
                    self._child(code, member, name, owner, key)
                elif has_run:
                    source.require_equal(code, member, f"`{name}`")
            if is_users:
                self._require_no_new_name(variable, members, f"the class `{owner.__name__}`")

    # Objects

    def _tensor(self, variable: str, tensor: Tensor, name: str) -> None:
        self._tensors.require_alike(variable, tensor, name)
        if not self._footprint.names.isdisjoint(vars(tensor)):
            self._attributes(f"{variable}.__dict__", vars(tensor), name, self._footprint.names.__contains__)
        if self._footprint.reads_grad and tensor.is_leaf:
            self._child(f"{variable}.grad", tensor.grad, f"{name}.grad")

    def _function(self, variable: str, function: types.FunctionType, name: str) -> None:
        source = self._source
        source.require(f"{variable}.__code__ is {source.constant(function.__code__)}", f"`{name}`")
        if vars(function):
            self._attributes(f"{variable}.__dict__", vars(function), name, self._footprint.names.__contains__)
        if not self._footprint.ran(function):
            return
        source.require(f"{variable}.__globals__ is {source.constant(function.__globals__)}", f"`{name}`")
        for position, (inner, cell) in enumerate(zip(function.__code__.co_freevars, function.__closure__ or ())):
            if held := source.load(f"{variable}.__closure__[{position}]", cell, f"`{inner}`"):
                source.keep_distinct(held)
                try:
                    self._child(f"{held}.cell_contents", cell.cell_contents, inner, cell, "cell_contents")
                except ValueError:
                    source.require_equal(held, types.CellType(), f"`{inner}`")
        for attribute in ("__defaults__", "__kwdefaults__"):
            self._child(f"{variable}.{attribute}", getattr(function, attribute), f"{name}.{attribute}")

    def _container(self, variable: str, value: Any, name: str) -> None:
        source, items = self._source, comparisons.items(value)
        if items and not isinstance(value, tuple):
            source.keep_distinct(variable)
        if not items and type(value) is not np.ndarray:
            source.require(f"not len({variable})", f"`{name}`")
            return
        has_symbols = any(holder == id(value) for holder, _ in (*self._numbers, *self._tensors.counted))
        if all(map(is_value, items)) and (name != _ROOT or len(items) > 8) and not has_symbols:
            source.require_equal(source.keep(f"items({variable})", f"`{name}`"), items, f"`{name}`")
            return
        flat = variable if type(value) in (list, tuple) else source.keep(f"items({variable})", f"`{name}`")
        source.require(f"len({flat}) == {len(items)}", f"the length of `{name}`")
        keys = items[: len(items) // 2] * 2 if isinstance(value, Mapping) else range(len(items))
        for position, (key, item) in enumerate(zip(keys, items)):
            label = f"{name}[{key!r}]" if is_value(key) and name != _ROOT else name
            is_key = isinstance(value, Mapping) and position < len(items) // 2
            self._child(f"{flat}[{position}]", item, label, None if is_key else value, key)

    def _object(self, variable: str, value: object, name: str) -> bool:
        """Returns whether it has attributes to look into."""
        kind, is_module = type(value), isinstance(value, nn.Module)
        package = kind.__module__
        is_foreign = is_standard(package) and package not in _HOLDERS
        if not is_module and (is_foreign or package.startswith(_TRACERS)):
            return False
        self._class(kind)
        # These are read by code that leaves no footprint.
        whole = self._everything or is_machinery(package) or kind in _compat.pytree.SUPPORTED_NODES

        def is_read(key: str) -> bool:
            if is_module and (key in _compat.MODULE_CACHES or key in _compat.MODULE_TABLES):
                return False
            return key in self._footprint.names or (whole and not (is_module and key in _BOOKKEEPING))

        members = [member for owner in kind.__mro__ if "__slots__" in vars(owner) for member in vars(owner).values()]
        slots = [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]
        for key in filter(is_read, slots):
            self._child(f"getattr({variable}, {key!r}, None)", getattr(value, key, None), f"{name}.{key}", value, key)
        if not isinstance(held := getattr(value, "__dict__", None), dict):
            return bool(slots)
        attributes = self._attributes(f"{variable}.__dict__", held, name, is_read, whole)
        for table in _compat.MODULE_TABLES if is_module and attributes else ():
            code = f"{attributes}[{table!r}]"
            if not whole and table == _compat.MODULE_TABLES[2] and not hasattr(kind, "__iter__"):
                self._attributes(code, held[table], name, is_read)
            elif not held[table]:
                self._source.require(f"not {code}", f"the members of `{name}`")
            elif inner := self._members_of(code, held[table], name, lambda key: True):
                self._source.require(f"[*{inner}] == {list(held[table])}", f"the members of `{name}`")
        return True

    def _attributes(
        self, code: str, held: dict[str, object], name: str, is_read: Callable[[str], bool], whole: bool = False
    ) -> str | None:
        """With `whole` any new attribute makes a difference, and without it one that the body names."""
        variable, label = self._members_of(code, held, name, is_read), f"the attributes of `{name}`"
        if variable and whole:
            self._source.require(f"len({variable}) == {len(held)}", label)
        elif variable:
            self._require_no_new_name(variable, held, label)
        return variable

    def _members_of(self, code: str, held: dict[str, object], name: str, is_read: Callable[[str], bool]) -> str | None:
        variable = self._source.load(code, held, f"the attributes of `{name}`")
        for key in filter(is_read, held) if variable else ():
            if key in _BOOKKEEPING and not held[key]:
                self._source.require(f"not {variable}[{key!r}]", f"`{name}.{key}`")
            else:
                self._child(f"{variable}[{key!r}]", held[key], f"{name}.{key}", held, key)
        return variable

    def _require_no_new_name(self, variable: str, members: Mapping[str, object], label: str) -> None:
        absent = frozenset(name for name in self._footprint.names - members.keys() if not name.startswith("__"))
        self._source.require(f"{self._source.constant(absent)}.isdisjoint({variable})", label)


def _parts(value: object) -> dict[str, object]:
    """What a callable or a reference is made of, by the code that gets each part."""
    attributes: tuple[str, ...] = ()
    if isinstance(value, weakref.ref):
        return {"()": value()}
    if isinstance(value, contextvars.ContextVar):
        return {".get(None)": value.get(None)}
    if isinstance(value, types.MethodType):
        attributes = ("__func__", "__self__")
    elif isinstance(value, (types.BuiltinMethodType, types.MethodWrapperType)):
        attributes = ("__name__", "__self__")
    elif isinstance(value, (staticmethod, classmethod)):
        attributes = ("__func__",)
    elif isinstance(value, property):
        attributes = ("fget", "fset")
    elif isinstance(value, functools.partial):
        attributes = ("func", "args", "keywords")
    return {f".{attribute}": getattr(value, attribute) for attribute in attributes}
