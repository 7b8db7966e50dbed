"""Loops and branches from Python functions that write nothing. The functions may close over tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from hopcompat._backends import run
from hopcompat._ir.passes import narrow
from hopcompat._ir.records import Branch, Loop, Record, Spec, outputs, with_graphs
from hopcompat._ir.tracer import trace_pure

Tensors = list[Tensor]


def scan(
    step: Callable[[Tensors, Tensors], Tensors],
    carry: Tensors,
    xs: Tensors,
    unroll: int = 1,
    checkpoints: int | None = None,
) -> Tensors:
    """`step(carry, x)` gives `[*carry, *y]`; the result is `[*carry, *ys]`."""
    rows = [Spec(tuple(x.shape[1:]), x.dtype, x.device) for x in xs]
    n = len(carry)
    (graph,), closure = trace_pure([lambda args: step(args[:n], args[n:])], [*map(Spec.of, carry), *rows])
    return _run(Loop(graph, n, len(xs), unroll, checkpoints), [*carry, *xs, *closure])


def while_loop(
    predicate: Callable[[Tensors], Tensor],
    step: Callable[[Tensors], Tensors],
    carry: Tensors,
    checkpoints: int | None = None,
) -> Tensors:
    def rotated(args: Tensors) -> Tensors:
        new = step(args[1:])
        return [predicate(new), *new]

    return repeat(rotated, [predicate(carry), *carry], checkpoints)[1:]


def repeat(step: Callable[[Tensors], Tensors], start: Tensors, checkpoints: int | None) -> Tensors:
    """Runs while the first carry is true."""
    (graph,), closure = trace_pure([step], [Spec.of(tensor) for tensor in start])
    return _run(Loop(graph, len(start), checkpoints=checkpoints), [*start, *closure])


def like(loop: Loop, step: Callable[[Tensors, Tensors], Tensors], carry: Tensors, xs: Tensors) -> Tensors:
    """A loop of the same kind and options, with another step."""
    if loop.xs:
        return scan(step, carry, xs, loop.unroll, loop.checkpoints)
    return repeat(lambda state: step(state, []), carry, loop.checkpoints)


def switch(index: Tensor, branches: Sequence[Callable[[Tensors], Tensors]], like: Branch | None = None) -> Tensors:
    """With `like`, the index means what it does there."""
    graphs, closure = trace_pure(branches, [])
    return _run(with_graphs(like or Branch(()), graphs), [index, *closure])


def _run(record: Record, operands: Tensors) -> Tensors:
    record, kept, _ = narrow(record, range(len(outputs(record.graphs[0]))))
    return run(record, [operands[i] for i in kept])
