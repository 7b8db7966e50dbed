"""The part of an autograd graph that lies between some tensors and others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from hopcompat import _compat
from hopcompat._compat.transforms import incoming_types, saved_values

Edge = tuple[Any, int]


class Between:
    def __init__(self, roots: Sequence[Tensor], wanted: Sequence[Tensor]) -> None:
        order = _upstream([root.grad_fn for root in roots])
        leaves = {id(node.variable): (node, 0) for node in order if hasattr(node, "variable")}
        self.ends: list[Edge | None] = [(t.grad_fn, t.output_nr) if t.grad_fn else leaves.get(id(t)) for t in wanted]
        self.nodes: dict[Node, int] = {}  # those that backward runs, numbered
        for node in order:
            if any(map(self._leads_on, node.next_functions)):
                self.nodes[node] = len(self.nodes)
        edges = [(root.grad_fn, root.output_nr) for root in roots]
        self.starts: list[Edge | None] = [edge if edge[0] in self.nodes else None for edge in edges]

    def _leads_on(self, edge: Edge) -> bool:
        return edge in self.ends or edge[0] in self.nodes

    @property
    def is_compiled(self) -> bool:
        return any(node.name() == "CompiledFunctionBackward" for node in self.nodes)

    @property
    def is_transparent(self) -> bool:
        """Whether `summary` has all that backward depends on. Only torch's generated nodes show what they hold."""
        return all(type(node).__module__ == "builtins" and node.name()[-1].isdigit() for node in self.nodes)

    def summary(self) -> tuple[list[object], list[Tensor]]:
        """What is equal for two graphs whose backward makes the same calls, and the tensors that those calls read."""
        tensors: list[Tensor] = []
        places: dict[object, int] = {}

        def described(value: object) -> object:
            if not isinstance(value, Tensor):
                return [*map(described, value)] if isinstance(value, tuple) else repr(value)
            tensors.append(value)
            return place_of(value)[2:], places.setdefault(place_of(value), len(places))

        def numbered(edge: Edge | None) -> object:
            return edge and (self.nodes.get(edge[0]), edge[1], [edge == end for end in self.ends])

        structure: list[object] = [*map(numbered, self.starts), [end and incoming_types(end[0]) for end in self.ends]]
        for node in self.nodes:
            following = [*map(numbered, node.next_functions)]
            structure.append((node.name(), incoming_types(node), following, described(saved_values(node))))
        return structure, tensors


def summary(roots: Sequence[Tensor], wanted: Sequence[Tensor]) -> tuple[list[object], list[Tensor]]:
    return Between(roots, wanted).summary()


def place_of(tensor: Tensor) -> tuple[object, ...]:
    """Equal for a saved result and the tensor that autograd hands out for it."""
    return (
        _compat.storage_of(_compat.inside_xla_wrapper(tensor)),
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
    )


def _upstream(roots: Sequence[Node | None]) -> list[Any]:
    """Each node comes after those that it hands gradients to."""
    order: list[Node] = []
    seen: set[Node] = set()
    pending = [(root, False) for root in roots]
    while pending:
        node, is_done = pending.pop()
        if node is not None and is_done:
            order.append(node)
        elif node is not None and node not in seen:
            seen.add(node)
            pending += [(node, True), *((following, False) for following, _ in node.next_functions)]
    return order
