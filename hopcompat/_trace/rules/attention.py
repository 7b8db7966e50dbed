"""Fused attention kernels draw their own dropout mask, which backward could not draw again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as fused

from hopcompat import _compat
from hopcompat._trace.session import current_session


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
) -> Tensor:
    """`scaled_dot_product_attention`, with a dropout of its own where the draws must repeat."""
    session = current_session()
    if session is None or not (dropout_p and session.scope.draws_from_seed):
        return fused(query, key, value, attn_mask, dropout_p, *args, **kwargs)
    query, key, value = map(autocast, (query, key, value))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, float("-inf")).to(query.dtype)
    elif attn_mask is not None:
        attn_mask = autocast(attn_mask)
    with _compat.disable_autocast():
        return _compat.attention_math(query, key, value, attn_mask, dropout_p, *args, **kwargs)


def autocast(tensor: Tensor) -> Tensor:
    """What autocast makes of an argument of an operator that it runs in the lower precision."""
    device = tensor.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
