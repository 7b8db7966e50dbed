"""What back ends ask of a scan: its form as a loop without `xs`, the rows that it looks up, and whether it is empty."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat._ir.editing import call, call_record, placeholder
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.passes import extract
from hopcompat._ir.records import Branch, Loop, Spec, counter_device, inputs, outputs, result_specs, spec
from hopcompat._ir.tracer import call_in_trace, trace_pure

aten = torch.ops.aten


class Counted(NamedTuple):
    """A scan as a loop that counts its trips, and that carries the stacked outputs and fills a row of them a trip.

    The operands of `loop` are the counter, the stacks and then the scan's own. Its carries are the counter, the stacks
    and the scan's carries. The counter starts at zero, and the loop runs while it is below the scan's length.
    """

    loop: Loop
    counter: Spec
    stacks: list[Spec]


def counted(scan: Loop, operands: Sequence[Spec]) -> Counted:
    n, end = scan.carries, scan.carries + scan.xs
    counter = Spec((1,), torch.int64, counter_device(operands))
    stacks = [spec(y).stacked(operands[n].shape[0]) for y in outputs(scan.step)[n:]]

    def trip(arguments: list[Tensor]) -> list[Tensor]:
        i, filled, values = arguments[0], arguments[1 : 1 + len(stacks)], arguments[1 + len(stacks) :]
        values[n:end] = [x.index_select(0, i.to(x.device))[0] for x in values[n:end]]
        results = evaluate(scan.step, values, call_in_trace)
        filled = [aten.index_put(ys, [i.to(ys.device)], y[None]) for ys, y in zip(filled, results[n:])]
        return [i + 1, *filled, *results[:n]]

    (step,), _ = trace_pure([trip], [counter, *stacks, *operands])
    return Counted(Loop(step, 1 + len(stacks) + n), counter, stacks)


def skipping(loop: Loop) -> Loop:
    """A while loop as a scan over one more operand, of int64 rows. The steps after its end do nothing."""
    graph, given = Graph(), inputs(loop.step)
    arguments = [placeholder(graph, spec(node)) for node in given]
    with graph.inserting_after(arguments[loop.carries - 1]):
        placeholder(graph, index := spec(given[0])._replace(dtype=torch.int64))
    choice = call(graph, index, aten._to_copy.default, arguments[0])
    choice.kwargs = {"dtype": torch.int64}
    sides = Branch((extract(loop.step, given, given[: loop.carries]), loop.step))
    graph.output(call_record(graph, sides, [choice, *arguments], [*map(spec, given[: loop.carries])]))
    return Loop(graph, loop.carries, xs=1)


def row_lookups(scan: Loop) -> dict[Node, tuple[int, int]]:
    """The calls that take the row of a constant that a row of `xs` names, as backward does in all that forward kept.

    Each comes with the positions of that constant and that `xs` among the operands.
    """
    arguments, end, found = inputs(scan.step), scan.carries + scan.xs, {}
    for node in scan.step.find_nodes(op="call_function", target=aten.index_select.default):
        table, dim, index = node.args
        while index.target in (aten.view.default, aten.reshape.default):
            index = index.args[0]
        is_row = dim == 0 and str(spec(index).shape) in ("()", "(1,)") and spec(table).shape
        if is_row and table in arguments[end:] and index in arguments[scan.carries : end]:
            found[node] = arguments.index(table), arguments.index(index)
    return found


def is_empty(loop: Loop, operands: Sequence[Tensor]) -> bool:
    """Whether this is a scan that is known to make no step."""
    length = operands[loop.carries].shape[0] if loop.xs else None
    return isinstance(length, int) and length == 0


def run_empty(scan: Loop, operands: Sequence[Tensor]) -> list[Tensor]:
    """Copies of the carries, and outputs without rows."""
    carry = [tensor.clone(memory_format=torch.contiguous_format) for tensor in operands[: scan.carries]]
    return carry + [y.zeros() for y in result_specs(scan, operands)[scan.carries :]]
