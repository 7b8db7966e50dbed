"""The backward of a norm, in operators that `vmap` keeps differentiable.

Torch's batching rules compute the weight's gradient from the saved mean and deviation, which autograd takes for
constants. The derivative of that gradient, as MAML needs it, then misses how they depend on the input.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat import _compat
from hopcompat._ir.editing import results_of
from hopcompat._ir.marks import STOP
from hopcompat._ir.records import spec
from hopcompat._ir.tracer import mark_in_trace, trace_pure
from hopcompat._transforms.walk import called

aten = torch.ops.aten


def expanded_backward(node: Node) -> Graph | None:
    """A marked graph from `node.all_input_nodes` to its results, if it is such a backward."""
    if node.target is aten.native_layer_norm_backward.default:
        backward: Any = _layer_norm_backward
    elif node.target is aten.native_batch_norm_backward.default and node.args[7]:  # in training
        backward = _batch_norm_backward
    else:
        return None
    dtypes = {position: spec(result).dtype for result, position in results_of(node).items()}

    def function(tensors: list[Tensor]) -> list[Tensor | None]:
        results = enumerate(called(node, tensors, backward))
        return [result.to(dtypes[i]) if result is not None and i in dtypes else None for i, result in results]

    return trace_pure([function], [*map(spec, node.all_input_nodes)])[0][0]


def _layer_norm_backward(gradient: Tensor, x: Tensor, shape: list[int], _: Tensor, rstd: Tensor, *rest: object) -> Any:
    mean, variance = _moments(x, [*range(-len(shape), 0)])
    # It is not told `eps`. The saved deviation gives the value, and the variance gives the derivatives.
    rstd = (_constant(rstd).to(mean.dtype) ** -2 + (variance - _constant(variance))).rsqrt()
    return _compat.decomposition_table[aten.native_layer_norm_backward.default](gradient, x, shape, mean, rstd, *rest)


def _batch_norm_backward(gradient: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    *_, eps, wanted = rest
    mean, variance = (moment.flatten() for moment in _moments(x, [0, *range(2, x.dim())]))
    decomposition = _compat.decomposition_table[aten.native_batch_norm_backward.default]
    return decomposition(gradient, x, weight, None, None, mean, (variance + eps).rsqrt(), True, eps, wanted)


def _moments(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = x.mean(dims, keepdim=True)
    return mean, (x - mean).square().mean(dims, keepdim=True)


def _constant(tensor: Tensor) -> Tensor:
    return mark_in_trace(STOP, [tensor])[0]
