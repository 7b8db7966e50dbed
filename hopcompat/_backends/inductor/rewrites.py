"""Operators that Inductor runs wrongly, or slowly on the CPU, each in a form that suits it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

aten = torch.ops.aten


def apply_rewritten(node: Node, target: Any, args: Any, kwargs: Any) -> Any:
    """Each rewrite gives None for the arguments that it does not suit."""
    if target is aten.matmul.default:
        return _product_over_steps(*args)
    result = _REWRITES[target](node, *args) if target in _REWRITES and args[0].is_cpu and not kwargs else None
    return target(*args, **kwargs) if result is None else result


def _product_over_steps(stack: Tensor, weights: Tensor) -> Tensor:
    """Only batching makes a `matmul`. Torch's own cannot be traced with a symbol for the length (2.11)."""
    return stack.flatten(0, 1).mm(weights).view(*stack.shape[:2], weights.shape[1])


def _tanh(node: Node, x: Tensor) -> Tensor | None:
    """The rational approximation that Eigen and XLA use, good to a few units in the last place."""
    if x.dtype != torch.float32:
        return None
    x = x.clamp(-7.90531110763549805, 7.90531110763549805)
    square = x * x
    above: Any = -2.76076847742355e-16
    for term in (2.00018790482477e-13, -8.60467152213735e-11, 5.12229709037114e-08, 1.48572235717979e-05):
        above = above * square + term
    above = (above * square + 6.37261928875436e-04) * square + 4.89352455891786e-03
    below = ((1.19825839466702e-06 * square + 1.18534705686654e-04) * square + 2.26843463243900e-03) * square
    return x * above / (below + 4.89352518554385e-03)


def _max_pool_backward(node: Node, gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
    """Inductor would have each element of `x` search for the windows that chose it."""
    zeros = gradient.new_zeros(*x.shape[:-2], x.shape[-2] * x.shape[-1])
    return zeros.scatter_add(-1, options[-1].flatten(-2), gradient.flatten(-2)).view(x.shape)


_REWRITES: dict[Any, Callable[..., Tensor | None]] = {
    aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
    aten.tanh.default: _tanh,
}
