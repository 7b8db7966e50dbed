"""A tensor that an earlier step of training has left in an attribute, and whose autograd graph is freed.

A loop or branch that may leave the attribute as it is takes that tensor as an operand. The engine would then visit the
old graph, and raise, although no gradient goes there.
"""

from __future__ import annotations

import collections

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from hopcompat import _compat
from hopcompat._compat import autograd
from hopcompat._trace.gradients.backward import nodes_behind

_MOST_NODES = 64  # A freed graph shows near its end, and a live one may be long.


class _Freed(torch.autograd.Function):
    """It hangs on the old graph's leaves, so that it runs in any backward that would have needed that graph."""

    @staticmethod
    def forward(ctx: FunctionCtx, name: str, value: Tensor, *leaves: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        vars(ctx).update(held_by=name, count=2 + len(leaves))
        return value.detach()

    @staticmethod
    def backward(ctx: FunctionCtx, cotangent: Tensor | None) -> tuple[None, ...]:
        if cotangent is not None:
            raise RuntimeError(
                f"Trying to backward through the graph a second time: `{vars(ctx)['held_by']}` is from before the last "
                "backward. Detach it between steps, or pass `retain_graph=True`."
            )
        return (None,) * vars(ctx)["count"]


_compat.never_a_frame(_Freed.backward)


def without_freed_graph(tensor: Tensor, name: str) -> Tensor:
    """The same value. If its graph is freed, backward raises only when a gradient comes to it, as Python's does."""
    pending = collections.deque([tensor.grad_fn])
    for _ in range(_MOST_NODES):
        if pending and (node := pending.popleft()) is not None:
            if autograd.is_freed(node):
                leaves = [getattr(behind, "variable", None) for behind in nodes_behind([tensor.grad_fn])]
                return _Freed.apply(name, tensor.detach(), *[leaf for leaf in leaves if isinstance(leaf, Tensor)])
            pending.extend([following for following, _ in node.next_functions if following is not None])
    return tensor
