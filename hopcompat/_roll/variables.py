"""The variables that a block assigns, and the lists that it grows. They live in the cells of its function."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from hopcompat._roll import outcomes
from hopcompat._roll.items import Items, Recording, Segment, plain
from hopcompat._roll.packing import BARE_TENSOR, Packed, pack, unpack
from hopcompat._roll.sites import FLAG, Growing, Site

UNBOUND: Any = enum.Enum("Variable", "UNBOUND").UNBOUND  # type: ignore[attr-defined]


def shown(name: str) -> str:
    """`explain` leaves out a name in parentheses."""
    if name.startswith(FLAG):
        return "(a flag)"
    return (
        "the returned value"
        if name.startswith("__result")
        else "the comprehension"
        if name.startswith("__items")
        else name
    )


def pack_variable(name: str, value: object, device: torch.device) -> Packed:
    if not name.startswith(FLAG):
        return pack(value, shown(name), device)
    flag = (
        value.to(device)
        if isinstance(value, Tensor)
        else torch.full((), cast(bool, value), dtype=torch.bool, device=device)
    )
    return Packed([flag], BARE_TENSOR)


class Variables:
    def __init__(self, site: Site, function: Callable[..., object], device: torch.device) -> None:
        self._site, self._device = site, device
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        self._outer = outcomes.current.outer
        self._growing = (*site.lists, *[growing for growing, _ in self._outer.values()]) if self._outer else site.lists

    def __getitem__(self, name: str) -> Any:
        if name in self._outer:
            return self._outer[name][1][0].get()
        try:
            return self._cells[name].cell_contents
        except ValueError:
            return UNBOUND

    def __setitem__(self, name: str, value: object) -> None:
        if name in self._outer:
            for slot in self._outer[name][1]:
                slot.set(None if value is UNBOUND else value)  # A dict keeps the order of its keys.
        elif value is UNBOUND:
            del self._cells[name].cell_contents
        else:
            self._cells[name].cell_contents = value

    def every(self) -> dict[str, Any]:
        """All that the block's code names."""
        return {name: self[name] for name in self._cells}

    @property
    def lists(self) -> list[Growing]:
        """Those that are stand-ins. The capture finds an addition to any other."""
        return [g for g in self._growing if isinstance(items := self[g.name], Items) and self._is_own(g, items)]

    def _is_own(self, growing: Growing, items: Items) -> bool:
        """A variable may be one of the places of an outer list."""
        return growing.name in self._outer or not any(items is self[name] for name in self._outer)

    def release(self) -> None:
        """A list that other code has been given is no longer the block's alone, and so gets its variable back."""
        for growing in self._site.lists:
            if type(items := self[growing.name]) is Items and items.is_shared:
                self[growing.name] = items.plain()

    def state(self, names: Iterable[str]) -> dict[str, Any]:
        """The values of those that have one. A list's value is what the block reads of it."""
        state = {name: plain(self[name]) for name in names if self[name] is not UNBOUND}
        for growing in self.lists:
            items = self[growing.name]
            if growing.lookback or growing.is_counted:
                newest = items.newest(growing.lookback, growing.at_front)
                state[growing.name] = newest, items.length() if growing.is_counted else None
        return state

    def pack(self, name: str, value: Any) -> Packed:
        return pack_variable(name, value, self._device)

    def assign(self, state: Mapping[str, Packed]) -> None:
        """Take what an operator returned, or what it gives a trip."""
        for name in filter(state.__contains__, self._site.assigned):
            self[name] = unpack(state[name], shown(name))

    def extend(self, growing: Growing, segments: Sequence[Segment], state: Mapping[str, Packed]) -> None:
        newest, count = unpack(state[growing.name], growing.name) if growing.name in state else ([], None)
        self[growing.name].add(segments, growing.at_front, newest, count)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        before = {name: self[name] for name in (*self._site.assigned, *(growing.name for growing in self._growing))}
        try:
            yield
        finally:
            for name, value in before.items():
                self[name] = value

    def record(self, lists: Iterable[Growing], state: Mapping[str, Any], earlier: Mapping[str, Packed]) -> None:
        """`earlier` has the rows of the lists that are carries."""
        for growing in lists:
            held = Items([Segment(earlier[growing.name])]) if growing.name in earlier else self[growing.name]
            newest, count = state.get(growing.name, ([], None))
            self[growing.name] = Recording(growing, newest, count, held if isinstance(held, Items) else None)
