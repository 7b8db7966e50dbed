"""Recurrent cells on CUDA, in plain arithmetic.

Torch's fused kernels for them fuse with nothing else, and the GRU's cannot be traced with a size that varies. Like
those kernels, these compute the gates of half-precision cells in float32.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hopcompat import _compat
from hopcompat._trace.rules.attention import autocast


def lstm_cell(
    input: Tensor,
    hx: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if len(hx) != 2 or not _is_fused(input, hx, w_hh):
        return torch.lstm_cell(input, list(hx), w_ih, w_hh, b_ih, b_hh)
    h, c = map(autocast, hx)
    from_x, from_h = _product(input, w_ih, b_ih), _product(h, w_hh, b_hh)
    with _compat.disable_autocast():
        keep_new, keep_old, new, show = (from_x + from_h).chunk(4, 1)
        c = keep_old.sigmoid() * c + keep_new.sigmoid() * new.tanh()
        return (show.sigmoid() * c.tanh()).to(h.dtype), c.to(h.dtype)


def gru_cell(
    input: Tensor, hx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> Tensor:
    if not _is_fused(input, [hx], w_hh):
        return torch.gru_cell(input, hx, w_ih, w_hh, b_ih, b_hh)
    h = autocast(hx)
    from_x, from_h = _product(input, w_ih, b_ih).chunk(3, 1), _product(h, w_hh, b_hh).chunk(3, 1)
    with _compat.disable_autocast():
        reset, keep = (from_x[0] + from_h[0]).sigmoid(), (from_x[1] + from_h[1]).sigmoid()
        new = (from_x[2] + reset * from_h[2]).tanh()
        return (new + keep * (h - new)).to(h.dtype)


def _is_fused(input: Tensor, states: Sequence[Tensor], w_hh: Tensor) -> bool:
    """Arguments that do not fit are left to torch, which raises."""
    return input.is_cuda and input.dim() == 2 and all(s.shape == (input.shape[0], w_hh.shape[1]) for s in states)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    product = F.linear(x, weight).to(wide)
    return product if bias is None else product + autocast(bias).to(wide)
