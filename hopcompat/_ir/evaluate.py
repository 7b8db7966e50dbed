"""Runs a graph's calls, on whatever kind of tensor it is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from hopcompat._ir.records import Run, Size, inputs, nested

aten = torch.ops.aten

# A view that was legal for the traced strides need not be for the real ones. Nothing is written, so a copy will do.
_ANY_STRIDES = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}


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
        else:
            kwargs: Any = map_aggregate(node.kwargs, load)
            values[node] = apply(node, _ANY_STRIDES.get(node.target, node.target), args, kwargs)
    return list(args[0])
