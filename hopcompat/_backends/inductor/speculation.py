"""If-conversion: a branch on a GPU computes all its sides and selects, so that the host need not wait for its index."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from hopcompat._backends import copies
from hopcompat._backends.inductor import costs
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.hoisting import is_view
from hopcompat._ir.records import Branch, all_nodes, has_tag, is_inexact, outputs, spec
from hopcompat._ir.simplify import is_pure
from hopcompat._ir.tracer import call_in_trace

# For all sides together. A wait, and the launches from Python that follow it, take about as long.
MOST_SECONDS = 1e-4

# Beside views and pointwise operators, those that accept any values, and that take no tensor as an index
_NAMES = """
    _log_softmax _log_softmax_backward_data _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _softmax _softmax_backward_data _to_copy _unsafe_view addmm addmv all amax amin
    any arange argmax argmin avg_pool2d avg_pool2d_backward baddbmm bmm cat constant_pad_nd convolution
    convolution_backward copy cudnn_batch_norm_backward cumsum dot eye flip full gelu gelu_backward linalg_vector_norm
    logsumexp max mean min mm mv native_batch_norm_backward native_group_norm native_group_norm_backward
    native_layer_norm native_layer_norm_backward ones prod repeat roll scalar_tensor select_backward select_scatter
    slice_backward slice_scatter stack std sum threshold_backward tril triu unsafe_split var var_mean zeros
"""
_TOTAL = frozenset(_NAMES.split())
_DIVISIONS = frozenset(("div", "floor_divide", "fmod", "remainder"))


def may_speculate(branch: Branch, index: Tensor) -> bool:
    """Whether the sides are cheap, and safe on values that were not meant for them."""
    nodes = all_nodes(branch)
    if not index.is_cuda or any(spec(node).device != index.device for node in nodes if "spec" in node.meta):
        return False
    results = [spec(node) for graph in branch.graphs for node in outputs(graph)]
    selecting = 2 * sum(map(costs.seconds_to_move, results))
    return all(map(_is_safe, nodes)) and sum(map(costs.seconds, branch.graphs)) + selecting <= MOST_SECONDS


def speculated(branch: Branch, operands: Sequence[Tensor]) -> list[Tensor]:
    """Traces the branch as straight code. A NaN on a side that is not taken goes no further."""
    index, *given = operands
    results, *others = (evaluate(graph, given, call_in_trace, apply=copies.apply) for graph in branch.graphs)
    for number, side in enumerate(others, 1):
        results = [torch.where(index == number, new, old) for new, old in zip(side, results)]
    return results


def _is_safe(node: Node) -> bool:
    if node.op != "call_function" or node.target is operator.getitem:
        return True
    if not is_pure(node):
        return False
    name = str(node.target).split(".")[1]
    if name in _DIVISIONS:
        return is_inexact(spec(node)) or not isinstance(node.args[1], Node)
    return is_view(node) or has_tag(node, torch.Tag.pointwise) or name in _TOTAL
