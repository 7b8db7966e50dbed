"""What conversion found out about each loop and `if`. Guards and the search for side effects pass it by."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from hopcompat._state.bytecode import RUNTIME as RUNTIME

# Variables whose names start like this hold a bool, or a 0-d tensor while they depend on one.
FLAG = "__flag"
# From this many trips on a loop is long: a list is rolled over, and staying Python is worth a warning.
LONG = 10
MANY_LAYERS = 32  # the same for a loop over unlike layers


class Growing(NamedTuple):
    """A list that a block adds to."""

    name: str
    at_front: bool = False
    lookback: int = 0  # how many of its newest items the block reads
    is_counted: bool = False  # whether the block reads its length


class Subscript(NamedTuple):
    """`x[:, t]`, where `t` follows the loop's index."""

    dim: int  # from the end, after an ellipsis
    position: int  # of `t` among the indices
    path: tuple[int, ...]  # to the index, in the loop's target
    collector: str | None = None  # for an assignment, the list that takes the values


@dataclass(eq=False)
class Site:
    """A loop or an `if`."""

    kind: str
    line: str
    assigned: tuple[str, ...] = ()
    carried: tuple[str, ...] = ()  # the assigned variables that a later trip, or what follows, may read
    read_after: frozenset[str] = frozenset()
    deleted: frozenset[str] = frozenset()
    written_later: frozenset[str] = frozenset()  # the variables whose tensors the code after a loop may write in place
    changed_later: frozenset[str] = frozenset()  # those whose lists, dicts and other objects it may change
    writes_others_later: bool = False  # whether it may write to what the loop names and does not assign
    with_other_names: frozenset[str] = frozenset()  # the variables that may start as a view or a second name
    escaping: frozenset[str] = frozenset()  # those that the code after a loop may return, store or hand to other code
    lists: tuple[Growing, ...] = ()
    latches: tuple[tuple[str, bool], ...] = ()  # each variable that a loop tests, and only ever sets to this value
    going: str | None = None  # the flag that says whether a loop makes another trip
    breaks: frozenset[str] = frozenset()  # a loop's own flag for `break`, or those that an `if` sets
    subscripts: tuple[Subscript, ...] = ()
    raises: tuple[str | None, ...] = (None, None)  # for each side of an `if`, the `raise` that it ends with
    obstacle: str = ""  # why a loop was not converted
    is_quiet: bool = False  # whether that is worth a warning only if the loop turns out to be long


@dataclass(eq=False)
class Notes:
    """What the traces of an `if`'s sides tell each other and what follows, by the keys of their results."""

    types: dict[Any, Any] = field(default_factory=dict)
    is_settled: bool = False  # whether a side has returned these types
    partial: set[Any] = field(default_factory=set)  # additions to a list that may not happen
    tied: set[Any] = field(default_factory=set)  # results that have another name too
    tied_outside: dict[int, tuple[Any, Tensor]] = field(default_factory=dict)
    parted: set[str] = field(default_factory=set)  # variables that get the copy of a container with another name
    originals: list[tuple[str, object]] = field(default_factory=list)  # of such copies


@dataclass(frozen=True)
class Layout:
    """How a flat list of tensors is cut into values: the key, the form and the number of tensors of each."""

    parts: tuple[tuple[object, Any, int], ...]


@dataclass(frozen=True)
class Signature:
    """All the plain values that a trace of a rolled scan depends on. A guard compares them at once."""

    values: tuple[object, ...]


@dataclass(eq=False)
class Policy:
    """Of one use of `roll`."""

    strict: bool = False
    warned: set[str] = field(default_factory=set)
    harmless: set[Site] = field(default_factory=set)  # long Python loops that were seen to change no tensor


# Converted code names a site by its position here.
sites: list[Site] = []
