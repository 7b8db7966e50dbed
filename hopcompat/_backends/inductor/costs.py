"""A rough guess at how long a GPU takes over a graph. It guides choices that change no result."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import torch
from torch.fx import Graph, Node

from hopcompat._ir.hoisting import is_view
from hopcompat._ir.records import Branch, Count, Spec, has_tag, nested, operand_specs, spec
from hopcompat._ir.simplify import READS, UPDATES
from hopcompat._ir.sizes import example

aten = torch.ops.aten

# Round figures for a recent data-centre GPU, in float32
_KERNEL_SECONDS = 2e-6
_FUSED_SECONDS = 1e-7
_BYTES_A_SECOND = 2e12
_PRODUCTS_A_SECOND = 1e13
_ASSUMED_TRIPS = 16  # of a nested while loop

_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}


def seconds(graph: Graph, size: Callable[[Count], int] = example) -> float:
    """`size` gives a symbolic size's value."""
    return sum(_seconds(node, size) for node in graph.nodes if node.op == "call_function")


def seconds_to_move(like: Spec, size: Callable[[Count], int] = example) -> float:
    return _elements(like, size) * like.dtype.itemsize / _BYTES_A_SECOND


def is_update(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in UPDATES


def _elements(like: Spec, size: Callable[[Count], int]) -> int:
    return math.prod(map(size, like.shape))


def _seconds(node: Node, size: Callable[[Count], int]) -> float:
    if node.target is nested:
        record = node.meta["record"]
        slowest = max(seconds(graph, size) for graph in record.graphs)
        if isinstance(record, Branch):
            return slowest
        return slowest * (size(operand_specs(node)[record.carries].shape[0]) if record.xs else _ASSUMED_TRIPS)
    if node.target is operator.getitem or is_view(node):
        return 0.0
    name, sources = getattr(node.target, "overloadpacket", None), [*map(spec, _tensors(node.all_input_nodes))]
    results = [*map(spec, _tensors([node] if "spec" in node.meta else list(node.users)))]
    if has_tag(node, torch.Tag.pointwise):  # It mostly fuses with what makes its operands.
        return _FUSED_SECONDS + sum(seconds_to_move(like, size) for like in results)
    moved = (
        sources[1:] if name in UPDATES else results if name in READS or name is aten.embedding else sources + results
    )
    products = _products(node, sources, results, size)
    return _KERNEL_SECONDS + sum(seconds_to_move(like, size) for like in moved) + products / _PRODUCTS_A_SECOND


def _tensors(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if "spec" in node.meta]


def _products(node: Node, sources: list[Spec], results: list[Spec], size: Callable[[Count], int]) -> int:
    """How many multiplications a matrix product, a convolution or an attention makes."""
    name, made = getattr(node.target, "overloadpacket", None), sum(_elements(like, size) for like in results)
    if name in _PRODUCTS:
        return made * size(sources[-1].shape[-2])
    if name in (aten.convolution, aten.convolution_backward):
        weight = sources[min(1 if name is aten.convolution else 2, len(sources) - 1)]
        return made * math.prod(map(size, weight.shape[1:]))
    if "attention" in str(name):
        return 2 * made * max(size(like.shape[2]) for like in sources if len(like.shape) == 4)
    return 0
