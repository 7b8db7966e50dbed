"""The Python objects that a body can reach: their names, and what tracing changed in them.

A traced body runs once, however many trips the loop makes. So a change to a Python object is either a tensor that was
assigned, which can be carried, or an error. Either way it is undone.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import random
import site
import sys
import types
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from hopcompat import _compat
from hopcompat._errors import HopCompatError, Peel, StateError, located
from hopcompat._state import footprint, function_modes, paths
from hopcompat._state.bytecode import names_within, uses_of
from hopcompat._state.footprint import Footprint, Namespace
from hopcompat._state.origins import is_users
from hopcompat._state.paths import ATOMS, CONTENTS, MISSING, Child, Kind, Slot, is_same
from hopcompat._state.volatile import volatile_builtin
from hopcompat._state.writers import ANY, Writers

_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
# The operators keep books of their own while a body runs.
_OPERATORS = ("hopcompat._operators", "hopcompat._fx")
_HOOK_TABLES = (dict, collections.OrderedDict)
_DEFINITIONS = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
# Ints in a container of more items than this are data, and not sizes.
_MAX_NUMBERS = 16
# A larger container or array, such as a data set, is looked into only when code that names it runs.
_MAX_ITEMS = 10_000


@dataclass
class Change:
    name: str
    before: Any
    after: Any
    slot: Slot | None = None  # None for what holds its state out of reach, as an iterator does


class Snapshot:
    """The walk starts from the roots. While `watching`, it goes on from each function just before that first runs.

    A walk along all the names in installed packages would reach too much, so it waits for their code to run.
    """

    @footprint.unwatched
    def __init__(self, roots: Iterable[Any], name: str = "body", earlier: Snapshot | None = None) -> None:
        """`earlier` is that of the trace before, whose code will run again."""
        self.names: dict[int, str] = {}
        self.objects: list[object] = []  # Held, so that their ids stay theirs.
        self.tensors: list[Tensor] = []
        self.keys: set[int] = set()  # of dicts, where they are ints and so may be ids
        self.holders: set[int] = set()  # the ids of what has the watched places
        self.floats: list[Slot] = []  # that hold a symbolic one, as `.item()` gives under export
        self.numbers: list[Slot] = []  # the user's own that hold an int or a shape
        self.reals: list[Slot] = []  # and those that hold a float
        # These hold no reference to the snapshot, as a cycle would keep the call's tensors alive.
        self._waiting: dict[str, list[Callable[[Snapshot], None]]] = collections.defaultdict(list)
        self._undo: list[Callable[[Writers], Iterable[Change]]] = []
        self._tables: dict[int, dict[Any, Any]] = {}  # what each watched dict or class held
        self._slots: set[tuple[int, object]] = set()
        self.followed: dict[int, tuple[types.CodeType, Namespace]] = {}
        self._namespaces: list[tuple[Namespace | type, str, Namespace]] = []  # whose members are entered once named
        self._named: set[str] = set()  # by code that has run
        self._writers = Writers()
        self._memoized: list[str] = []
        self._volatile: list[str] = []  # functions that only C calls, so that no hook sees it
        self._queue: collections.deque[tuple[Any, str, str]] = collections.deque()
        for root in roots:
            self._enter(root, name)
        self._walk()
        for code, namespace in earlier.followed.values() if earlier else ():
            self._follow(code, namespace)

    @footprint.unwatched
    def restore(self) -> list[Change]:
        """Undo what the body has changed since construction, and list it."""
        return [change for undo in self._undo for change in undo(self._writers)]

    @contextlib.contextmanager
    def watching(self, may_peel: bool = False) -> Iterator[Footprint]:
        """A body is traced in here, and a volatile call in it is refused.

        With `may_peel`, a body that fills a function's cache with a tensor asks for a first trip in Python.
        """
        if not self.objects:
            yield Footprint()
            return
        refusals: list[HopCompatError] = []

        def refuse(name: str) -> NoReturn:
            message = (
                f"The body calls `{name}`, which may give or do something else on each trip. A lowered body runs "
                "once in Python, not once a trip.\nMake that call outside the loop, and pass in what it gives."
            )
            # A library may read a file only when it is first used.
            peel = Peel.RUN if may_peel and name.startswith(("open", "os.")) else None
            refusals.append(located(StateError, message, peel=peel))
            raise refusals[-1]

        self._writers.watch(ran := Footprint(self._follow, refuse))
        for mode in function_modes.hidden():
            self._enter(mode, type(mode).__name__)
        self._walk()
        try:
            with footprint.recording(ran):
                yield ran
            if self._volatile:
                refuse(self._volatile[0])
        finally:
            ran.on_code = None
            if refusals:  # The body may have caught it.
                raise refusals.pop() from None
        if may_peel and self._memoized:
            message = f"The body adds a tensor to the cache of `{self._memoized[0]}`.\nCall it once before the loop."
            raise located(StateError, message, peel=Peel.RUN)

    # The walk

    def _enter(self, value: Any, name: str, holder: object = None, key: str = ANY, via: str = ANY) -> None:
        """Code takes this step only if it names `key`. `via` is the last name on the path."""
        if not issubclass(type(value), ATOMS):
            self._writers.step(holder, value, key)
            self._queue.append((value, name, via or key))

    def _when_named(self, name: str, method: Callable[..., None], *arguments: object) -> None:
        if name in self._named:
            method(self, *arguments)
        else:
            self._waiting[name].append(lambda snapshot: method(snapshot, *arguments))

    def _walk(self) -> None:
        with _compat.disable_torch_function():
            while self._queue:  # breadth first, so that each thing gets its shortest name
                value, name, via = self._queue.popleft()
                if id(value) not in self.names:
                    self.names[id(value)] = name
                    self.objects.append(value)
                    self._visit(value, name, via)
                if _is_large(value):
                    self._when_named(via, Snapshot._contents, value, name, via)

    def _follow(self, code: types.CodeType, namespace: Namespace) -> None:
        """Go on to all that this code names."""
        if id(code) in self.followed:
            return
        self.followed[id(code)] = code, namespace
        uses = uses_of(code)
        if is_users(namespace.get("__name__")):
            self._globals(namespace, uses.globals)
            for module in uses.imports & sys.modules.keys():
                self._enter(sys.modules[module], module)
        elif shared := uses.globals & _compat.LAYER_STATE:
            self._globals(namespace, shared)
        self._named.update(names := {ANY, code.co_name, *uses.names} - self._named)
        for holder, prefix, members in self._namespaces if names else ():
            for key in sorted(members.keys() & names):
                self._member(holder, prefix, key)
        for name in names & self._waiting.keys():
            for action in self._waiting.pop(name):
                action(self)
        self._walk()
        # A module that is handed to `getattr` may be asked for anything.
        for holder, prefix, members in list(self._namespaces) if uses.is_reflective else ():
            if isinstance(holder, dict) and prefix.split(".")[-2] in uses.escapes:
                for key in members:
                    self._member(holder, prefix, key)
        self._walk()

    def _visit(self, value: Any, name: str, via: str) -> None:
        kind = type(value)
        if kind in _HOOK_TABLES and not value:  # Each module has a dozen of these.
            self._watch(value, functools.partial(_item_name, name), by_name=False)
            return
        if issubclass(kind, Tensor):
            self.tensors.append(value)
        elif kind is types.FunctionType:
            self._function(value)
        elif issubclass(kind, type):
            self._class(value)
        elif issubclass(kind, types.ModuleType):
            self._module(value, name)
        elif issubclass(kind, functools.partial) and (called := volatile_builtin(value.func)):
            self._when_named(via, Snapshot._note_volatile, called)
        if _is_large(value) or (str(kind.__module__).startswith(_OPERATORS) and not issubclass(kind, nn.Module)):
            return
        if is_users(kind.__module__):
            self._enter(kind, kind.__name__, value)
        for child in paths.children(value):
            self._child(value, child, name, via)

    def _note_volatile(self, name: str) -> None:
        self._volatile.append(name)

    def _contents(self, value: object, name: str, via: str) -> None:
        for child in paths.children(value) if id(value) not in self.holders else ():
            self._child(value, child, name, via)

    def _child(self, owner: Any, child: Child, name: str, via: str) -> None:
        kind, value, _, key = child
        if kind is Kind.ATTRIBUTES:
            self._attributes(owner, value, name, key)
        elif kind is Kind.CELL:
            self._writers.step(owner, value, key if is_users(owner.__globals__.get("__name__")) else ANY)
            self._field(Slot(key, value, "cell_contents"), key)
        elif kind is Kind.FIELD:
            self._field(Slot(f"{name}.{key}", owner, key), key)
        elif kind is Kind.PART:
            label = {"args": f"{name}.args", "keywords": f"{name}.keywords"}.get(key, name)
            self._enter(value, "self" if key == "__self__" and type(owner) is types.MethodType else label, owner)
        elif kind is Kind.ITEMS:
            self._items(value, name, via)
        elif kind is Kind.ELEMENTS:
            self._elements(value, name, via)
        elif kind is Kind.MEMO:
            self._memo(value, name)
        else:
            self._state(value, name)

    # Namespaces

    def _function(self, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1])
        for name, default in (*defaults, *(function.__kwdefaults__ or {}).items()):
            self._enter(default, name, function)
        if not is_users(namespace.get("__name__")) or code.co_filename.startswith(_INSTALLED):
            return
        used = set(names_within(code))
        self._globals(namespace, used)
        for name in used & namespace.keys():
            if isinstance(module := namespace[name], types.ModuleType) and _is_at_hand(module):
                self._globals(vars(module), used, f"{name}.")

    def _module(self, module: types.ModuleType, name: str) -> None:
        if module is random:
            self._enter(random.random.__self__, name, module)  # type: ignore[attr-defined]
        elif module is np or module is np.random:
            self._enter(np.random.rand.__self__, name, module, "random" if module is np else ANY)  # type: ignore
        elif is_users(vars(module).get("__name__")):
            self._when_named(ANY, Snapshot._members, module, vars(module), f"{name}.")

    def _class(self, cls: type) -> None:
        if not is_users(cls.__module__):
            return
        prefix = f"{cls.__name__}."
        self._when_named(ANY, Snapshot._members, cls, cls, prefix)
        for key, member in list(vars(cls).items()) if _is_at_hand(sys.modules.get(cls.__module__)) else ():
            if isinstance(member, (types.FunctionType, staticmethod, classmethod, property)):
                self._enter(member, key, cls)
            elif not key.startswith("_") and not hasattr(type(member), "__get__"):
                self._member(cls, prefix, key)
        for other in (*cls.__bases__, type(cls)):
            self._enter(other, other.__name__, cls)

    def _globals(self, namespace: Namespace, names: Iterable[str], prefix: str = "") -> None:
        self._writers.step(None, namespace)
        for key in sorted(self._watch(namespace, lambda key: prefix + key, _is_definition).keys() & names):
            self._member(namespace, prefix, key)

    def _members(self, owner: object, holder: Namespace | type, prefix: str) -> None:
        self._writers.step(owner, holder)
        members = self._watch(holder, lambda key: prefix + key, _is_definition)
        self._namespaces.append((holder, prefix, members))
        for key in sorted(self._named & members.keys()):
            self._member(holder, prefix, key)

    def _member(self, holder: Namespace | type, prefix: str, key: str) -> None:
        value = self._watch(holder, lambda key: prefix + key, _is_definition)[key]
        if (id(holder), key) not in self._slots and (not key.startswith("__") or type(value) is types.FunctionType):
            self._note(Slot(prefix + key, holder, key), value)
            self._enter(value, prefix + key, holder, key)

    # Objects and containers

    def _attributes(self, owner: object, held: Namespace, name: str, table: str) -> None:
        """`table` names one of a module's tables, or is empty for a `__dict__`."""
        if type(owner) is types.FunctionType and not is_users(owner.__module__):
            return
        if table:
            self.names.setdefault(id(held), name)
        by_name = not table and (isinstance(owner, nn.Module) or not paths.is_read_whole(type(owner)))
        ignores = _is_torchs_note if isinstance(owner, (Tensor, types.FunctionType)) else None
        is_buffers = isinstance(owner, nn.Module) and held is _compat.buffers_of(owner)
        self._writers.step(owner, held)
        has_numbers = not table and not str(type(owner).__module__).startswith("torch.")
        for key, value in self._watch(held, lambda key: f"{name}.{key}", ignores, is_buffers, by_name).items():
            if has_numbers and _is_number(value):
                self.numbers.append(Slot(f"{name}.{key}", held, key))
            elif not table and type(value) is float:
                self.reals.append(Slot(f"{name}.{key}", held, key))
            elif not (key in _compat.MODULE_TABLES and isinstance(owner, nn.Module)):
                self._enter(value, f"{name}.{key}", held, key if by_name else ANY, key)

    def _items(self, held: Mapping[Any, Any], name: str, via: str) -> None:
        label = functools.partial(_item_name, name)
        is_new = isinstance(held, dict) and id(held) not in self._tables
        before = self._watch(held, label, by_name=False) if isinstance(held, dict) else dict(held)
        if is_new and len(before) > 1:
            self._undo.append(functools.partial(_undo_order, self._undo.pop(), held, list(before), name))
        if type(held) is dict and len(held) <= _MAX_NUMBERS:
            keys = [key for key in before if isinstance(key, ATOMS) and _is_number(before[key])]
            self.numbers += [Slot(f"{name}[{key!r}]", held, key) for key in keys]
        if type(held) is dict and not _is_large(held):
            self.reals += [Slot(label(key), held, key) for key, value in before.items() if type(value) is float]
        for key, value in before.items():
            if not issubclass(type(value), ATOMS):
                self._enter(value, label(key), held, via=via)
            if type(key) is int:
                self.keys.add(key)
            elif type(key) is not str:
                self._enter(key, label(...), held)

    def _watch(
        self,
        holder: Any,
        label: Callable[[Any], str],
        ignores: Callable[[Change], bool] | None = None,
        is_buffers: bool = False,
        by_name: bool = True,
    ) -> dict[Any, Any]:
        """Returns what a dict or a class held when it was first met. With `by_name`, code names what it assigns."""
        if id(holder) in self._tables:
            return self._tables[id(holder)]
        before = self._tables[id(holder)] = dict(_entries(holder))
        self.holders.add(id(holder))
        self._undo.append(functools.partial(_undo_table, holder, before, label, ignores, is_buffers, by_name))
        return before

    def _field(self, slot: Slot, via: str) -> None:
        if slot.place in self._slots:
            return
        self.holders.add(id(slot.holder))
        self._note(slot, before := slot.get())
        self._enter(before, slot.name, slot.holder, via=via)

        def undo(writers: Writers) -> Iterator[Change]:
            if not is_same(before, after := slot.get()) and writers.is_body(slot.holder):
                slot.set(before)
                yield Change(slot.name, before, after, slot)

        self._undo.append(undo)

    def _note(self, slot: Slot, value: object) -> None:
        self._slots.add(slot.place)
        if _is_number(value):
            self.numbers.append(slot)
        elif type(value) is float:
            self.reals.append(slot)
        elif _holds_symbolic_float(value):
            self.floats.append(slot)

    def _elements(self, held: Any, name: str, via: str) -> None:
        before = list(held)
        self.holders.add(id(held))
        if type(held) is list and len(held) <= _MAX_NUMBERS:
            self.numbers += [Slot(f"{name}[{i}]", held, i) for i, value in enumerate(before) if _is_number(value)]
            self.reals += [Slot(f"{name}[{i}]", held, i) for i, value in enumerate(before) if type(value) is float]
        for position, value in enumerate(before):
            if not issubclass(type(value), ATOMS):
                self._enter(value, f"{name}[{position}]", held, via=via)
        if not isinstance(held, (tuple, frozenset)):
            self._undo.append(functools.partial(_undo_elements, held, before, name))

    def _memo(self, function: Any, name: str) -> None:
        before, own = paths.memo_entries(function), self._memoized
        for result in before.values():
            self._enter(result, f"{name}()", function)

        def undo(writers: Writers) -> list[Change]:
            """What the function has learnt stays learnt, unless that is a value of the trace."""
            entries = paths.memo_entries(function)
            traced = [key for key in entries if key not in before and _is_traced(key, entries[key])]
            if traced and len(traced) == len(entries):
                function.cache_clear()
            for key in traced:
                paths.memo_table(function).pop(key, None)
            for names in (own, *(other._memoized for other in watching_snapshots())) if traced else ():
                names.append(name)
            return []

        self._undo.append(undo)

    def _state(self, value: object, name: str) -> None:
        self.holders.add(id(value))
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            return
        before = paths.state_of(value)

        def undo(writers: Writers) -> Iterator[Change]:
            # Most of these do not show where they stand.
            is_drawn_from = type(value).__module__ == "itertools" and writers.may_call("next", value)
            if is_drawn_from or (paths.state_of(value) != before and writers.is_body(value)):
                paths.set_state(value, before)
                yield Change(name, value, value)

        self._undo.append(undo)


def _entries(holder: dict[Any, Any] | type) -> ItemsView[Any, Any]:
    if isinstance(holder, collections.OrderedDict):
        return collections.OrderedDict.items(holder)
    return vars(holder).items() if isinstance(holder, type) else dict.items(holder)


def _item_name(name: str, key: object) -> str:
    return f"{name}[{repr(key) if isinstance(key, ATOMS) else '...'}]".replace("'", '"')


def _undo_table(
    holder: dict[Any, Any] | type,
    before: dict[Any, Any],
    label: Callable[[Any], str],
    ignores: Callable[[Change], bool] | None,
    is_buffers: bool,
    by_name: bool,
    writers: Writers,
) -> list[Change]:
    after, changes = dict(_entries(holder)), []
    if len(after) == len(before) and all(map(operator.is_, (*before, *before.values()), (*after, *after.values()))):
        return []
    for key in {**before, **after}:
        if not is_same(old := before.get(key, MISSING), new := after.get(key, MISSING)):
            change = Change(label(key), old, new, slot := Slot(label(key), holder, key, is_buffers))
            if not (ignores and ignores(change)) and writers.is_body(holder, key if by_name else None):
                slot.set(old)
                changes += [] if key in _compat.MODULE_CACHES else [change]
    return changes


def _undo_order(
    undo: Callable[[Writers], Iterable[Change]], held: Any, keys: list[object], name: str, writers: Writers
) -> list[Change]:
    """`undo` puts the entries back, but one that the body has removed comes back last."""
    changes, entries = list(undo(writers)), dict(_entries(held))
    if all(map(operator.is_, entries, keys)) or entries.keys() != set(keys) or not writers.is_body(held):
        return changes
    is_moved, kind = (
        list(entries) != keys,
        collections.OrderedDict if isinstance(held, collections.OrderedDict) else dict,
    )
    for key in keys if is_moved else ():
        kind.__delitem__(held, key)
        kind.__setitem__(held, key, entries[key])
    return changes or [Change(name, held, held)] * is_moved


def _undo_elements(held: Iterable[object], before: list[object], name: str, writers: Writers) -> list[Change]:
    after = list(held)
    is_resized = len(after) != len(before)
    if (not is_resized and all(map(is_same, before, after))) or not writers.is_body(held, None, is_resized):
        return []
    contents = Slot(name, held, CONTENTS)
    contents.set(before)
    if is_resized or isinstance(held, set):
        return [Change(name, before, after, contents)]
    changed = [(i, f"{name}[{i}]") for i in range(len(before)) if not is_same(before[i], after[i])]
    return [Change(label, before[i], after[i], Slot(label, held, i)) for i, label in changed]


def watching_snapshots() -> list[Snapshot]:
    """Those of the bodies that this thread is tracing, from the outermost."""
    owners = [getattr(active.on_code, "__self__", None) for active in footprint.active()]
    return [owner for owner in owners if isinstance(owner, Snapshot)]


def kept_by_classes(module: nn.Module) -> list[object]:
    """Such as a list of all instances, through which a library may reset other models too."""
    kinds = {kind for layer in module.modules() for kind in type(layer).__mro__}
    return [value for kind in kinds for value in vars(kind).values() if type(value) is list]


def _is_at_hand(module: types.ModuleType | None) -> bool:
    """Whether a walk follows the names in its code before that runs. A notebook's code has no file."""
    namespace = vars(module) if module is not None else {}
    return (
        bool(namespace)
        and is_users(namespace.get("__name__"))
        and not str(namespace.get("__file__")).startswith(_INSTALLED)
    )


def _is_large(value: Any) -> bool:
    kind = type(value)
    if kind in (dict, list, tuple, set, collections.deque):
        return len(value) > _MAX_ITEMS
    return issubclass(kind, np.ndarray) and value.size > _MAX_ITEMS


def _is_definition(change: Change) -> bool:
    """Whether it is a lazy import, or Python's own note in a namespace."""
    is_import = change.before is MISSING and isinstance(change.after, _DEFINITIONS)
    is_import |= change.before is None and isinstance(change.after, types.ModuleType)
    return _key(change).startswith("__") or is_import


def _is_torchs_note(change: Change) -> bool:
    return _key(change).startswith(("__", "_dynamo", "_torchdynamo", "_is_param"))


def _key(change: Change) -> str:
    return str(change.slot and change.slot.key)


def _is_traced(*values: object) -> bool:
    objects = Snapshot(values).objects
    return any(isinstance(v, torch.SymInt) or (isinstance(v, Tensor) and _compat.is_fake(v)) for v in objects)


def _is_number(value: object) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(type(item) is int for item in value)  # type: ignore[attr-defined]
    return type(value) is int


def _holds_symbolic_float(value: object) -> bool:
    return any(map(_holds_symbolic_float, value)) if type(value) is tuple else type(value) is torch.SymFloat
