"""What staging makes. A program holds none of the user's tensors or objects, and never changes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph

from hopcompat._call import Tree
from hopcompat._ir.layouts import Order, in_order
from hopcompat._ir.records import Record, Spec
from hopcompat._program.padding import Padding
from hopcompat._results import Layout
from hopcompat._staging.assignments import Assigned
from hopcompat._staging.flow import Aliases
from hopcompat._state.paths import Slot
from hopcompat._trace.variables import Role
from hopcompat._transforms.vjp import Plan


class Arguments(NamedTuple):
    """What a program needs of one call."""

    tensors: list[Tensor]
    places: list[Slot]  # where the body assigns
    objects: Sequence[object] = ()  # for the program's `finish`


@dataclass(frozen=True, eq=False)
class Input:
    role: Role
    name: str
    spec: Spec
    sources: tuple[int, ...]  # positions among the arguments' tensors: one, or one for each layer, or none
    literal: Any  # a constant's values, a check's failure, or what the body does to the generator
    is_written: bool  # in place
    is_quiet: bool  # written behind autograd's back, as BatchNorm does
    writes: tuple[tuple[str, str], ...]  # the operator and the line of each write
    is_read_late: bool = False  # after a write to state, which it may be a second name of in a body around this one
    is_written_later: bool = False  # whether the code after a rolled loop may write to it in place


@dataclass(frozen=True, eq=False)
class Part:
    """A record, and how it is wired. A while loop has two parts: the first test, and the loop."""

    record: Record
    inputs: tuple[Input, ...]  # its operands, after a branch's index
    used: tuple[bool, ...]  # for each input, whether a result or a gradient depends on it
    outputs: tuple[Input | None, ...]  # whose next value each result is; None for what the function returns
    differentiable: tuple[bool, ...]
    plan: Plan | None  # None if no gradient flows
    has_items: bool  # whether its backward can tell a list's items that have no cotangent
    backward_state: tuple[
        Input, ...
    ]  # what backward writes. It is among the outputs, and has the place of a cotangent.
    failure: Exception | None  # what the body's own backward raised. As in a Python loop, only backward raises it.
    marked: Callable[[], Record]  # the record with marks, from which every other derivative comes
    is_transformed: bool  # whether it was staged under a transform or a forward-mode level. If so it has no plan.
    title: str  # in a log or a profile: the operator and the user's line
    vjps: tuple[Graph, ...]  # the derivative of each of the record's graphs, if it has a plan
    orders: tuple[Order | None, ...] = ()  # in memory, of the results that are not contiguous in Python
    padding: Padding | None = None  # if sizes vary
    items: frozenset[int] = frozenset()  # the positions of the inputs whose rows stand for the items of a list

    @cached_property
    def as_given(self) -> list[int | None]:
        """For each input that is one of the call's tensors as it is, the position of that."""
        roles = () if self.is_transformed else (Role.CARRY, Role.ROW, Role.CAPTURED)
        return [i.sources[0] if i.role in roles and i.sources and not i.is_written else None for i in self.inputs]

    def laid_out(self, results: list[Tensor]) -> list[Tensor]:
        """The record's results, with the strides that the Python loop gives them."""
        return [*map(in_order, results, self.orders)] if any(self.orders) else results


@dataclass(frozen=True, eq=False)
class Program:
    label: str
    parts: tuple[Part, ...]
    inputs: tuple[Input, ...]
    carries: tuple[Input, ...]  # the user's own, and then what the `places` hold
    index: int | None  # the position of a branch's index among the arguments' tensors
    result: Layout
    assigned: tuple[Assigned, ...] = ()  # for each of the arguments' places
    aliases: Aliases | None = None  # which results are, in Python, objects with other names
    finish: Callable[[Tree, Sequence[object]], Tree] | None = None  # from the call's `Ending`
    cause: str | None = None  # If it is a loop's first trip, why the loop could not be traced whole.

    @property
    def may_pause(self) -> bool:
        """Whether it is a while loop that stops when the buffers of its growing carries may be full."""
        return any(part.padding is not None and part.padding.wanted is not None for part in self.parts)
