"""Fake quantization in plain arithmetic. torch_xla has no lowering for it, and torch no decomposition."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# torch's kernels keep a scale above this, so that its inverse fits in half precision.
_SMALLEST_SCALE = 6.1e-5


def _quantize(x: Tensor, scale: Any, zero_point: Any, low: int, high: int) -> tuple[Tensor, Tensor]:
    """The rounded values, and where they were in range, which is where gradients pass."""
    level = torch.round(x * (1 / scale)) + zero_point
    return (level.clamp(low, high) - zero_point) * scale, (level >= low) & (level <= high)


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    return values.reshape([-1 if dim == axis % x.dim() else 1 for dim in range(x.dim())])


def _per_channel(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, low: int, high: int) -> Any:
    return _quantize(x, _along(scale, x, axis), _along(zero_point, x, axis), low, high)


def _if_enabled(x: Tensor, enabled: Tensor, quantized: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    on = enabled.reshape(()) >= 1
    return torch.where(on, quantized[0], x), quantized[1] | ~on


def _per_tensor(x: Tensor, scale: Tensor, zero_point: Tensor, enabled: Tensor, low: int, high: int) -> Any:
    return _if_enabled(x, enabled, _quantize(x, scale.reshape(()), zero_point.reshape(()), low, high))


def _choose(least: Tensor, most: Tensor, low: int, high: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    centered = (least < 0) & (most > 0) & symmetric
    half = (high - low) // 2
    step = torch.maximum(least / -(half + 1), most / max(half, 1))
    least = torch.where(centered, step * -(half + 1), least).clamp(max=0)
    most = torch.where(centered, step * half, most).clamp(min=0)
    scale = (most - least) / (high - low)
    scale = torch.where(scale == 0, 0.1, scale)
    zero_point = torch.where(centered, (low + high) / 2, low - least / scale)
    return scale.clamp(min=_SMALLEST_SCALE), torch.round(zero_point).clamp(low, high)


def _fused(
    x: Tensor,
    observe: Tensor,
    enabled: Tensor,
    least: Tensor,
    most: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    rate: float,
    low: int,
    high: int,
    axis: int,
    per_channel: bool = False,
    symmetric: bool = False,
) -> tuple[Tensor, ...]:
    rows = x.movedim(axis, 0).flatten(1) if per_channel else x.reshape(1, -1)

    def averaged(running: Tensor, batch: Tensor) -> Tensor:
        batch = batch.reshape(running.shape)
        moved = torch.where(running.abs() == float("inf"), batch, running + rate * (batch - running))
        return torch.where(observe.reshape(()) >= 1, moved, running)

    least, most = averaged(least, rows.amin(1)), averaged(most, rows.amax(1))
    on = enabled.reshape(()) >= 1
    chosen = _choose(least, most, low, high, symmetric)
    scale, zero_point = (torch.where(on, new.to(old.dtype), old) for new, old in zip(chosen, (scale, zero_point)))
    quantized = _per_channel(x, scale, zero_point, axis if per_channel else 0, low, high)
    return *_if_enabled(x, enabled, quantized), least, most, scale, zero_point


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.fake_quantize_per_tensor_affine_cachemask.default: _quantize,
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: _per_tensor,
    aten.fake_quantize_per_channel_affine_cachemask.default: _per_channel,
    aten._fused_moving_avg_obs_fq_helper_functional.default: _fused,
}
