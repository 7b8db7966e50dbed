"""What autograd knew about a body, and its pure graph has lost: `detach`, `no_grad` and custom `Function`s.

A marked graph says so in nodes whose target is `marked`. Such a node returns its first arguments unchanged, and its
`meta["rule"]` says what their derivative is. Every other node has the derivative of its operator, and `aten.detach` is
an alias. Transforms read and write marked graphs. A back end never sees one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from torch.fx import Graph

from hopcompat._ir.editing import results_of, with_records
from hopcompat._ir.passes import extract
from hopcompat._ir.records import inputs, outputs

Mode = Literal["reverse", "forward"]


@dataclass(frozen=True)
class Follows:
    """One value. In each mode it has the derivative of the argument at that position, or none."""

    reverse: int | None
    forward: int | None
    results = 1

    def sources(self, mode: Mode, count: int) -> range:
        position = self.reverse if mode == "reverse" else self.forward
        return range(0) if position is None else range(position, position + 1)


@dataclass(frozen=True)
class Refused:
    """One value, which depends on the other arguments in a way that cannot be differentiated."""

    message: str
    line: str
    results = 1

    def sources(self, mode: Mode, count: int) -> range:
        return range(1, count)


@dataclass(frozen=True, eq=False)
class Custom:
    """The arguments are a `Function`'s results, its inputs, and whatever else its two methods read.

    Each method is a marked graph, made when it is first asked for, that takes those arguments first. `backward` then
    takes a cotangent for each result, and gives a gradient or None for each input. `jvp` goes the other way.
    """

    results: int
    inputs: int
    backward: Callable[[], Graph] | None  # None if no input required grad
    jvp: Callable[[], Graph]

    def sources(self, mode: Mode, count: int) -> range:
        is_cut = mode == "reverse" and self.backward is None
        return range(0) if is_cut else range(self.results, self.results + self.inputs)


Rule = Follows | Refused | Custom
STOP = Follows(None, None)


def marked(*arguments: Tensor) -> list[Tensor]:
    """The target of a node that has a `meta["rule"]`."""
    raise NotImplementedError


def unmarked(graph: Graph) -> Graph:
    """The same values, without what only their derivatives needed."""
    graph = with_records(graph, unmarked)
    for node in graph.find_nodes(op="call_function", target=marked):
        for result, position in results_of(node).items():
            result.replace_all_uses_with(node.args[position or 0])
    return extract(graph, inputs(graph), outputs(graph))
