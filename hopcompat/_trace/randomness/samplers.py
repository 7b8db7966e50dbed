"""Gamma, Dirichlet and Poisson numbers from uniform ones, in straight code.

A rejection sampler would loop until it accepts. These draw a fixed number of candidates for each element at once, so
many that all are rejected for fewer than one element in ten million. That element gets the distribution's centre.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

_GAMMA_CANDIDATES = 6  # Each is rejected with a chance of at most 0.05.
_POISSON_CANDIDATES = 12  # and each of these with at most 0.26
_SMALL_RATE = 10
_LARGEST_SMALL_COUNT = 48  # At a small rate, the chance of more is below 1e-17.
_NEGLIGIBLE = -60  # A logarithm of a chance that no uniform number resolves. Far below it `exp` is slow.


class Uniforms(Protocol):
    dtype: torch.dtype

    def shaped(self, shape: Sequence[int]) -> Uniforms: ...
    def uniform(self) -> Tensor: ...
    def exponential(self) -> Tensor: ...
    def normal(self) -> Tensor: ...


def gamma(source: Uniforms, concentration: Tensor) -> Tensor:
    large, log_factor = _gamma_factors(source, concentration.to(source.dtype))
    return (large * log_factor.exp()).clamp(min=torch.finfo(concentration.dtype).tiny)


def dirichlet(source: Uniforms, concentration: Tensor) -> Tensor:
    """In logarithms, since at small concentrations all the Gamma numbers would round to zero."""
    large, log_factor = _gamma_factors(source, concentration.to(source.dtype))
    limits = torch.finfo(concentration.dtype)
    logs = large.log() + log_factor
    # On CUDA, Inductor warns about a short `softmax`, which it also recognizes when written with `amax`.
    shares = (logs - logs.max(-1, keepdim=True).values).exp()
    return (shares / shares.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps / 2)


def poisson(source: Uniforms, rate: Tensor) -> Tensor:
    rate = rate.to(source.dtype)
    small = _poisson_by_inversion(source, rate.clamp(max=_SMALL_RATE))
    large = _poisson_by_rejection(source, rate.clamp(min=_SMALL_RATE))
    return torch.where(rate >= 0, torch.where(rate < _SMALL_RATE, small, large), math.nan)


def _gamma_factors(source: Uniforms, concentration: Tensor) -> tuple[Tensor, Tensor]:
    """A Gamma number as one factor and the logarithm of another (Marsaglia and Tsang 2000).

    Their method needs a concentration of at least 1. Below that it is raised by 1, which the second factor undoes.
    """
    is_small = concentration < 1
    centre = torch.where(is_small, concentration + 1, concentration) - 1 / 3
    several = source.shaped((_GAMMA_CANDIDATES, *concentration.shape))
    normal = several.normal()
    step = normal * torch.rsqrt(9 * centre)
    growth = step * (3 + step * (3 + step))  # (1 + step) ** 3 - 1
    log_chance = normal * normal / 2 + centre * (3 * torch.log1p(step) - growth)
    accepted = (step > -1) & (-several.exponential() < log_chance)
    large = _an_accepted_one(centre * (1 + step) ** 3, accepted, centre)
    return large, torch.where(is_small, -source.exponential() / concentration, 0)


def _poisson_by_inversion(source: Uniforms, rate: Tensor) -> Tensor:
    """Counts the upper tails that are more likely than a uniform number. Summed from the far end, they stay exact."""
    counts = torch.arange(1, _LARGEST_SMALL_COUNT + 1, dtype=rate.dtype, device=rate.device)
    log_chances = counts * rate.log().unsqueeze(-1) - rate.unsqueeze(-1) - counts.log().cumsum(0)
    tails = log_chances.clamp(min=_NEGLIGIBLE).exp().flip(-1).cumsum(-1)
    return (tails >= 1 - source.uniform().unsqueeze(-1)).sum(-1).to(rate.dtype)


def _poisson_by_rejection(source: Uniforms, rate: Tensor) -> Tensor:
    """Transformed rejection, with the constants of Hörmann (1993)."""
    b = 0.931 + 2.53 * rate.sqrt()
    a = 0.02483 * b - 0.059
    several = source.shaped((_POISSON_CANDIDATES, *rate.shape))
    offset = several.uniform() - 0.5
    margin = 0.5 - offset.abs()
    whole = rate.floor()  # Added last, so that a large rate does not round the fraction away.
    counts = whole + ((2 * a / margin + b) * offset + (rate - whole) + 0.43).floor()
    log_hat = torch.log((1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b))
    accepted = (counts >= 0) & (log_hat - several.exponential() <= _log_poisson_chance(counts, rate))
    return _an_accepted_one(counts, accepted, whole)


def _log_poisson_chance(count: Tensor, rate: Tensor) -> Tensor:
    """By Stirling's series, in which the large terms cancel before they are rounded."""
    excess = count - rate
    series = (1 / 12 - 1 / (360 * count * count)) / count
    positive = excess - count * torch.log1p(excess / rate) - torch.log(2 * math.pi * count) / 2 - series
    return torch.where(count == 0, -rate, positive)


def _an_accepted_one(candidates: Tensor, accepted: Tensor, otherwise: Tensor) -> Tensor:
    chosen = otherwise
    for number in range(candidates.shape[0]):
        chosen = torch.where(accepted[number], candidates[number], chosen)
    return chosen
