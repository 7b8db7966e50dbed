"""A body is traced again when something new turns up, and with it every operator inside. This keeps that cheap.

An inner call starts from what it found out in the earlier traces of the body around it. Without that, each level of
nesting would multiply the number of traces.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from hopcompat._state.snapshot import Change


@dataclass
class Findings:
    """Of one call of an operator."""

    gained: set[tuple[int, str]] = field(default_factory=set)  # the carries that come to require grad
    carried: list[Change] = field(default_factory=list)  # the assignments that became carries
    _inner: dict[Hashable, Findings] = field(default_factory=dict)
    _calls: Counter[Hashable] = field(default_factory=Counter)  # in the present trace

    def start_trace(self) -> None:
        self._calls.clear()

    def of_inner(self, site: Hashable) -> Findings:
        """Those of the next call from `site`."""
        self._calls[site] += 1
        return self._inner.setdefault((site, self._calls[site]), Findings())


@dataclass
class Draft:
    """A trace that will most likely be repeated, so that the operators inside it put off their derivatives."""

    has_gaps: bool = False

    def tied(self, results: list[Tensor], differentiable: Sequence[bool], operands: Sequence[Tensor]) -> list[Tensor]:
        """An inner operator's results, of which the `differentiable` ones now require grad."""
        if not any(differentiable):
            return results
        self.has_gaps = True
        return list(_Gap.apply(results, differentiable, *operands))


class _Gap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, results: list[Tensor], differentiable: Sequence[bool], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.mark_non_differentiable(*[result for result, flag in zip(results, differentiable) if not flag])
        return tuple(results)
