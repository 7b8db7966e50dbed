"""The operators that torch_xla 2.9 gets wrong or cannot lower, each with what runs in its place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch_xla.debug import metrics

from hopcompat import _torch
from hopcompat._errors import TraceError, fail

aten = torch.ops.aten


def _over_all_dims(reduce: Any) -> Callable[..., Tensor]:
    """An empty list of dimensions means all of them. torch_xla takes it for none."""
    return lambda x, dim=(), *args, **kwargs: reduce(x, dim or list(range(x.dim())), *args, **kwargs)


_DECOMPOSED = (
    # XLA writes the biased variance to `running_var`, and its backward raises in eval mode.
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
    aten._native_batch_norm_legit.no_stats,
    aten.native_batch_norm.default,
    aten.native_batch_norm_backward.default,
)

REWRITES: dict[Any, Callable[..., Any]] = {
    **{operator: _torch.decomposition_table[operator] for operator in _DECOMPOSED},
    # torch_xla's `copy` writes to its first argument.
    aten.copy.default: lambda like, source, *_: source.to(like.dtype).expand(like.shape),
    aten.amax.default: _over_all_dims(aten.amax.default),
    aten.amin.default: _over_all_dims(aten.amin.default),
}


def apply_on_xla(node: Node, target: Any, args: Any, kwargs: Any) -> Any:
    """What torch_xla cannot lower it computes on the CPU, at once, which would freeze the result into the graph."""
    like = node.meta.get("spec")
    reason = "it has no XLA lowering"
    for function in filter(None, (REWRITES.get(target, target), _torch.decomposition_table.get(target))):
        before = _fallbacks()
        try:
            result = function(*args, **kwargs)
        except RuntimeError as error:
            reason = str(error).splitlines()[0]
            continue
        if _fallbacks() != before:
            continue
        if like is None or 0 in like.shape:
            return result
        if result.shape == like.shape:
            return result.to(like.dtype)
        reason = "its result has the wrong shape"
    fail(
        TraceError,
        f"torch_xla cannot put `{target}` inside a loop or branch: {reason}.\n"
        "Move the call out of the body, or write it with operators that XLA lowers.",
    )


def _fallbacks() -> int:
    return sum(metrics.counter_value(name) or 0 for name in metrics.executed_fallback_ops())
