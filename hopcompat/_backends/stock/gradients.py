"""Backward through an exported program is torch's own. These keep it right, or make it raise.

Torch differentiates the pure graph, which has lost `no_grad` and custom backward functions. Its `cond` and `while_loop`
also run that graph again in backward, and so draw other random numbers.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat._ir.records import Branch, Record, draws, inputs, nested, outputs, spec

aten = torch.ops.aten

_SHAPE_ONLY = {aten.rand_like, aten.randn_like, aten.randint_like}
# Their derivatives do not depend on their arguments' values.
_LINEAR = {aten.add, aten.sub, aten.neg, aten.sum, aten.mean, aten.cat, aten.stack, aten.clone, aten._to_copy}


def requiring_grad_with(carries: Sequence[Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
    """The same values, which require grad whenever an operand does.

    Torch's `while_loop`, and its older `scan`s, pass no gradient from trip to trip through a carry that starts without.
    """
    if not any(map(_is_inexact, carries)):
        return list(carries)
    zero = _zero_from([*carries, *operands])
    return [carry - zero.to(carry.device, carry.dtype) if _is_inexact(carry) else carry for carry in carries]


def refusing_backward(result: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """The same value. Backward from it raises if it is to reach one of `sources`: `floor_divide` has no derivative."""
    if not _is_inexact(result) or not any(map(_is_inexact, sources)):
        return result
    zero = _zero_from(sources)
    return result - torch.floor_divide(zero, torch.ones_like(zero)).to(result.device, result.dtype)


def _zero_from(tensors: Sequence[Tensor]) -> Tensor:
    """A sum over none of their elements: zero whatever they hold, and free. Subtracting it keeps even a zero's sign."""
    empty = [tensor.unsqueeze(0)[:0] for tensor in tensors if _is_inexact(tensor)]
    sums = [(torch.view_as_real(part.clone()) if part.is_complex() else part).float().sum() for part in empty]
    return torch.stack([part.to(sums[0].device) for part in sums]).sum()


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _Value(enum.Flag):
    """What torch's backward makes of a value."""

    PLAIN = 0
    TRACKED = enum.auto()  # It passes a gradient on to an operand.
    MISLEADING = enum.auto()  # That gradient is not the Python loop's.
    REDRAWN = enum.auto()  # It comes from random numbers that backward draws anew.


def misleading_results(record: Record, operands: Sequence[Tensor], *, scans_redraw: bool) -> list[int]:
    """The positions of the results from which torch's backward would give a wrong gradient."""
    # A program that was exported without grad may still be given an argument that requires it.
    frozen = not any(tensor.requires_grad for tensor in operands)
    tracked = [_is_inexact(tensor) if frozen else tensor.requires_grad for tensor in operands]
    results = _follow_record(record, [_Value.TRACKED if flag else _Value.PLAIN for flag in tracked], scans_redraw)
    return [position for position, value in enumerate(results) if _Value.MISLEADING in value]


def lost_operands(record: Record, operands: Sequence[Tensor], results: dict[int, Tensor]) -> dict[int, list[Tensor]]:
    """For each result, the operands without grad whose gradient would be wrong if they came to require it."""
    lost: dict[int, list[Tensor]] = {position: [] for position in results}
    for number, operand in enumerate(operands):
        if _is_inexact(operand) and not operand.requires_grad:
            alone = [_Value.TRACKED if i == number else _Value.PLAIN for i in range(len(operands))]
            values = _follow_record(record, alone, scans_redraw=False)
            for position, result in results.items():
                if (_Value.MISLEADING if result.requires_grad else _Value.TRACKED) in values[position]:
                    lost[position].append(operand)
    return lost


def _follow_record(record: Record, operands: list[_Value], scans_redraw: bool) -> list[_Value]:
    if isinstance(record, Branch):
        redraws = scans_redraw or len(record.graphs) > 1
        arms = [_follow_graph(graph, operands[1:], redraws) for graph in record.graphs]
        return [_union(column) | operands[0] for column in zip(*arms)]
    while True:
        results = _follow_graph(record.step, operands, scans_redraw or not record.xs)
        # Forward saves each trip's carries, so backward sees the values that were drawn.
        carries = [old | (new & ~_Value.REDRAWN) for old, new in zip(operands[: record.carries], results)]
        if carries == operands[: record.carries]:
            return [old | new for old, new in zip(carries, results)] + results[record.carries :]
        operands = carries + operands[record.carries :]


def _follow_graph(graph: Graph, arguments: list[_Value], redraws: bool) -> list[_Value]:
    values = dict(zip(inputs(graph), arguments))
    several: dict[Node, list[_Value]] = {}
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if node.target is nested:
            several[node] = _follow_record(node.meta["record"], [values[source] for source in node.args], redraws)
        elif node.target is operator.getitem:
            source, position = node.args
            values[node] = several[source][position] if source in several else values[source]
            if _is_statistic(source, position):
                values[node] &= _Value.REDRAWN
        else:
            values[node] = _follow_call(node, _union([values[source] for source in node.all_input_nodes]), redraws)
        if "spec" in node.meta and not (spec(node).dtype.is_floating_point or spec(node).dtype.is_complex):
            # A custom backward may pass a gradient through a comparison, as a spike's does.
            values[node] &= ~_Value.PLAIN if _is_custom(node) else _Value.REDRAWN
    return [values[node] for node in outputs(graph)]


def _follow_call(node: Node, value: _Value, redraws: bool) -> _Value:
    if redraws and draws(node):
        value |= _Value.REDRAWN
    if _Value.TRACKED not in value:
        return value
    if _is_custom(node):
        return value | _Value.MISLEADING
    if node.target is aten.detach.default or getattr(node.target, "overloadpacket", None) in _SHAPE_ONLY:
        return value & _Value.REDRAWN
    # In an export under `no_grad` every call is marked, and the program is the model's with grad enabled.
    hidden = node.meta.get("autograd") == "off" and torch.is_grad_enabled()
    is_linear = getattr(node.target, "is_view", False) or getattr(node.target, "overloadpacket", None) in _LINEAR
    return value | _Value.MISLEADING if hidden or (_Value.REDRAWN in value and not is_linear) else value


def _is_custom(node: Node) -> bool:
    return node.meta.get("autograd") == "custom"


def _is_statistic(node: Node, position: int) -> bool:
    """Of BatchNorm's results only the first has a derivative."""
    return node.target is aten._native_batch_norm_legit_functional.default and position > 0


def _union(values: Sequence[_Value]) -> _Value:
    union = _Value.PLAIN
    for value in values:
        union |= value
    return union
