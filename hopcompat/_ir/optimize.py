"""The loop passes, for any back end."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Graph

from hopcompat._ir.batching import batched
from hopcompat._ir.editing import call, inline, results_of, with_records
from hopcompat._ir.hoisting import hoist
from hopcompat._ir.records import Loop, Spec, inputs, outputs, spec
from hopcompat._ir.scans import row_lookups
from hopcompat._ir.simplify import simplified
from hopcompat._ir.sizes import example, example_bytes

aten = torch.ops.aten

# Products over all steps may store this many times what a step reads from `xs` and writes to `ys`.
_MOST_MEMORY = 4


def optimized(graph: Graph, *, batches: bool = True) -> Graph:
    """A new graph with the same results. A back end that batches blocks of steps itself turns `batches` off."""
    graph = with_records(graph, partial(optimized, batches=batches))
    for node in list(graph.nodes):
        if isinstance(loop := node.meta.get("record"), Loop):
            hoist(graph, node)
            if batches and loop.xs:
                _batch(graph, node)
    return simplified(graph)


def with_sums_afterwards(scan: Loop, operands: Sequence[Spec]) -> Graph | None:
    """The scan, and then one product for each sum of products that it carried. None if there is none, or no room.

    Under `vmap` such a sum is a weight's gradient for each lane, which every step would read and write.
    """
    step = with_records(scan.step, lambda graph: graph)
    for node in list(step.find_nodes(op="call_function", target=aten.mul.Tensor)):
        _as_outer_product(step, node)
    plan = batched(
        dataclasses.replace(scan, step=simplified(step)), length := operands[scan.carries].shape[0], only_sums=True
    )
    if plan is None or example(length) * sum(map(example_bytes, plan.stacked)) > _MOST_MEMORY * sum(
        map(example_bytes, operands)
    ):
        return None
    for product in plan.graph.find_nodes(op="call_function", target=aten.addbmm.default):
        _as_one_product(plan.graph, product)
    return plan.graph


def _as_outer_product(graph: Graph, mul: Any) -> None:
    """The gradient of a matrix that multiplies a vector is a column times a row."""
    like = spec(mul)
    if len(like.shape) != 2 or len(mul.all_input_nodes) != 2:
        return
    column, row = mul.args
    expected = like._replace(shape=(like.shape[0], 1)), like._replace(shape=like.shape[1:])
    if str((spec(column), spec(row))) == str(expected):
        with graph.inserting_before(mul):
            row = call(graph, spec(row).stacked(1), aten.unsqueeze.default, row, 0)
        mul.target, mul.args = aten.mm.default, (column, row)


def _batch(graph: Graph, node: Any) -> None:
    loop: Loop = node.meta["record"]
    length = spec(node.args[loop.carries]).shape[0]
    plan = None if isinstance(length, int) and length < 2 else batched(loop, length)
    rows = inputs(loop.step)[loop.carries : loop.carries + loop.xs] + outputs(loop.step)[loop.carries :]
    # On a GPU a product in the step is also a launch, so the rows that backward looks up count too.
    rows += [row for row in row_lookups(loop) if spec(row).device.type != "cpu"]
    if plan is None or sum(map(example_bytes, plan.stacked)) > _MOST_MEMORY * sum(
        example_bytes(spec(row)) for row in rows
    ):
        return
    for product in plan.graph.find_nodes(op="call_function", target=aten.addbmm.default):
        _as_one_product(plan.graph, product)
    with graph.inserting_before(node):
        made = inline(graph, plan.graph, node.args)
    for result, position in results_of(node).items():
        result.replace_all_uses_with(made[position or 0])


def _as_one_product(graph: Graph, addbmm: Any) -> None:
    """torch's `addbmm` makes a product for each step."""
    total, left, right = addbmm.args
    with graph.inserting_before(addbmm):
        product = call(graph, spec(addbmm), aten.tensordot.default, left, right, [0, 2], [0, 1])
    addbmm.target, addbmm.args = aten.add.Tensor, (total, product)
