"""What an operator hands on to be lowered: functions over flat lists of tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

# Tensors and Nones, in the user's containers
Tree = Any
# (carry, x) -> (carry, result)
Function = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], Tree]]

# "scan" runs its one function for each row of `xs`.
# "while" has two, each of which returns the predicate as its first carry: a trip, and the test before the first trip.
# "branch" runs the function that `index` chooses.
# "inline" runs its one function once.
# "trip" does too. It is a loop's first trip, which takes the first row of any `xs`.
# "probe" does too, for its result alone: what it writes is dropped.
Kind = Literal["scan", "while", "branch", "inline", "trip", "probe"]


class Ending(NamedTuple):
    """What an operator does with its functions' result. A kept program is given each call's own `objects`."""

    objects: Sequence[object]
    finish: Callable[[Tree, Sequence[object]], Tree]  # It holds nothing of the user's.


class Use(NamedTuple):
    """What the user's code does with a tensor that a loop carries for a variable or an attribute."""

    is_read_later: bool = True
    is_written_later: bool = False  # in place, by the code after the loop
    has_other_names: bool = False  # whether the code shows a second name for the tensor that it starts from
    starts_private: bool = False  # whether nothing else can hold that tensor
    is_in_object: bool = False  # whether it is part of a list, a dict or a dataclass


class References(NamedTuple):
    """Says that a loop's carries are a Python loop's variables, which hold the user's own tensors and no copies."""

    uses: tuple[Use | None, ...]  # for the first carries; None for a number
    writes_others_later: bool  # whether the code after the loop writes in place to something else that the loop names
    settled: int  # how many trips have run in Python since a trace asked for that
    makes_a_trip: bool
    has_tracked_items: bool  # under `no_grad`, whether a row stands for an item of a list that requires grad


@dataclass
class Call:
    """One use of an operator."""

    kind: Kind
    label: str
    functions: Sequence[Function]
    carry: Sequence[Tensor] = ()
    xs: Sequence[Tensor] = ()
    layers: Sequence[Sequence[Tensor]] = ()  # for each tensor that differs between trips, the one of each trip
    index: Tensor | None = None
    checkpoints: int | None = None
    carry_names: Sequence[str] = ()
    xs_names: Sequence[str] = ()
    rebound: int = 0  # how many of the last carries are not the user's own, but assignments
    unroll: int = 1
    first_trip: Function | None = None  # what to trace in the loop's place if its first trip changes a type
    met: tuple[Hashable, ...] = ()  # the states from which earlier trips changed one
    line: str | None = None  # where the user wrote it, if that is not on the stack
    cause: str | None = None  # of a "trip": why the loop could not be traced whole
    capture: Callable[[Any], Any] | None = None  # traces the call in the driver's place, and gives the real one
    length: int = 0  # of a scan without `xs`, whose rows are the layers' tensors and numbers
    ending: Ending | None = None
    note: str = ""  # for `explain`
    fills_lists: bool = False  # whether each `y` of a scan holds a trip's items of a Python list, along dimension 0
    reads_lists: bool = False  # whether the rows of `xs` are the items of Python lists
    references: References | None = None
    most_trips: int | torch.SymInt | None = None  # of a while loop, if that is known

    @property
    def trips(self) -> int:
        """Of a scan."""
        return self.xs[0].shape[0] if self.xs else self.length

    @property
    def repeats(self) -> bool:
        return self.kind in ("scan", "while")

    @property
    def index_device(self) -> torch.device:
        return torch.device("cpu") if self.index is None else self.index.device


class Revised(BaseException):
    """A function of a call raises this once it has learnt something that the functions before it must allow for."""


class Peeled(NamedTuple):
    """The result of a "trip". The rest of the loop has not run."""

    result: Tree
    cause: str  # why the loop could not be traced whole
    met: tuple[Hashable, ...]
    undo: Callable[[], None]


class Paused(NamedTuple):
    """The result of a while loop that has stopped because its buffers may be full. It is to be called again."""

    trips: int
    may_test_again: bool  # whether its test neither writes nor draws


class Request(NamedTuple):
    """A call that is not built yet. Where a kept program fits `given`, it never is."""

    body: Callable[..., object]  # the user's function, which tells one loop from another
    given: tuple[object, ...]  # all that the call is built from: functions, tensors, structures and options
    build: Callable[[], Call]
