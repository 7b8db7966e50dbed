"""A rolled loop carries copies of lists, dicts and dataclasses. These checks find the loops that could tell."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from hopcompat import _compat, _context, _trees
from hopcompat._roll import outcomes
from hopcompat._roll.aliases import active_session
from hopcompat._roll.packing import Unrollable
from hopcompat._roll.sites import Notes, Site
from hopcompat._roll.variables import shown
from hopcompat._staging import identity
from hopcompat._trace.numbers import Number, kind_of
from hopcompat._trace.session import current_session
from hopcompat._trees import containers


class Shared(Unrollable):
    """The trip changes an object in place, or hands it back, so that it must not get a copy.

    `position` is that of the object among the variable's `containers`, if it is not the variable's whole value.
    `others` are further variables whose whole value the trip hands back.
    """

    def __init__(self, name: str, position: int = 0, others: Iterable[str] = ()) -> None:
        super().__init__(f"It changes `{name}` in place.")
        self.name, self.position, self.others = name, position, frozenset(others)


def _mutable(value: object) -> list[object]:
    return [node for node in containers(value) if not isinstance(node, tuple)]


def _holds(items: Iterable[object], item: object) -> bool:
    return any(other is item for other in items)


class _Watched:
    def __init__(self, name: str, container: object) -> None:
        self.name, self.container, self._children = name, container, _trees.children(container) or []

    @property
    def has_changed(self) -> bool:
        children = _trees.children(self.container) or []
        return len(children) != len(self._children) or not all(map(operator.is_, children, self._children))


@dataclass
class Copies:
    """What a traced trip, or one side of an `if`, has done with containers."""

    parted: list[_Watched] = field(default_factory=list)  # Each has a copy, or is one, where Python has one object.
    compared: list[object] = field(default_factory=list)  # with `is`
    listed: list[tuple[str, object]] = field(default_factory=list)  # added to a list

    def check(self) -> None:
        for watched in self.parted:
            if watched.has_changed or _holds(self.compared, watched.container):
                raise _refusal(watched.name)


def _refusal(name: str) -> Unrollable:
    return Unrollable(
        f"`{shown(name)}` holds an object that has another name too, and that may be changed or tested with `is`. "
        "Make a new object for each change, or keep its tensors in variables."
    )


def _current() -> Copies:
    copies = outcomes.current.copies
    return copies if isinstance(copies, Copies) else Copies()


def identical(a: object, b: object) -> bool | Number:
    """`a is b`, where either may stand for a value that changes from trip to trip."""
    if a is b:
        return True
    if type(a) is Number or type(b) is Number:
        return kind_of(a) is kind_of(b) and (a == b if type(a) is Number else b == a)
    if outcomes.current.in_trip and isinstance(a, Tensor) and isinstance(b, Tensor):
        identity.note_comparison(a, b)
    elif outcomes.current.in_trip and type(a) is type(b):
        _current().compared += [a, b]
    return False


def distinct(a: object, b: object) -> bool | Number:
    """`a is not b`."""
    answer = identical(a, b)
    return answer ^ True


def note_items(name: str, items: Iterable[object]) -> None:
    _current().listed += [(name, node) for item in items for node in _mutable(item)]


def note_side(notes: Notes, values: Mapping[str, object], around: object, is_real: bool) -> None:
    """As a side of an `if` ends. `around` has the copies of the trip or the side around it."""
    own, older = _current(), active_session().scope.names
    own.check()
    if isinstance(around, Copies):
        around.compared += own.compared
        around.listed += own.listed
    parted = [watched.container for watched in own.parted]
    nodes = [(name, node) for name, value in values.items() for node in _mutable(value)] if is_real else []
    for position, (_, node) in enumerate(nodes):
        if id(node) in older or _holds([*parted, *(other for _, other in nodes[:position])], node):
            notes.parted.update(other for other, held in nodes if held is node)
    everything = [*nodes, *own.listed, *((watched.name, watched.container) for watched in own.parted)]
    notes.originals += [(name, node) for name, node in everything if id(node) in older]


def part(notes: Notes, values: Mapping[str, object]) -> None:
    """After the `if`, whose results are `values`."""
    copies = [(name, node) for name in notes.parted for node in _mutable(values.get(name))]
    _current().parted += [_Watched(name, node) for name, node in (*copies, *notes.originals)]


def copying(values: Mapping[str, object]) -> contextlib.AbstractContextManager[None]:
    """While a loop carries copies of these variables' containers, its body must assign nothing to the originals."""
    nodes = [
        (shown(name), node)
        for name, value in values.items()
        if not isinstance(value, (Tensor, int, float))
        for node in _mutable(value)
    ]
    kept = _mutable(outcomes.current.kept) if nodes else []
    nodes = [(name, node) for name, node in nodes if not _holds(kept, node)]
    return _context.setting(carried=(current_session(), nodes)) if nodes else contextlib.nullcontext()


def _may_part_from_copy(node: object, outlives_loop: bool) -> bool:
    """Whether it is older than the running loops, and they change it, or the code after them may."""
    if id(node) not in outcomes.current.oldest:
        return False
    is_frozen = isinstance(node, tuple) or getattr(getattr(node, "__dataclass_params__", None), "frozen", False)
    is_changed = any(isinstance(leaf, (_compat.FunctionalTensor, Number)) for leaf in _trees.leaves(node))
    return is_changed or (outlives_loop and not is_frozen and not _compat.is_exporting())


class Start:
    """The containers that a trip has been given for its carried variables."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self._kept = [node for value in outcomes.current.kept for node in containers(value)]
        self._given = {name: [_Watched(name, node) for node in containers(value)] for name, value in values.items()}

    def check(self, site: Site, values: Mapping[str, object], settled: int) -> None:
        """`values` are those that the trip has left."""
        copies, outside = _current(), active_session().scope.names
        copies.check()
        given = [w for watchers in self._given.values() for w in watchers if not _holds(self._kept, w.container)]
        touched = [w for w in given if w.has_changed or _holds(copies.compared, w.container)]
        for name, watchers in self._given.items():
            for position, (watched, node) in enumerate(zip(watchers, containers(values[name]))):
                is_plain = isinstance(node, (list, dict)) or dataclasses.is_dataclass(node)
                if watched.container is node and watched in given and (is_plain or watched in touched):
                    raise Shared(name, position)
        new = [(name, node) for name in self._given for node in containers(values[name])]
        new = [(name, node) for name, node in new if not _holds(self._kept, node)]
        older = [watched.container for watched in (*given, *copies.parted)]
        names = {watched.name for watched in touched}
        for name, node in new:
            is_own = not _holds(older, node) and id(node) not in outside
            is_own &= sum(other is node for _, other in new) == 1
            is_seen = bool(names) if isinstance(node, tuple) and name in names else not isinstance(node, tuple)
            if not is_own and is_seen and (names or name in site.changed_later):
                raise _refusal(name)
        for name, node in (*new, *((watched.name, watched.container) for watched in copies.parted)):
            is_copied = name in self._given and not _holds(self._kept, node)
            if is_copied and _may_part_from_copy(node, name in site.read_after):
                raise _refusal(name)
        carried = [*(watched.container for watched in given), *(node for _, node in new)]
        for name, node in copies.listed:
            if id(node) in outside or (touched and _holds(carried, node)):
                raise _refusal(name)
        if touched and not settled:
            raise identity.Unsettled(f"It changes `{shown(touched[0].name)}` in place, and then assigns it.")
