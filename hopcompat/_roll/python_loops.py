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


def watched(site: Site, items: Iterable[T], cause: str, roots: Callable[[], Iterable[object]]) -> Iterable[T]:
    """`items`. The trip that makes the loop a long one is watched. `roots` gives all that a trip can reach."""
    outcomes.note(site, None, cause)
    is_known = site in outcomes.current.policy.harmless or site.line in outcomes.current.policy.warned
    is_short = type(items) in (list, tuple, range, dict, str) and len(items) < LONG  # type: ignore[arg-type]
    return items if is_known or is_short else _watching(site, items, cause, roots)


def _watching(site: Site, items: Iterable[T], cause: str, roots: Callable[[], Iterable[object]]) -> Iterator[T]:
    rest = iter(items)
    for number, item in enumerate(rest, 1):
        is_layer = any(isinstance(part, nn.Module) for part in (item if isinstance(item, tuple) else (item,)))
        if number < (MANY_LAYERS if is_layer else LONG):
            yield item
            continue
        before = _tensors([item, *roots()])
        yield item
        changed = [tensor for key, tensor in _tensors(roots()).items() if key not in before]
        if changed and lowers(device_of(changed, ())):
            outcomes.stays_python(site, cause)
        elif not changed:
            outcomes.current.policy.harmless.add(site)
        del before, changed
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
    return list(sys._getframe(2).f_locals.values())
