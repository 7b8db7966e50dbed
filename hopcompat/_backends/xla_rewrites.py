"""The operators that torch_xla 2.9 gets wrong or cannot lower, each with what runs in its place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from hopcompat import _torch

aten = torch.ops.aten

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
}
