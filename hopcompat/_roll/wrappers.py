"""An object that yields the items of something that can be rolled over, as a progress bar does.

Which items those are is a guess. The running loop takes one from the object on each trip, as Python does, and compares.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor, nn

from hopcompat import _compat, _context
from hopcompat._roll import outcomes
from hopcompat._roll.packing import Packed, Unrollable
from hopcompat._roll.sequences import Count, Counted, Range
from hopcompat._state.origins import is_users
from hopcompat._state.paths import MISSING, is_same

_DEPTH = 3  # of wrappers around wrappers


class Diverged(Unrollable):
    """A wrapper has yielded another item than the one that was guessed."""


class Wrapped(Counted):
    def __init__(self, owner: Any, inner: Counted) -> None:
        self.owner, self.inner, self.count, self.are_items = owner, inner, inner.count, inner.are_items
        self._iterator: Iterator[Any] | None = None
        self._taken = 0  # how many items it has yielded that were the guessed ones
        self._others: list[Any] = []  # the one after those, if it was not
        self.started = 0  # how many trips have begun
        self._has_grad = torch.is_grad_enabled()

    @property
    def sources(self) -> list[object]:
        return self.inner.sources

    @property
    def wrappers(self) -> list[Wrapped]:
        return [self]

    @property
    def roots(self) -> list[object]:
        """What its code can reach."""
        if isinstance(self.owner, GeneratorType):
            frame = self.owner.gi_frame
            named = (
                [frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals] if frame else []
            )
            return [*named, *(frame.f_locals.values() if frame else ())]
        return [self.owner]

    def tensors(self) -> list[Tensor]:
        return self.inner.tensors()

    def at(self, position: Count) -> Any:
        return self.inner.at(position)

    def rows(self, positions: Range | Tensor, device: torch.device) -> Packed:
        return self.inner.rows(positions, device)

    def part(self, path: Sequence[int]) -> Counted | None:
        return self.inner.part(path)

    def take(self, count: int) -> None:
        """Makes sure that it has yielded so many items, and that they were the guessed ones."""
        while self._taken < count:
            if not self._others:
                if torch.is_grad_enabled() == self._has_grad:
                    item = next(self._live(), MISSING)
                else:
                    with torch.set_grad_enabled(self._has_grad):
                        item = next(self._live(), MISSING)
                if _is_item(item, self.at(self._taken), is_first=not self._taken):
                    self._taken += 1
                    continue
                self._others.append(item)
            raise self._diverged()

    def end(self) -> None:
        """Makes sure that it has no more items than were guessed."""
        if (item := next(self._live(), MISSING)) is not MISSING:
            self._others.append(item)
            raise self._diverged()

    def _diverged(self) -> Diverged:
        return Diverged(f"It is over a {type(self.owner).__name__}, whose items cannot be known in advance.")

    def rest(self, position: int) -> Iterator[Any]:
        others = [item for item in self._others if item is not MISSING]
        return itertools.chain(map(self.at, range(position, self._taken)), others, self._live())

    def _live(self) -> Iterator[Any]:
        if self._iterator is None:
            self._iterator = iter(self.owner)
        return self._iterator


def wrapped(value: Any, counted: Callable[[object], Counted | None]) -> Wrapped | None:
    """Nothing is taken from `value` yet. `counted` knows what can be rolled over by itself."""
    found = [inner for inner in _candidates(value, counted, _DEPTH) if type(inner.count) is int]
    return Wrapped(value, found[0]) if len({inner.count for inner in found}) == 1 else None


def _candidates(value: Any, counted: Callable[[object], Counted | None], depth: int) -> Iterator[Counted]:
    held: Iterable[object] = ()
    if isinstance(value, GeneratorType):
        # One that closes over variables could see them change.
        is_open = value.gi_frame is None or set(value.gi_code.co_freevars) - {"__class__"}
        held = () if is_open else value.gi_frame.f_locals.values()  # type: ignore[union-attr]
    elif is_users(type(value).__module__) and hasattr(value, "__iter__"):
        held = () if isinstance(value, (nn.Module, list, tuple, dict)) else getattr(value, "__dict__", {}).values()
    for part in held if depth else ():
        if (inner := counted(part)) is not None:
            yield inner
        else:
            yield from _candidates(part, counted, depth - 1)


def _is_item(item: Any, guess: Any, is_first: bool) -> bool:
    if type(item) is not type(guess) or not isinstance(item, (Tensor, tuple)):
        return is_same(item, guess)
    if isinstance(item, tuple):
        return len(item) == len(guess) and all(_is_item(a, b, is_first) for a, b in zip(item, guess))
    if item.device.type == "xla" and not _compat.is_tracing():  # Its views have no memory to compare.
        return item is guess or (item.shape == guess.shape and torch.equal(item, guess))
    a, b = ((_compat.storage_of(t), t.storage_offset(), t.shape, t.stride(), t.dtype) for t in (item, guess))
    return a == b and (not is_first or item.requires_grad == guess.requires_grad)


def begin_trip() -> None:
    """At the start of a trip that is traced, or validated."""
    channel = _context.switches.channel
    assert channel is not None
    channel.count.add_(1) if _context.switches.in_sandbox else channel.record(_advance, [])


def _advance(_: Sequence[Tensor]) -> None:
    for wrapper in outcomes.current.wrappers:
        wrapper.started += 1
        wrapper.take(wrapper.started)
