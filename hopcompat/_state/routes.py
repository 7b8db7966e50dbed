"""Finds the places that hold an object, in a form that leads to its counterpart in the next call."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from hopcompat._state import paths
from hopcompat._state.bytecode import names_within
from hopcompat._state.origins import is_users
from hopcompat._state.paths import Kind, Path, Slot


class Route(NamedTuple):
    root: object  # a namespace or a class, or None for the function that the search began at
    path: Path  # from there to the holder
    key: object

    def slot(self, function: Callable[..., object]) -> Slot:
        return Slot("", paths.value_at(function if self.root is None else self.root, self.path), self.key)


class _Step(NamedTuple):
    value: object
    root: object
    path: Path  # to the value
    route: Route | None  # if its place can be assigned


def routes_to(target: object, function: Callable[..., object], within: Container[int]) -> tuple[Route, ...]:
    """One for each place that holds `target` and can be assigned. Only objects whose ids are `within` are entered."""
    found: dict[tuple[int, object], Route] = {}
    seen, queue = {id(function)}, collections.deque([_Step(function, None, (), None)])
    while queue:
        for step in _steps(*queue.popleft()[:3]):
            if step.value is target and step.route is not None:
                found.setdefault(step.route.slot(function).place, step.route)
            is_ours = str(type(step.value).__module__).startswith("hopcompat.")
            if id(step.value) in within and id(step.value) not in seen and not is_ours:
                seen.add(id(step.value))
                queue.append(step)
    return tuple(found.values())


def _steps(value: object, root: object, path: Path) -> Iterator[_Step]:
    if isinstance(value, types.FunctionType) and is_users(value.__globals__.get("__name__")):
        names = value.__globals__.keys() & set(names_within(value.__code__))
        yield from _items({name: value.__globals__[name] for name in sorted(names)}, value.__globals__, ())
    elif isinstance(value, types.ModuleType) and is_users(value.__name__):
        yield from _items(vars(value), vars(value), ())
    elif isinstance(value, type) and is_users(value.__module__):
        yield from (_Step(member, value, (key,), Route(value, (), key)) for key, member in vars(value).items())
    yield from (_Step(kind, kind, (), None) for kind in getattr(value, "__bases__", ()) if isinstance(value, type))
    yield _Step(type(value), type(value), (), None)
    for position, (kind, held, _, key) in enumerate(paths.children(value)):
        if kind is Kind.CELL:
            cell = *path, "__closure__", (position,)
            contents = "cell_contents"
            yield _Step(paths.field(held, contents), root, (*cell, contents), Route(root, cell, contents))
        elif kind is Kind.ATTRIBUTES:
            yield from _items(held, root, (*path, "__dict__", *[(key,)] * bool(key)))
        elif kind is Kind.FIELD or (kind is Kind.PART and key):
            yield _Step(held, root, (*path, key), Route(root, path, key) if kind is Kind.FIELD else None)
        elif kind is Kind.ITEMS and isinstance(held, dict):
            yield from _items(held, root, path)
        elif kind is Kind.ELEMENTS and isinstance(held, (list, tuple)):
            for i, item in enumerate(held):
                yield _Step(item, root, (*path, (i,)), Route(root, path, i) if isinstance(held, list) else None)


def _items(table: dict[Any, object], root: object, path: Path) -> Iterator[_Step]:
    return (_Step(item, root, (*path, (key,)), Route(root, path, key)) for key, item in dict.items(table))
