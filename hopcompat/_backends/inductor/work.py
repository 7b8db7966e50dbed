"""A record as a tree of work on tensors, in which it is known who may overwrite what.

Work that *owns* a tensor is its last reader, and no other tensor shares its memory. Each result is owned by whoever
receives it, and is contiguous.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from hopcompat._backends.inductor.replay import Replays
from hopcompat._backends.inductor.steps import RowSource
from hopcompat._ir.records import Sized, Spec


@dataclass(eq=False)
class Block:
    """Compiled code without control flow. `call` takes the operands and then the dynamic sizes, in one list."""

    call: Callable[[list[Tensor | int]], Sequence[Tensor]]
    overwrites: dict[int, int]  # result -> the operand that holds it afterwards; `call` returns only the others
    is_capturable: bool  # in a CUDA graph
    has_run: bool = False  # Its first run loads and tunes kernels, which no capture allows.


@dataclass(eq=False)
class Copy:
    """A copy of each operand."""


@dataclass(eq=False)
class Chain:
    """Values are numbered as they appear: the operands, and then each stage's results."""

    stages: list[tuple[Work, list[int]]]
    results: list[int]


@dataclass(eq=False)
class While:
    """Owns its carries. `trip` is a `Step`'s graph, and runs while the first carry is true."""

    trip: Chain
    carries: int
    constants: list[int]
    replays: Replays | None
    idles: bool  # whether `trip` is that of `steps.idling`


@dataclass(eq=False)
class Scan:
    """Owns its carries. `trip` is a `Step`'s graph."""

    trip: Chain
    carries: int
    constants: list[int]
    replays: Replays | None
    sources: list[RowSource]
    rows: list[Spec]  # of the outputs, and then of the sources


@dataclass(eq=False)
class Switch:
    branches: list[Chain]


@dataclass(eq=False)
class Scope:
    """The work of a `Sized` record. The host reads its sizes."""

    record: Sized
    body: Chain


Work = Block | Copy | Chain | While | Scan | Switch | Scope


def parts(work: Work) -> Iterator[Work]:
    """`work`, and all the work inside it."""
    yield work
    match work:
        case Chain():
            inner: Sequence[Work] = [stage for stage, _ in work.stages]
        case While() | Scan():
            inner = [work.trip]
        case Switch():
            inner = work.branches
        case Scope():
            inner = [work.body]
        case _:
            inner = []
    for part in inner:
        yield from parts(part)
