"""Where each tensor that a function hands on comes from, and what that means after any number of trips.

A graph gives every result memory of its own. In Python a result may be an object that was there before, and two results
may be one object. These records say which, and hold no tensor, so that a kept program can keep them.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

# The name of the carry in which a `while_loop` counts its trips, if identities depend on their number
TRIPS = "(trips so far)"


class Origin(NamedTuple):
    """The tensor that a carry held at the start, one from outside, or one that the function made."""

    kind: Literal["start", "outside", "fresh"]
    number: int


@dataclass(frozen=True)
class Flow:
    """For each output of one function, the object that it is, and all that it may be or be a view of."""

    exact: tuple[Origin, ...]  # A fresh one has the number of the first output that is this object.
    possible: tuple[frozenset[Origin], ...]
    may_skip: bool = False  # whether trips after the first may do nothing

    def sources(self, output: int) -> list[int]:
        """The carries whose memory this output may have."""
        return [origin.number for origin in self.possible[output] if origin.kind == "start"]

    def upstream(self, outputs: Iterable[int]) -> set[int]:
        """The carries whose memory these outputs may have after one trip or more."""
        found: set[int] = set()
        stack = [source for output in outputs for source in self.sources(output)]
        while stack:
            if (carry := stack.pop()) not in found:
                found.add(carry)
                stack += self.sources(carry)
        return found

    def reach(self, output: int) -> frozenset[Origin]:
        """All whose memory this output may have after one trip or more."""
        return self.possible[output].union(*[self.possible[carry] for carry in self.upstream([output])])

    @property
    def period(self) -> int:
        """The number of trips after which the tensors that only change places are back in theirs."""
        lengths = []
        for first in range(len(self.exact)):
            origin, length = self.exact[first], 1
            while origin.kind == "start" and origin.number != first and length < len(self.exact):
                origin, length = self.exact[origin.number], length + 1
            lengths.append(length if origin == ("start", first) else 1)
        return math.lcm(*lengths)

    @property
    def horizon(self) -> int:
        """No greater number of trips leaves the objects in other places than one below this does."""
        return len(self.exact) + 1 + self.period

    def after(self, trips: int) -> list[Hashable]:
        """The origin of each carry after so many trips. A fresh one comes with the trip that made it."""
        if trips > (settled := len(self.exact) + 1):
            trips = settled + (trips - settled) % self.period
        held: list[Hashable] = [Origin("start", carry) for carry in range(len(self.exact))]
        for trip in range(trips):
            held = [
                held[o.number] if o.kind == "start" else o if o.kind == "outside" else (o, trip) for o in self.exact
            ]
        return held


@dataclass(frozen=True)
class Aliases:
    """What a program's results are to each other, and to its arguments. The outputs are the carries, then the rest."""

    flows: tuple[Flow, ...]  # of a loop's trip, or of each branch
    repeats: bool
    makes_a_trip: bool  # whether the caller knows that
    shared: frozenset[int]  # the carries that hold the user's own tensors, and no private copies
    buffers: frozenset[int]  # those of them that only change places, and that the loop writes in place
    outside: tuple[int | None, ...]  # for each tensor from outside, its position among the arguments
    length: int | None  # the position among the arguments of a tensor that has a row for each trip
    restores: bool  # whether any result is to be replaced by another object
    writes_start: bool = False  # whether it runs once, writes to a tensor that a place holds, and assigns that place
    tracked: frozenset[int] = frozenset()  # under `no_grad`, a branch's results that may be tensors that require grad
