"""`SyncBatchNorm` in a body. Torch's own runs only on a GPU, and drops empty batches by a mask on the data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hopcompat import _compat
from hopcompat._compat import distributed
from hopcompat._trace.session import current_session

Forward = Callable[[nn.SyncBatchNorm, Tensor], Tensor]


def in_bodies(original: Forward) -> Forward:
    def forward(layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        if current_session() is None:
            return original(layer, input)
        group = layer.process_group or distributed.default_group()
        if not layer.training or group is None or dist.get_world_size(group) <= 1:
            return _compat.BatchNorm.forward(layer, input)
        return _normalized(layer, input, group)

    return forward


def _normalized(layer: nn.SyncBatchNorm, input: Tensor, group: dist.ProcessGroup) -> Tensor:
    if input.dim() < 2:
        raise ValueError(f"SyncBatchNorm takes at least two dimensions, and was given {input.dim()}.")
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    count, mean, squares = _joined_statistics(x, group)
    if layer.track_running_stats:
        _track(layer, mean.detach(), (squares / (count - 1)).detach())
    scale = torch.rsqrt(squares / count + layer.eps)
    output = (x - _per_channel(mean, x)) * _per_channel(scale if layer.weight is None else scale * layer.weight, x)
    return (output if layer.bias is None else output + _per_channel(layer.bias, x)).to(input.dtype)


def _joined_statistics(x: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor, Tensor]:
    """For each channel, over all processes: the count, the mean and the sum of squared deviations."""
    dims = [0, *range(2, x.dim())]
    count = x.new_full((x.shape[1],), x.numel() // x.shape[1])
    mean = x.sum(dims) / count.clamp(min=1)
    squares = (x - _per_channel(mean, x)).square().sum(dims)
    counts, means, all_squares = _Gathered.apply(torch.stack([count, mean, squares]), group).unbind(1)
    total = counts.sum(0)
    joined_mean = (counts * means).sum(0) / total
    return total, joined_mean, (all_squares + counts * (means - joined_mean).square()).sum(0)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 2))


def _track(layer: nn.SyncBatchNorm, mean: Tensor, variance: Tensor) -> None:
    assert layer.num_batches_tracked is not None and layer.running_mean is not None and layer.running_var is not None
    batches = layer.num_batches_tracked.add_(1)
    for running, value in ((layer.running_mean.data, mean), (layer.running_var.data, variance)):
        running.add_((value - running) / batches if layer.momentum is None else (value - running) * layer.momentum)


class _Gathered(torch.autograd.Function):
    """Each process's tensor, stacked. Its gradient is that of the sum of all processes' losses."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        parts = [torch.empty_like(tensor) for _ in range(group.size())]
        dist.all_gather(parts, tensor, group)
        return torch.stack(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone()
        dist.all_reduce(total, group=ctx.group)
        return total[ctx.group.rank()], None
