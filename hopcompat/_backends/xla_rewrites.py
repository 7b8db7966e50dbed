"""The operators that torch_xla 2.9 gets wrong or cannot lower, each with what runs in its place."""

from __future__ import annotations

from collections.abc import Callable
from operator import getitem
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode
from torch_xla.debug import metrics

from hopcompat import _compat
from hopcompat._backends import xla_gamma, xla_quantization, xla_solvers
from hopcompat._errors import TraceError, fail

aten = torch.ops.aten


def _over_all_dims(reduce: Any) -> Callable[..., Tensor]:
    """An empty list of dimensions means all of them. torch_xla takes it for none."""
    return lambda x, dim=(), *args, **kwargs: reduce(x, dim or list(range(x.dim())), *args, **kwargs)


def _aminmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    dims = list(range(x.dim())) if dim is None else [dim]
    return x.amin(dims, keepdim), x.amax(dims, keepdim)


def _weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    along = (grad * v).sum([other for other in range(v.dim()) if other != dim], keepdim=True) / norms
    return g / norms * (grad - v * along / norms), along


def _cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """torch_xla calls the indices int64, but computes int32."""
    values, indices = aten.cummax(x, dim)
    return values, indices + torch.zeros_like(x, dtype=torch.int64)


def own_node(tensor: Tensor) -> Tensor:
    """The same value, from a node of the lazy graph that has no other result.

    `index_copy`, `index_add` and `index_fill` end the process if their index is one of a node's several results.
    """
    return tensor | tensor if tensor.dtype in (torch.int32, torch.int64) else tensor


_DECOMPOSED = (
    # XLA writes the biased variance to `running_var`, and its backward raises in eval mode.
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
    aten._native_batch_norm_legit.no_stats,
    aten.native_batch_norm.default,
    aten.native_batch_norm_backward.default,
)

REWRITES: dict[Any, Callable[..., Any]] = {
    **{operator: _compat.decomposition_table[operator] for operator in _DECOMPOSED},
    # torch_xla's `copy` writes to its first argument.
    aten.copy.default: lambda like, source, *_: source.to(like.dtype).expand(like.shape),
    aten.amax.default: _over_all_dims(aten.amax.default),
    aten.amin.default: _over_all_dims(aten.amin.default),
    aten.aminmax.default: _aminmax,
    aten.cummax.default: _cummax,
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    **xla_gamma.REWRITES,
    **xla_quantization.REWRITES,
    **xla_solvers.REWRITES,
}


class RightBatchNorm(TorchFunctionMode):
    """The rewrite of BatchNorm, for code that runs on XLA without being lowered."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm:
            return func(*args, **(kwargs or {}))
        # `F.batch_norm` hands a mode its first three arguments by position and the rest by name.
        x, mean, var = args
        if mean is None:
            return func(*args, **kwargs)
        options = [kwargs[name] for name in ("training", "momentum", "eps")]
        rewrite = REWRITES[aten._native_batch_norm_legit_functional.default]
        output, _, _, new_mean, new_var = rewrite(x, kwargs["weight"], kwargs["bias"], mean, var, *options)
        if kwargs["training"]:
            mean.copy_(new_mean.detach())
            var.copy_(new_var.detach())
        return output


def apply_on_xla(node: Node, target: Any, args: Any, kwargs: Any) -> Any:
    """What torch_xla cannot lower it computes on the CPU, at once, which would freeze the result into the graph."""
    like = node.meta.get("spec")
    reason = "it has no XLA lowering"
    for function in filter(None, (REWRITES.get(target, target), _compat.decomposition_table.get(target))):
        before = _fallbacks()
        try:
            result = function(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            reason = str(error).partition("\n")[0]
            continue
        if _fallbacks() != before or (result is None and like is not None):
            continue
        # What BatchNorm saves in eval mode is empty or not, depending on who computes it, and is never read.
        if like is None or 0 in like.shape or 0 in result.shape:
            return result
        if result.shape == like.shape:
            return own_node(result.to(like.dtype)) if target is getitem else result.to(like.dtype)
        reason = "its result has the wrong shape"
    culprit = node.all_input_nodes[0].target if target is getitem else target
    fail(
        TraceError,
        f"torch_xla cannot put `{culprit}` inside a loop or branch: {reason}.\n"
        "Move the call out of the body, or write it with operators that XLA lowers.",
    )


def _fallbacks() -> int:
    return sum(metrics.counter_value(name) or 0 for name in metrics.executed_fallback_ops())
