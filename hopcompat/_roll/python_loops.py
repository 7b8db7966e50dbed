"""A loop that stays Python says so, if it is long and computes with tensors."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from hopcompat import _compat
from hopcompat._operators.routing import device_of, lowers
from hopcompat._roll import iterables, outcomes
from hopcompat._roll.items import Items, plain
from hopcompat._roll.sites import LONG, MANY_LAYERS, Site, sites
from hopcompat._state.snapshot import Snapshot

T = TypeVar("T")
Roots = Callable[[], Iterable[object]]  # gives all that a trip can reach


class Watch:
    """Notices whether the trips that follow make or write a tensor."""

    def __init__(self, site: Site, roots: Roots, item: object = None) -> None:
        self._site, self._roots, self._before = site, roots, _tensors([item, *roots()])

    @classmethod
    def of(cls, site: Site, roots: Roots) -> Watch | None:
        return None if _is_known(site) else cls(site, roots)

    def report(self, cause: str) -> None:
        changed = [tensor for key, tensor in _tensors(self._roots()).items() if key not in self._before]
        self._before.clear()
        if not changed:
            outcomes.current.policy.harmless.add(self._site)
        elif lowers(device_of(changed, ())):
            outcomes.stays_python(self._site, cause)


def _is_known(site: Site) -> bool:
    policy = outcomes.current.policy
    return site in policy.harmless or site.line in policy.warned


def watched(site: Site, items: Iterable[T], cause: str, roots: Roots) -> Iterable[T]:
    """`items`. The trip that makes the loop a long one is watched."""
    outcomes.note(site, None, cause)
    is_short = type(items) in (list, tuple, range, dict, str) and len(items) < LONG  # type: ignore[arg-type]
    return items if is_short or _is_known(site) else _watching(site, items, cause, roots)


def _watching(site: Site, items: Iterable[T], cause: str, roots: Roots) -> Iterator[T]:
    rest = iter(items)
    for number, item in enumerate(rest, 1):
        is_layer = any(isinstance(part, nn.Module) for part in (item if isinstance(item, tuple) else (item,)))
        watch = Watch(site, roots, item) if number >= (MANY_LAYERS if is_layer else LONG) else None
        yield item
        if watch is not None:
            watch.report(cause)
            break
    yield from rest


def _tensors(roots: Iterable[object]) -> dict[tuple[int, int], Tensor]:
    """By id and version."""
    with _compat.disable_torch_function():
        return {(id(tensor), _compat.version(tensor)): tensor for tensor in Snapshot(roots).tensors}


def cause_for(iterable: object) -> str:
    value = plain(iterable)
    if isinstance(value, (list, tuple, nn.ModuleList, nn.Sequential)):
        return f"It is over a {type(value).__name__} whose items are not all alike tensors, numbers or layers."
    return f"It is over a {type(value).__name__}. Make a list or a tensor of the items first, and loop over that."


def unconverted(number: int, value: Any) -> Any:
    """Reports a loop that conversion left as it is. `value` is what it is over, or its test."""
    site, frame = sites[number], sys._getframe(1)
    if site.kind == "while":
        if isinstance(value, Tensor) and lowers(value.device):
            outcomes.stays_python(site, site.obstacle, ends_on_tensor=True)
        return plain(value)
    sequence = None if site.is_quiet or type(value) in (list, tuple, Items) else iterables.counted(value)
    if sequence is not None and not sequence.wrappers:
        tensors = [local for local in frame.f_locals.values() if isinstance(local, Tensor)]
        if lowers(device_of(tensors, ())):
            outcomes.stays_python(site, site.obstacle, sequence.ends_on_tensor)
            return plain(value)
    return watched(site, plain(value), site.obstacle, _variables_of_caller)


def unconverted_trips(number: int) -> Iterator[bool]:
    """A `while` loop that conversion left as it is takes an item of this before each test."""
    site = sites[number]
    return iter(watched(site, itertools.repeat(True), site.obstacle, _variables_of_caller))


def _variables_of_caller() -> list[object]:
    """Those of the loop that is asking `_watching` for an item."""
    return list(sys._getframe(3).f_locals.values())
