"""The gamma function's relatives, and the gradients of Gamma and Dirichlet draws, which torch_xla leaves to the CPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten

_SHIFT = 8  # The asymptotic series are used from here on.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730}
_NODES, _SPACING = 96, 1 / 12  # of the double exponential rule for an integral from zero to infinity


def _widened(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Computes in at least float32. The caller rounds the result."""
    return functools.wraps(function)(lambda *xs: function(*(x if x.dtype == torch.float64 else x.float() for x in xs)))


def _reflected(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x`, or `1 - x` where it is negative, and an angle that is `pi * x` but for a multiple of pi."""
    return torch.where(x < 0, 1 - x, x), math.pi * (x - x.round())


@_widened
def _lgamma(x: Tensor) -> Tensor:
    positive, angle = _reflected(x)
    far = positive + _SHIFT
    series = sum(b / (n * (n - 1)) * far ** (1 - n) for n, b in _BERNOULLI.items())
    steps = sum(torch.log((positive + n) / far) for n in range(_SHIFT))
    value = (positive - 0.5) * far.log() - far + math.log(2 * math.pi) / 2 + series - steps
    return torch.where(x < 0, math.log(math.pi) - angle.sin().abs().log() - value, value)


@_widened
def _digamma(x: Tensor) -> Tensor:
    positive, angle = _reflected(x)
    far = positive + _SHIFT
    series = sum(b / n * far**-n for n, b in _BERNOULLI.items())
    value = far.log() - 0.5 / far - series - sum(1 / (positive + n) for n in range(_SHIFT))
    return torch.where(x < 0, value - math.pi / torch.where(angle == 0, math.nan, angle.tan()), value)


@_widened
def _trigamma(x: Tensor) -> Tensor:
    positive, angle = _reflected(x)
    far = positive + _SHIFT
    series = sum(b * far ** (-n - 1) for n, b in _BERNOULLI.items())
    value = 1 / far + 0.5 / (far * far) + series + sum((positive + n) ** -2 for n in range(_SHIFT))
    return torch.where(x < 0, (math.pi / angle.sin()) ** 2 - value, value)


def _polygamma(order: int, x: Tensor) -> Tensor:
    if order > 1:
        raise RuntimeError("it has no XLA lowering beyond order 1")
    return _trigamma(x) if order else _digamma(x)


def _tail_integral(integrand: Callable[[Tensor], Tensor], reach: Tensor) -> Tensor:
    """From zero to `reach` times infinity. `integrand` is given the nodes along a new first dimension."""
    t = (torch.arange(_NODES, device=reach.device).to(reach.dtype) - _NODES // 2) * _SPACING
    t = t.reshape(_NODES, *[1] * reach.dim())
    nodes = torch.exp(math.pi / 2 * t.sinh()) * reach
    terms = integrand(nodes) * nodes * (math.pi / 2 * _SPACING * t.cosh())
    return torch.where(terms.isfinite(), terms, 0).sum(0)  # Far out, a zero meets an infinity.


@_widened
def _gamma_gradient(concentration: Tensor, x: Tensor) -> Tensor:
    """How `x` moves with the concentration if its quantile stays: the score, integrated over a tail of `log(x)`."""
    score = x.log() - _digamma(concentration)

    def integrand(shift: Tensor) -> Tensor:
        return (score + shift) * torch.exp(concentration * shift - x * shift.expm1())

    side = torch.where(x < concentration + 1, -1, 1)
    return x * _tail_integral(integrand, side / ((concentration - x).abs() + x.sqrt()))


@_widened
def _dirichlet_gradient(x: Tensor, concentration: Tensor, total: Tensor) -> Tensor:
    """The same for a Beta number, over a tail of `logit(x)`. Like torch's, it is divided by `1 - x`."""
    logit, mean_log = x.log() - torch.log1p(-x), _digamma(concentration) - _digamma(total)

    def integrand(shift: Tensor) -> Tensor:
        log_x, log_rest = -F.softplus(-logit - shift), -F.softplus(logit + shift)
        density = concentration * (log_x - x.log()) + (total - concentration) * (log_rest - torch.log1p(-x))
        return (log_x - mean_log) * density.exp()

    side = torch.where(x < (concentration + 1) / (total + 2), -1, 1)
    return x * _tail_integral(integrand, side / ((concentration - total * x).abs() + (total * x * (1 - x)).sqrt()))


REWRITES: dict[Any, Callable[..., Tensor]] = {
    aten.lgamma.default: _lgamma,
    aten.digamma.default: _digamma,
    aten.polygamma.default: _polygamma,
    aten._standard_gamma_grad.default: _gamma_gradient,
    aten._dirichlet_grad.default: _dirichlet_gradient,
}
