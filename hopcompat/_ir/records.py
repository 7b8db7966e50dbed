"""The two primitives. A back end sees these and flat lists of tensors, nothing else.

A graph is an `fx.Graph` of non-mutating ATen calls whose meaning does not depend on strides. Each node that gives a
tensor has a `Spec` in `meta["spec"]`, and one whose kernel expects a layout has it in `meta["orders"]`. A nested record
is a node whose target is `nested`. Nodes of two graphs that were cut from one trace have the same `meta["origin"]` if
they are the same call.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat import _compat
from hopcompat._state.specs import Spec

T = TypeVar("T")
Count = int | torch.SymInt


@dataclass(frozen=True, eq=False)
class Size:
    """A symbolic number among a node's arguments. It belongs to the shape environment of the surrounding trace."""

    value: Any

    def __repr__(self) -> str:
        return str(self.value)


class _Remembers:
    """A record never changes. Each level of nesting would otherwise repeat the work on the levels below it."""

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        known: dict[Hashable, T] = vars(self).setdefault("_known", {})
        if key not in known:
            known[key] = make()
        return known[key]


@dataclass(frozen=True, eq=False)
class Loop(_Remembers):
    """`step` maps `(*carries, *x, *constants)` to `(*carries, *y)`.

    With `xs > 0` it runs once for each row of the next `xs` operands, and stacks each `y`. With `xs == 0` it runs
    while the first carry, one boolean, is true, and has no `y`. Written state and the random seed are carries.
    """

    step: Graph
    carries: int
    xs: int = 0
    unroll: int = 1  # steps to a trip; a hint for speed that changes no result
    checkpoints: int | None = None  # how many states a backward of it may keep
    most_trips: Size | int | None = None  # after which the first carry is sure to be false, if that is known

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.step,)


@dataclass(frozen=True, eq=False)
class Branch(_Remembers):
    """The first operand is an int64 index, known to be in range. That graph runs on the other operands."""

    graphs: tuple[Graph, ...]


class Requirement(NamedTuple):
    """What a graph takes for granted about local sizes."""

    condition: Size
    line: str
    is_guess: bool = False  # whether it has answered a question, and no operator demands it

    @property
    def message(self) -> str:
        return (
            f"The code at {self.line} has met a size that it does not allow for. A size that varies must be large "
            "enough for its indices and reductions, and match the sizes that it is combined with.\n"
            "It is neither broadcast nor squeezed when it is 1: use `expand` or `reshape` for that."
        )


@dataclass(frozen=True, eq=False)
class Sized(Branch):
    """It has one graph, which may use `sizes`. The first operand is a vector of their values, on the host.

    It raises unless all that it `requires` holds. No operand or result has one of these sizes in its shape.
    """

    sizes: tuple[torch.SymInt, ...] = ()
    requires: tuple[Requirement, ...] = ()

    @property
    def symbols(self) -> list[Hashable]:
        return [size.node.expr for size in self.sizes]


Record = Loop | Branch
Run = Callable[[Record, Sequence[Tensor]], list[Tensor]]


def nested(*operands: Tensor) -> list[Tensor]:
    """The target of a node that runs `meta["record"]`. Only an interpreter of graphs gives it meaning."""
    raise NotImplementedError


def inputs(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def outputs(graph: Graph) -> list[Any]:
    """Nodes, or None where a derivative is known to be zero."""
    return list(next(iter(reversed(graph.nodes))).args[0])


def spec(node: Node) -> Spec:
    return node.meta["spec"]


def operand_specs(node: Any) -> list[Spec]:
    """Of a node that runs a record."""
    return [spec(operand) for operand in node.args]


def is_inexact(like: Tensor | Spec) -> bool:
    return like.dtype.is_floating_point or like.dtype.is_complex


def result_specs(record: Record, operands: Sequence[Tensor] | Sequence[Spec]) -> list[Spec]:
    specs = [spec(node) for node in outputs(record.graphs[0])]
    if isinstance(record, Loop):
        specs[record.carries :] = [y.stacked(operands[record.carries].shape[0]) for y in specs[record.carries :]]
    return specs


def with_graphs(record: Record, graphs: Iterable[Graph]) -> Record:
    """A record of the same kind and options."""
    return (
        replace(record, graphs=tuple(graphs))
        if isinstance(record, Branch)
        else replace(record, step=next(iter(graphs)))
    )


def row(stack: Tensor, index: Tensor) -> Tensor:
    return stack.index_select(0, index.to(stack.device).reshape(1)).squeeze(0)


def counter_device(operands: Sequence[Tensor | Spec]) -> torch.device:
    return next((operand.device for operand in operands if operand.device.type != "cpu"), torch.device("cpu"))


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def is_random(node: Node) -> bool:
    return has_tag(node, torch.Tag.nondeterministic_seeded)


def draws(node: Node) -> bool:
    """Whether a call uses torch's generator. Attention and dropout count as random even where they are switched off."""
    if not is_random(node):
        return False
    arguments = _compat.bound_arguments(node.target, node.args, dict(node.kwargs))
    return arguments.get("dropout_p") != 0 and arguments.get("train") is not False


def has_draws(record: Record) -> bool:
    return any(map(draws, all_nodes(record)))


def all_nodes(record: Record) -> list[Node]:
    """The nodes of a record, and of the records inside it."""
    nodes = [node for graph in record.graphs for node in graph.nodes]
    return nodes + [inner for node in nodes if node.target is nested for inner in all_nodes(node.meta["record"])]
