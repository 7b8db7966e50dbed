"""What a body's writes in place reach. That can hang on a layout, since `.contiguous()` and its like copy or alias."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._compat.layouts import estimates
from hopcompat._ir.strided import Window, elements, meet

_MAY_COPY = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "ravel", "to", "float", "double", "half"})


class _Call(NamedTuple):
    name: str
    arguments: list[Tensor]
    result: Any
    written: list[int]  # storages


class History:
    """Holds every tensor that it is told of, so that no storage's number is used twice."""

    def __init__(self) -> None:
        self.windows: list[tuple[Window, Window]] = []  # for each `as_strided`, its argument's and its result's
        self.inner_may_copy = False  # whether a nested body writes what may be a copy
        self._calls: list[_Call] = []
        self._writes: list[Tensor] = []
        self._indexed: set[int] = set()  # the positions of the writes that go through a tensor index
        self._uses: list[tuple[int, Tensor]] = []  # each with the number of writes before it

    @property
    def clock(self) -> int:
        return len(self._writes)

    def note_operator(self, arguments: Iterable[Tensor], written: Iterable[Tensor] = (), name: str = "") -> None:
        if name.startswith(("index_", "scatter")):
            self._indexed.add(self.clock)
        self._uses.extend((self.clock, tensor) for tensor in arguments)
        self._writes.extend(written)

    def note_call(self, name: str, arguments: list[Tensor], result: Any, since: int) -> None:
        """A call in the body's own Python, which began when the clock read `since`."""
        self._calls.append(_Call(name, arguments, result, _storages(self._writes[since:])))

    def is_written(self, tensor: Tensor, since: int) -> bool:
        return _storages([tensor])[0] in _storages(self._writes[since:])

    def used_after_write(
        self, used: Tensor, state: Tensor, part: Window | None, surely: bool = True, since: int = 0
    ) -> bool:
        """Whether `used` is still read after a write to `part` of `state`'s memory, or with None to any of it.

        Without `surely`, a write that may miss the part counts too.
        """
        storage, target = _storages([used, state])
        for clock, written in enumerate(self._writes):
            if clock < since or _storages([written]) != [target]:
                continue
            # A tensor index picks its elements when the loop runs, most often the rows after the one it starts from.
            may_miss = part is not None and clock in self._indexed and _count(written.shape) > _count(part.shape)
            if not (may_miss and surely) and (part is None or meet(part, Window.of(written))):
                return storage in _storages(tensor for when, tensor in self._uses if when > clock)
        return False

    def used_since_write_to(self, state: Iterable[Tensor]) -> set[int]:
        """The storages that are read after the first write to any of `state`."""
        targets = set(_storages(state))
        first = next((clock for clock, storage in enumerate(_storages(self._writes)) if storage in targets), None)
        return set() if first is None else set(_storages(tensor for when, tensor in self._uses if when > first))

    def may_hang_on_layout(self) -> bool:
        if self.windows or self.inner_may_copy:
            return True
        calls = [call for call in self._calls if call.name in _MAY_COPY] if self._writes else []
        touched = _storages(tensor for call in calls for tensor in (*call.arguments, call.result))
        return not set(touched).isdisjoint(_storages(self._writes))

    def effects(self, final: Sequence[Tensor]) -> list[Any]:
        """Equal for two runs of a body if each call, and each of `final`, saw the same writes and the same elements."""
        seen: dict[int, frozenset[int]] = {}
        found: list[Any] = []
        nothing: frozenset[int] = frozenset()
        writes = 0
        for call in self._calls:
            storages, results = _storages(call.arguments), _storages(_compat.pytree.tree_leaves(call.result))
            histories = [seen.get(storage, nothing) for storage in storages]
            if any(histories) and (results or call.written):
                found.append((call.name, histories))
            for storage in results:
                seen.setdefault(storage, nothing.union(*histories))
            for storage in dict.fromkeys(storage for storage in storages if storage in call.written):
                writes += 1
                seen[storage] = seen.get(storage, nothing) | {writes}
        with _compat.outer_modes_off():
            found.extend(elements(*pair).tolist() for pair in self.windows)
        return [*found, *(seen.get(storage, nothing) for storage in _storages(final))]


def _storages(values: Iterable[Any]) -> list[int]:
    with _compat.disable_torch_function():
        return [_compat.storage_of(_compat.func_unwrapped(v)) for v in values if isinstance(v, torch.Tensor)]


def _count(shape: Sequence[Any]) -> int:
    return math.prod(estimates(shape))
