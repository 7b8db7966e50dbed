"""Several steps to a trip."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.records import Loop, inputs, spec
from hopcompat._ir.tracer import call_in_trace, trace_pure


def unrolls(loop: Loop, operands: Sequence[Tensor]) -> bool:
    """A dynamic length is left alone: what remains of it after division might be nothing."""
    length = operands[loop.carries].shape[0] if loop.xs else None
    return loop.unroll > 1 and isinstance(length, int) and length > 1


def run_unrolled(
    loop: Loop, operands: Sequence[Tensor], run: Callable[[Loop, Sequence[Tensor]], list[Tensor]]
) -> list[Tensor]:
    """One loop of `loop.unroll` steps a trip, and a plain one for the steps that are left."""
    n, end = loop.carries, loop.carries + loop.xs
    xs, constants = operands[n:end], operands[end:]
    length = xs[0].shape[0]
    steps = min(loop.unroll, length)
    whole = length - length % steps
    grouped = [x[:whole].unflatten(0, (whole // steps, steps)) for x in xs]
    results = run(_widened(loop, steps), [*operands[:n], *grouped, *constants])
    carry, ys = results[:n], [y.flatten(0, 1) for y in results[n:]]
    if whole < length:
        results = run(dataclasses.replace(loop, unroll=1), [*carry, *(x[whole:] for x in xs), *constants])
        carry, ys = results[:n], [torch.cat(parts) for parts in zip(ys, results[n:])]
    return carry + ys


def _widened(loop: Loop, steps: int) -> Loop:
    n, end = loop.carries, loop.carries + loop.xs
    specs = [spec(node).stacked(steps) if n <= i < end else spec(node) for i, node in enumerate(inputs(loop.step))]

    def trip(arguments: list[Tensor]) -> list[Tensor]:
        carry, rows = arguments[:n], []
        for step in range(steps):
            x = [rows_of_x[step] for rows_of_x in arguments[n:end]]
            results = evaluate(loop.step, [*carry, *x, *arguments[end:]], call_in_trace)
            carry = results[:n]
            rows.append(results[n:])
        return carry + [torch.stack(column) for column in zip(*rows)]

    return Loop(trace_pure([trip], specs)[0][0], n, loop.xs)
