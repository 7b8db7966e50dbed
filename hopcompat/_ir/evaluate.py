"""Runs a graph's calls, on whatever kind of tensor it is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from hopcompat._ir import layouts, tracer
from hopcompat._ir.marks import marked
from hopcompat._ir.records import Run, Size, inputs, nested

aten = torch.ops.aten

# A view that was legal for the traced strides need not be for the real ones. Nothing is written, so a copy will do.
ANY_STRIDES = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}


def evaluate(
    graph: Graph,
    arguments: Sequence[Tensor | None],
    run: Run,
    *,
    apply: Callable[[Node, Any, Any, Any], Any] = lambda node, target, args, kwargs: target(*args, **kwargs),
    constant: Callable[[Any], Any] = lambda value: value.value if isinstance(value, Size) else value,
) -> list[Any]:
    """`run` takes nested records, `apply` makes each other call, and `constant` maps what is not a tensor.

    An argument that the graph does not read may be None.
    """
    values: dict[Node, Any] = dict(zip(inputs(graph), arguments, strict=True))

    def load(argument: Any) -> Any:
        return values[argument] if isinstance(argument, Node) else constant(argument)

    for node in graph.nodes:
        if node.op == "placeholder":
            continue
        args: Any = map_aggregate(node.args, load)
        if node.op == "output":
            break
        if node.target is nested:
            values[node] = run(node.meta["record"], args)
        elif node.target is marked:
            values[node] = tracer.mark_in_trace(node.meta["rule"], args)
        else:
            args, kwargs = conformed(node, args, map_aggregate(node.kwargs, load))
            values[node] = apply(node, ANY_STRIDES.get(node.target, node.target), args, kwargs)
    return list(args[0])


def conformed(node: Node, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments for `node`'s operator, laid out as its kernel expects. Whatever calls one itself needs this."""
    if not (orders := node.meta.get("orders")):
        return args, kwargs
    positional = tuple(_conformed(value, orders.get(position)) for position, value in enumerate(args))
    return positional, {name: _conformed(value, orders.get(name)) for name, value in kwargs.items()}


def _conformed(value: Any, order: Any) -> Any:
    if isinstance(order, list):
        return [_conformed(item, item_order) for item, item_order in zip(value, order, strict=True)]
    if order is None or value is None:
        return value
    if tracer.current() is not None and layouts.order_of(value) == order:
        return value  # The new graph notes the same order.
    return layouts.laid_out(value, order)
