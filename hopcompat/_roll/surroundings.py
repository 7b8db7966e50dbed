"""The objects outside a loop that its trips add to or make output with. Stand-ins hold their places meanwhile."""

from __future__ import annotations

import contextlib
import enum
import io
import logging
import types
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from hopcompat import _compat, _context
from hopcompat._ir.host_calls import Action, Channel
from hopcompat._roll import outcomes, output
from hopcompat._roll.items import Items
from hopcompat._roll.output import StandIn
from hopcompat._roll.packing import Unrollable
from hopcompat._roll.sequences import Counted
from hopcompat._roll.sites import Growing
from hopcompat._state import paths
from hopcompat._state.paths import Slot
from hopcompat._state.routes import Route
from hopcompat._state.snapshot import Snapshot

Routes = tuple[Route, ...]
_AS_IT_IS = contextlib.nullcontext()
# Sharing one of these tells a body nothing.
_UNCHANGING = (type, types.FunctionType, types.ModuleType, types.MethodType, tuple, frozenset, enum.Enum)
_UNCHANGING_TOO = (*_UNCHANGING, types.BuiltinFunctionType, io.IOBase, logging.Logger, staticmethod, classmethod)


class Surroundings(NamedTuple):
    """What earlier traces of a loop have found. It holds no object of one call."""

    lists: tuple[tuple[Growing, Routes], ...] = ()
    sinks: tuple[tuple[StandIn, Routes], ...] = ()
    actions: list[Action] | None = None  # of the host calls, if the loop makes any

    def with_list(self, growing: Growing, routes: Routes = ()) -> Surroundings:
        known = {other.name: (other, old) for other, old in self.lists}
        routes = (*known.get(growing.name, (growing, ()))[1], *routes)
        return self._replace(lists=tuple({**known, growing.name: (growing, routes)}.values()))

    def with_sink(self, routes: Routes) -> Surroundings:
        return self._replace(sinks=(*self.sinks, (StandIn(len(self.sinks)), routes)))

    def with_channel(self) -> Surroundings:
        return self._replace(actions=self.actions or [])


NOTHING = Surroundings()


class Moved(Unrollable):
    """The routes of a plan lead to other things in this call."""


def _held(routes: Routes, body: Callable[..., object]) -> tuple[object, list[Slot]]:
    try:
        slots = [route.slot(body) for route in routes]
        values = [slot.get() for slot in slots]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise Moved from None
    if values[0] is paths.MISSING or any(value is not values[0] for value in values):
        raise Moved
    return values[0], slots


def standing_in(
    known: Surroundings, body: Callable[..., object], sequence: Counted, listens: bool
) -> contextlib.AbstractContextManager[None]:
    """An attempt to roll the loop runs in here. With `listens` it is the outermost, and can make output."""
    if known.lists or known.sinks or (listens and sequence.wrappers):
        return _with_stand_ins(known, body, sequence, listens)
    return outcomes.setting(listens=True, sinks=[], wrappers=[], items=sequence.sources) if listens else _AS_IT_IS


@contextlib.contextmanager
def _with_stand_ins(
    known: Surroundings, body: Callable[..., object], sequence: Counted, listens: bool
) -> Iterator[None]:
    lists = [(growing, *_held(routes, body)) for growing, routes in known.lists]
    sinks = [(stand_in, *_held(routes, body)) for stand_in, routes in known.sinks]
    if any(type(held) not in (list, Items) for _, held, _ in lists):
        raise Moved
    state, settings = outcomes.current, dict[str, object]()
    with contextlib.ExitStack() as stack:
        if listens:
            objects = [held for _, held, _ in sinks]
            settings |= {"listens": True, "sinks": objects, "wrappers": sequence.wrappers, "items": sequence.sources}
        if sinks or (listens and sequence.wrappers):
            settings["private"] = _private([held for _, held, _ in sinks], sequence, [held for _, held, _ in lists])
        if lists:
            settings["outer"] = state.outer | {growing.name: (growing, slots) for growing, _, slots in lists}
            settings["hidden"] = state.hidden | {id(held): growing for growing, held, _ in lists}
        for growing, held, slots in lists:
            if type(held) is list:  # Otherwise an export has left its stand-in there.
                stack.enter_context(_collecting(growing, held, slots))
        for stand_in, held, slots in sinks:
            for slot in slots:
                slot.set(stand_in)
                stack.callback(slot.set, held)
        with outcomes.setting(**settings):
            yield


@contextlib.contextmanager
def _collecting(growing: Growing, held: list[object], slots: list[Slot]) -> Iterator[None]:
    start = held[:] if growing.is_counted else held[len(held) - min(growing.lookback, len(held)) :]
    count, items = len(start), Items(start)
    items.is_outer = True
    for slot in slots:
        slot.set(items)
    try:
        yield
    finally:
        # An exported list may have a length that no Python list can have.
        stays = _compat.is_exporting() and not outcomes.current.in_trip and type(items.length()) is not int
        if stays:
            items.parts[:count] = held
        for slot in () if stays else slots:
            slot.set(held)
        held.extend([] if stays else items.plain()[count:])


def _private(sinks: Sequence[object], sequence: Counted, lists: Sequence[object]) -> dict[int, object]:
    """All that the bars and wrappers can change. Their code runs beside the graph, which must not depend on it."""
    owners = [*sinks, *(wrapper.owner for wrapper in sequence.wrappers)]
    roots = [*sinks, *(root for wrapper in sequence.wrappers for root in wrapper.roots)]
    items = Snapshot([*sequence.sources, *(part for sink in sinks for part in output.wrapped_by(sink))]).names
    reached = [value for value in Snapshot(roots).objects if id(value) not in items]
    private = {
        id(value): value for value in reached if paths.children(value) and not isinstance(value, _UNCHANGING_TOO)
    }
    if any(isinstance(value, Tensor) for value in reached) or not private.keys().isdisjoint(map(id, lists)):
        raise _shares(owners[0])
    return private | {id(owner): owner for owner in owners}


def _shares(owner: object) -> Unrollable:
    return Unrollable(f"The code of a {type(owner).__name__} runs between its trips, and reaches what they use.")


def check_trip(reached: Container[int]) -> None:
    """`reached` has the ids of all that the traced trip could reach."""
    state = outcomes.current
    for key in (key for key in state.hidden if key in reached):
        raise Unrollable(f"It adds to `{state.hidden[key].name}`, which a tuple or a method holds too.")
    for wrapper in state.wrappers:
        if id(wrapper.owner) in reached and not any(wrapper.owner is sink for sink in state.sinks):
            raise output.Wanted(wrapper.owner)
    if any(key in reached for key in state.private):
        raise _shares([*state.sinks, *(wrapper.owner for wrapper in state.wrappers)][0])


def channel_for(known: Surroundings) -> contextlib.AbstractContextManager[Channel | None]:
    """One call of an operator runs in here. A loop inside another uses the channel of that."""
    return _AS_IT_IS if known.actions is None else _with_channel(known.actions)


@contextlib.contextmanager
def _with_channel(actions: list[Action]) -> Iterator[Channel]:
    outcomes.current.said = 0
    with _context.setting(channel=(channel := Channel(actions))):
        yield channel
