"""Graph to graph: rewrites the operators, unrolls loops as asked, and inlines what needs no control flow."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch import Tensor
from torch.fx import Graph

from hopcompat._backends import copies
from hopcompat._backends.copies import fresh
from hopcompat._backends.inductor.rewrites import apply_rewritten
from hopcompat._backends.inductor.speculation import may_speculate, speculated
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.records import Branch, Record, Sized, inputs, spec, with_graphs
from hopcompat._ir.scans import is_empty, run_empty
from hopcompat._ir.tracer import call_in_trace, trace_pure
from hopcompat._ir.unroll import run_unrolled, unrolls


def _call_tuned(record: Record, operands: Sequence[Tensor]) -> list[Tensor]:
    """Trace one or more records that together equal `record`."""
    if isinstance(record, Sized):
        return call_in_trace(with_graphs(record, map(tuned, record.graphs)), operands)
    if isinstance(record, Branch) and len(record.graphs) == 1:  # such as a while loop's first test
        return [*map(fresh, evaluate(record.graphs[0], operands[1:], _call_tuned, apply=copies.apply))]
    if isinstance(record, Branch):
        branch = Branch(tuple(map(tuned, record.graphs)))
        return (speculated if may_speculate(branch, operands[0]) else call_in_trace)(branch, operands)
    if is_empty(record, operands):
        return run_empty(record, operands)
    loop = dataclasses.replace(record, step=tuned(record.step))
    return run_unrolled(loop, operands, call_in_trace) if unrolls(loop, operands) else call_in_trace(loop, operands)


def tuned(graph: Graph) -> Graph:
    def function(arguments: list[Tensor]) -> list[Tensor]:
        return evaluate(graph, arguments, _call_tuned, apply=apply_rewritten)

    return trace_pure([function], [*map(spec, inputs(graph))])[0][0]
