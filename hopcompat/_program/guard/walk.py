"""Follows every path by which a traced body may have read a Python object, and writes a check for what is there."""

from __future__ import annotations

import builtins
import collections
import enum
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hopcompat import _compat
from hopcompat._compat.distributed import world
from hopcompat._ir.records import counter_device
from hopcompat._program.guard import comparisons
from hopcompat._program.guard.comparisons import is_value
from hopcompat._program.guard.differences import SETTING, Shown, kept
from hopcompat._program.guard.source import Source, Unguardable
from hopcompat._program.guard.tensors import Tensors
from hopcompat._program.sizes import Sizes
from hopcompat._state import paths
from hopcompat._state.footprint import Footprint, Namespace
from hopcompat._state.origins import is_users
from hopcompat._state.paths import MISSING, Child, Kind
from hopcompat._state.types import NUMBER, Type

_BY_EQUALITY = (int, float, complex, str, bytes, enum.Enum, type, types.ModuleType)
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", *_compat.MODULE_TABLES}
_ROOT = "an argument"
# Settings that no operator depends on, so that they count only for a body that asks for them
_GETTERS = (torch.get_num_threads, torch.get_num_interop_threads, torch.is_anomaly_enabled)


class Walk:
    def __init__(self, source: Source, tensors: Tensors, footprint: Footprint, sizes: Sizes, everything: bool) -> None:
        """Without `everything`, an attribute of the user's counts only if some code that ran names it."""
        self._source, self._tensors, self._footprint, self._everything = source, tensors, footprint, everything
        self._uses, self._names = footprint.uses, footprint.uses.names
        self._no_names = source.constant(self._absent({}))
        self._numbers = {slot.place: value for slot, value in sizes.numbers.items()}
        self._members: set[tuple[int, str | None]] = set()  # of the classes and namespaces that were checked
        self._partial: set[int] = set()  # the containers of which only some entries were checked
        self.floats: set[tuple[int, object]] = set()  # the places of those that must keep their values
        self._keys: list[object] = []
        self._queue: collections.deque[tuple[str, object, str, str | None]] = collections.deque()

    def run(self, given: tuple[object, ...]) -> None:
        source = self._source
        for read, name in (_compat.settings, SETTING), (world, "the rank and the number of processes"):
            code = f"{source.constant(read)}()"
            source.require(f"{code} == {source.constant(read())}", name, (read(), code))
        for key in self._footprint.environment:
            code = "environment()" if key is None else f"environment({source.constant(key)})"
            source.require(f"{code} == {source.constant(comparisons.environment(key))}", f"`os.environ[{key!r}]`")
        self._child("given", given, _ROOT)
        for namespace, names in self._footprint.globals:
            self._namespace(namespace, names, "")
        for module in sorted(self._uses.imports & sys.modules.keys()):
            self._child(source.constant(sys.modules[module]), sys.modules[module], module)
        while self._queue:  # breadth first, so that each thing gets its shortest name
            self._visit(*self._queue.popleft())
        for number in _ints([*self._keys, *(key for _, key in self._tensors.places)]):
            source.require_id(number)

    def _child(
        self, code: str, value: object, name: str, holder: object = None, key: object = None, via: str | None = None
    ) -> None:
        """`via` is the name by which the body's code takes this step, if it can take it in no other way."""
        if (id(holder), key) in self._tensors.counted:
            self._counted(code, *self._tensors.counted[id(holder), key], name)
            return
        if type(value) is float:
            self.floats.add((id(holder), key))
        opened = self._numbers.get((id(holder), key))
        if opened is None:
            self._queue.append((code, value, name, via))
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

    def _counted(self, code: str, held: Type, operands: list[Tensor], name: str) -> None:
        """A number that is carried may have any value."""
        device = counter_device([tensor for tensor, kind in zip(operands, held.form.kinds) if kind == NUMBER])
        tensors = self._source.keep(
            f"{self._source.constant(held)}.tensors({code}, {self._source.constant(device)})", f"`{name}`"
        )
        self._queue.extend((f"{tensors}[{position}]", tensor, name, None) for position, tensor in enumerate(operands))

    def _visit(self, code: str, value: Any, name: str, via: str | None) -> None:
        source, label = self._source, f"`{name}`"
        # The tuples of a request are made anew for each call, so their items are quicker to compare.
        if (is_value(value) and not (name == _ROOT and type(value) is tuple)) or isinstance(value, _BY_EQUALITY):
            source.require_equal(code, value, label)
            if isinstance(value, type):
                self._class(value)
            elif isinstance(value, types.ModuleType):
                self._module(value, name, via)
            elif isinstance(value, enum.Enum) and self._is_new(value):
                self._members_of(f"{source.constant(value)}.__dict__", vars(value), name, self._names.__contains__)
            return
        if isinstance(value, (operator.attrgetter, operator.methodcaller)) and not self._everything:
            raise Unguardable("its body reads an attribute that it does not name")
        has_no_identity = type(value) in (tuple, types.MethodType, types.BuiltinMethodType)
        if (variable := source.keep(code, label) if has_no_identity else source.load(code, value, label)) is None:
            if id(value) in self._partial:
                self._container(str(source.variable(value)), value, name, via)
            return
        source.require(f"type({variable}) is {source.constant(type(value))}", label, (kept(value), variable))
        self._class(type(value))
        children = paths.children(value)
        self._descriptors(variable, value, name, has_others=bool(children))
        if isinstance(value, Tensor):
            self._tensor(variable, value, name)
        elif isinstance(value, types.FunctionType):
            source.require(f"{variable}.__code__ is {source.constant(value.__code__)}", label)
            if not self._footprint.ran(value):
                children = [child for child in children if child.kind is Kind.ATTRIBUTES]
            else:
                source.require(f"{variable}.__globals__ is {source.constant(value.__globals__)}", label)
        elif not children or (children[0].kind is Kind.STATE and not isinstance(value, paths.BUFFERS)):
            source.require_equal(variable, value, label)
            return
        elif any(child.kind in (Kind.ATTRIBUTES, Kind.FIELD) for child in children):
            source.keep_distinct(variable)
        for child in children:
            self._held(child.code.format(variable), value, child, name, via)

    def _held(self, code: str, owner: Any, child: Child, name: str, via: str | None) -> None:
        kind, value, _, key = child
        if kind is Kind.PART:
            self._child(code, value, f"{name}.{key}" if key.endswith("defaults__") else name)
        elif kind is Kind.CELL:
            self._cell(code, value, key, is_users(owner.__globals__.get("__name__")))
        elif kind is Kind.FIELD:
            if key in self._names or self._is_whole(owner):
                self._child(code, value, f"{name}.{key}", owner, key)
        elif kind is Kind.ATTRIBUTES:
            if key:
                self._table(f"{self._source.variable(vars(owner))}[{key!r}]", owner, value, name)
            else:
                self._attributes(code, owner, value, name)
        elif kind is Kind.MEMO:
            self._memo(code, value, name)
        elif kind is not Kind.STATE:
            self._container(code, value, name, via)
        elif isinstance(value, paths.BUFFERS):
            self._source.require(f"state_of({code}) == {self._source.constant(paths.state_of(value))}", f"`{name}`")

    # What is the same object in every call

    def _is_new(self, holder: object, key: str | None = None) -> bool:
        count = len(self._members)
        self._members.add((id(holder), key))
        return len(self._members) > count

    def _namespace(self, namespace: Namespace, names: Collection[str], prefix: str) -> None:
        source, is_torchs = self._source, not is_users(namespace.get("__name__"))
        for key in sorted(namespace.keys() & names):
            # Of the globals of torch's layers, only a few ever change.
            if is_torchs and isinstance(namespace[key], types.ModuleType):
                self._module(namespace[key], key, key)
            elif is_torchs and _compat.is_table_of_hooks(key) and not namespace[key]:
                source.require(f"not {source.fixed(namespace)}[{key!r}]", f"`{key}`")
            elif (not is_torchs or _compat.is_layer_setting(key)) and self._is_new(namespace, key):
                self._child(f"{source.fixed(namespace)}[{key!r}]", namespace[key], prefix + key, namespace, key, key)
        absent = [key for key in names if key not in namespace and not is_torchs and self._is_new(namespace, key)]
        for key in [key for key in absent if is_value(vars(builtins).get(key, MISSING))]:
            self._child(f"{source.fixed(vars(builtins))}[{key!r}]", vars(builtins)[key], key)
        if absent := [key for key in absent if not key.startswith("__")]:
            keys = f"{source.fixed(namespace)}.keys()"
            source.require(
                f"{keys}.isdisjoint({source.constant(absent)})", f"the globals of `{namespace.get('__name__')}`"
            )

    def _module(self, module: types.ModuleType, name: str, via: str | None) -> None:
        source, namespace = self._source, vars(module)
        attributes = self._uses.attributes.get(via or name, set())
        escapes = via is None or via in self._uses.escapes or "__dict__" in attributes
        if is_users(namespace.get("__name__")):
            if escapes and self._uses.is_reflective and name not in self._uses.imports and self._is_new(namespace):
                source.require(f"len({source.fixed(namespace)}) == {len(namespace)}", f"the attributes of `{name}`")
                self._namespace(namespace, [key for key in namespace if not key.startswith("__")], f"{name}.")
            self._namespace(namespace, self._names if escapes else attributes, f"{name}.")
            return
        # A function may be swapped even in torch's own namespace.
        for key in sorted(attributes & namespace.keys()):
            code, member = f"{source.fixed(namespace)}[{key!r}]", namespace[key]
            if not self._is_new(namespace, key):
                continue
            if isinstance(member, types.ModuleType):
                self._module(member, key, key)
            elif is_value(member) or type(member) is list or _is_users_function(member):
                self._child(code, member, f"{name}.{key}")
            elif callable(member):
                source.require(f"{code} is {source.constant(member)}", f"`{name}.{key}`")
                if member in _GETTERS:
                    source.require(f"{code}() == {member()}", f"`{name}.{key}()`")

    def _class(self, kind: type) -> None:
        source = self._source
        for owner in (*kind.__mro__, *type(kind).__mro__):  # type: ignore[misc]
            is_own = is_users(owner.__module__)
            if not (is_own or issubclass(owner, nn.Module)) or not self._is_new(owner):
                continue
            source.fixed(owner)
            variable = source.constant(members := vars(owner))
            for key, member in list(members.items()):
                code, name = f"{variable}[{key!r}]", f"{owner.__name__}.{key}"
                is_named = key in self._names or (self._everything and (not key.startswith("_") or is_value(member)))
                has_run = any(map(self._footprint.ran, [member, *_functions_in(member)]))
                if is_own and (has_run or (is_named and not key.startswith("__"))):
                    self._child(code, member, name, owner, key, key)
                elif has_run:
                    source.require_equal(code, member, f"`{name}`")
            if is_own:
                self._require_no_new_name(variable, members, f"the class `{owner.__name__}`")

    # Objects

    def _tensor(self, variable: str, tensor: Tensor, name: str) -> None:
        self._tensors.require_alike(variable, tensor, self._tensors.name_of(tensor) or name if name == _ROOT else name)
        if self._tensors.reads_grad and tensor.is_leaf:
            self._child(f"{variable}.grad", tensor.grad, f"{name}.grad")

    def _cell(self, code: str, cell: types.CellType, name: str, is_named: bool) -> None:
        if held := self._source.load(code, cell, f"`{name}`"):
            self._source.keep_distinct(held)
            if (value := paths.field(cell, "cell_contents")) is MISSING:
                self._source.require(f"{held} == {self._source.constant(types.CellType())}", f"`{name}`")
            else:
                self._child(f"{held}.cell_contents", value, name, cell, "cell_contents", name if is_named else None)

    def _descriptors(self, variable: str, value: object, name: str, has_others: bool) -> None:
        """An extension's object shows its state through these. A property runs Python, unless nothing else does."""
        kinds = (types.GetSetDescriptorType, types.MemberDescriptorType, *([] if has_others else [property]))
        for members in [vars(owner) for owner in type(value).__mro__ if is_users(owner.__module__)]:
            for key in sorted(self._names & members.keys()) if "__slots__" not in members else ():
                if isinstance(members[key], kinds) and not key.startswith("__"):
                    self._child(f"field({variable}, {key!r})", paths.field(value, key), f"{name}.{key}")

    def _memo(self, variable: str, function: object, name: str) -> None:
        """A hit leaves no footprint, so all that the cache holds now counts. What it gains later does not."""
        if entries := paths.memo_entries(function):
            found = self._source.keep(f"memo_entries({variable})", f"the cache of `{name}`")
            for key, result in entries.items():
                self._keys += map(id, key if isinstance(key, (tuple, list)) else [key])
                self._child(f"{found}[{self._source.constant(key)}]", result, f"{name}()")

    def _container(self, variable: str, value: Any, name: str, via: str | None) -> None:
        source = self._source
        if len(value) and not isinstance(value, tuple):
            source.keep_distinct(variable)
        keys = None if via is None or self._everything or via in self._uses.stores else self._uses.entries_of(via)
        if keys is not None and (type(value) is dict or (type(value) is list and all(type(k) is int for k in keys))):
            self._entries(variable, value, name, keys)
            return
        self._partial.discard(id(value))
        if not (items := comparisons.items(value)):
            source.require(f"not len({variable})", f"the length of `{name}`", (0, f"len({variable})"))
            return
        self._keys += items[: len(items) // 2] if isinstance(value, Mapping) else ()
        has_symbols = any(holder == id(value) for holder, _ in (*self._numbers, *self._tensors.counted))
        if all(map(is_value, items)) and (name != _ROOT or len(items) > 8) and not has_symbols:
            self._values(variable, value, items, f"`{name}`")
            return
        flat = variable if type(value) in (list, tuple) else source.keep(f"items({variable})", f"`{name}`")
        source.require(f"len({flat}) == {len(items)}", f"the length of `{name}`", (len(value), f"len({variable})"))
        labels = items[: len(items) // 2] * 2 if isinstance(value, Mapping) else range(len(items))
        for position, (key, item) in enumerate(zip(labels, items)):
            label = f"{name}[{key!r}]" if is_value(key) and name != _ROOT else name
            is_key = isinstance(value, Mapping) and position < len(items) // 2
            self._child(f"{flat}[{position}]", item, label, None if is_key else value, key)

    def _values(self, variable: str, value: Any, items: tuple[object, ...], label: str) -> None:
        """A container of plain values. Python can tell at once that a dict is as it was, however large it is."""
        source = self._source
        if type(value) in (dict, list):
            pairs = value.items() if type(value) is dict else enumerate(value)
            self.floats.update((id(value), key) for key, item in pairs if type(item) is float)
        if type(value) is dict:
            is_as_it_was = f"{source.constant(_compat.dict_version)}({variable}) == {_compat.dict_version(value)}"
        else:
            is_as_it_was = (
                "False" if isinstance(value, Mapping) else f"holds_only({variable}, {source.constant(items)})"
            )
        with source.unless(is_as_it_was, label):
            source.require_equal(source.keep(f"items({variable})", label), items, label)

    def _entries(self, variable: str, value: dict[Any, Any] | list[Any], name: str, keys: Iterable[Any]) -> None:
        """Those that the code reads by a constant key, or their absence."""
        source, is_dict = self._source, isinstance(value, dict)
        self._partial.add(id(value))
        for key in sorted(keys, key=repr):
            label, constant = f"{name}[{key!r}]", source.constant(key)
            if is_dict and key not in value:
                source.require(f"{constant} not in {variable}", f"`{label}`")
            elif is_dict or -len(value) <= key < len(value):
                place = key if is_dict else key % len(value)
                self._child(f"{variable}[{constant}]", value[key], label, value, place)
                if place != key and (id(value), place) in self._tensors.places:
                    source.require(f"len({variable}) == {len(value)}", f"the length of `{name}`")
            else:
                source.require(f"len({variable}) == {len(value)}", f"the length of `{name}`")

    def _is_whole(self, value: object) -> bool:
        return self._everything or id(value) in self._footprint.opened or paths.is_read_whole(type(value))

    def _attributes(self, code: str, owner: object, held: Namespace, name: str) -> None:
        """If any attribute may be read, a new one makes a difference. Otherwise only one that the body names does."""
        whole, is_module, label = self._is_whole(owner), isinstance(owner, nn.Module), f"the attributes of `{name}`"
        is_tagged = isinstance(owner, (Tensor, types.FunctionType))  # Torch and Python leave private notes on these.
        if is_tagged and not held:
            if isinstance(owner, Tensor) or _is_users_function(owner):
                absent = "not public({})" if whole else f"{self._no_names}.isdisjoint({{}})"
                self._source.require(f"not {code} or {absent.format(code)}", label)
            return

        def is_read(key: str) -> bool:
            if is_module and (key in _compat.MODULE_CACHES or key in _compat.MODULE_TABLES):
                return False
            is_note = (is_module and key in _BOOKKEEPING) or (is_tagged and key.startswith("_"))
            return key in self._names or (whole and not is_note)

        if not (variable := self._members_of(code, held, name, is_read, by_name=not whole)):
            return
        if whole and not is_tagged:
            self._source.require(f"len({variable}) == {len(held)}", label)
            return
        self._require_no_new_name(variable, held, label)
        if whole:
            self._source.require(f"public({variable}) == {comparisons.public(held)}", label)

    def _table(self, code: str, module: nn.Module, held: Namespace, name: str) -> None:
        """A module's parameters, buffers or submodules."""
        label, is_sequence = f"the members of `{name}`", hasattr(type(module), "__iter__")
        if held is _compat.submodules_of(module) and not is_sequence and not self._is_whole(module):
            if variable := self._members_of(code, held, name, self._names.__contains__):
                self._require_no_new_name(variable, held, label)
        elif not held:
            self._source.require(f"not {code}", label)
        elif variable := self._members_of(code, held, name, lambda key: True):
            self._source.require(f"[*{variable}] == {list(held)}", label)

    def _members_of(
        self, code: str, held: Namespace, name: str, is_read: Callable[[str], bool], by_name: bool = False
    ) -> str | None:
        variable = self._source.load(code, held, f"the attributes of `{name}`")
        for key in filter(is_read, list(held)) if variable else ():
            if key in _BOOKKEEPING and not held[key]:
                self._source.require(
                    f"not {variable}[{key!r}]", f"`{name}.{key}`", (Shown("empty"), f"{variable}[{key!r}]")
                )
            else:
                self._child(f"{variable}[{key!r}]", held[key], f"{name}.{key}", held, key, key if by_name else None)
        return variable

    def _absent(self, members: Mapping[str, object]) -> frozenset[str]:
        return frozenset(name for name in self._names - members.keys() if not name.startswith("__"))

    def _require_no_new_name(self, variable: str, members: Mapping[str, object], label: str) -> None:
        self._source.require(f"{self._source.constant(self._absent(members))}.isdisjoint({variable})", label)


def _functions_in(member: object) -> list[object]:
    is_wrapper = isinstance(member, (staticmethod, classmethod, property)) or type(member) is paths.MEMOIZED
    return [child.value for child in paths.children(member)] if is_wrapper else []


def _is_users_function(value: object) -> bool:
    return isinstance(value, types.FunctionType) and is_users(value.__globals__.get("__name__"))


def _ints(keys: Iterable[object]) -> Iterator[int]:
    for key in keys:
        if type(key) is int:
            yield key
        elif type(key) is tuple:
            yield from _ints(key)
