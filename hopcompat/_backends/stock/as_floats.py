"""Passes other dtypes through a stock operator as real floats, which is all that its backward knows.

Torch's loops leave complex tensors out of their backward, and its `cond` miscounts results that are booleans.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Graph

from hopcompat._backends.copies import fresh
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.records import Loop, Spec, inputs, outputs, spec
from hopcompat._ir.tracer import call_in_trace, trace_pure


def has_complex(loop: Loop) -> bool:
    return any(spec(node).dtype.is_complex for node in (*inputs(loop.step), *outputs(loop.step)))


def run_on_pairs(
    loop: Loop, operands: Sequence[Tensor], run: Callable[[Loop, Sequence[Tensor]], list[Tensor]]
) -> list[Tensor]:
    """Each complex tensor enters and leaves the loop with a last dimension for its two parts."""
    given, made = [*map(spec, inputs(loop.step))], [*map(spec, outputs(loop.step))]

    def step(arguments: list[Tensor]) -> list[Tensor]:
        return [*map(_pairs, evaluate(loop.step, [*map(_from_pairs, arguments, given)], call_in_trace))]

    (graph,), _ = trace_pure([step], [*map(_spec_of_pairs, given)])
    return [*map(_from_pairs, run(replace(loop, step=graph), [*map(_pairs, operands)]), made)]


def _spec_of_pairs(like: Spec) -> Spec:
    return Spec((*like.shape, 2), like.dtype.to_real(), like.device) if like.dtype.is_complex else like


def _pairs(tensor: Tensor) -> Tensor:
    return torch.view_as_real(fresh(tensor)) if tensor.is_complex() else tensor


def _from_pairs(tensor: Tensor, like: Spec) -> Tensor:
    return torch.view_as_complex(fresh(tensor)) if like.dtype.is_complex else tensor


def without_booleans(graph: Graph) -> Graph:
    """Results that were booleans are zeros and ones."""

    def function(arguments: list[Tensor]) -> list[Tensor]:
        return [r.float() if r.dtype == torch.bool else r for r in evaluate(graph, arguments, call_in_trace)]

    return trace_pure([function], [*map(spec, inputs(graph))])[0][0]
