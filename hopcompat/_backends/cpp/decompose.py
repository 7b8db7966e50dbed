"""Breaks operators down into those that have a rule, with torch's own decompositions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.node import map_aggregate, map_arg

from hopcompat import _compat
from hopcompat._backends.cpp.rules import name_in_table
from hopcompat._backends.cpp.rules.windows import shifts_of
from hopcompat._backends.cpp.values import ARITHMETIC
from hopcompat._compat.symbolic import no_new_guards
from hopcompat._ir.editing import call, inline, results_of, with_records
from hopcompat._ir.passes import zeros_node
from hopcompat._ir.records import Size, Spec, outputs, spec
from hopcompat._ir.simplify import transpose
from hopcompat._ir.tracer import Tracer, current, trace_pure

aten = torch.ops.aten

# Only those whose decomposition agrees with the kernel on NaN and on bad indices, and is no slower.
_NAMES = """
    _log_softmax _log_softmax_backward_data _native_batch_norm_legit _native_batch_norm_legit_functional
    _safe_softmax _softmax _softmax_backward_data addcdiv addcmul addmm addmv
    addr baddbmm celu diag_embed diagonal_backward dot elu elu_backward eye gelu
    gelu_backward glu glu_backward hardsigmoid hardswish hardswish_backward hardtanh
    hardtanh_backward leaky_relu leaky_relu_backward lerp linalg_cross linalg_vector_norm log_sigmoid_backward
    logsumexp mish mish_backward mse_loss mse_loss_backward mv nan_to_num native_batch_norm
    native_batch_norm_backward native_dropout_backward native_group_norm native_layer_norm
    native_layer_norm_backward repeat roll silu_backward softplus softplus_backward std threshold trace tril triu
"""
DECOMPOSED = frozenset(_NAMES.split())
_FEW_QUERIES = _FEW_STEPS = 4


def decomposed(graph: Graph) -> Graph:
    graph = with_records(graph, decomposed)
    _rewrite(graph)
    traced: dict[str, Graph | None] = {}
    for node in list(graph.nodes):
        results = results_of(node)
        if node.target is aten.roll.default and shifts_of(node) is not None:
            continue
        if not (_has_decomposition(node.target) or node.target in _OURS) or not results:
            continue
        if any(spec(tensor).dtype not in ARITHMETIC for tensor in (*node.all_input_nodes, *results)):
            continue
        sources = node.all_input_nodes
        key = _key(node)
        if key not in traced:
            traced[key] = _traced(node)
        if (replacement := traced[key]) is not None:
            with graph.inserting_before(node):
                for old, new in zip(results, inline(graph, replacement, sources), strict=True):
                    old.replace_all_uses_with(new)
            for old in dict.fromkeys([*results, node]):
                graph.erase_node(old)
    return graph


def _addmm(graph: Graph, like: Spec, bias: Node, a: Node, b: Node) -> Node:
    return call(graph, like, aten.add.Tensor, call(graph, like, aten.mm.default, a, b), bias)


def _mv(graph: Graph, like: Spec, matrix: Node, vector: Node) -> Node:
    row = call(graph, spec(vector).stacked(1), aten.unsqueeze.default, vector, 0)
    return call(
        graph, like, aten.select.int, call(graph, like.stacked(1), aten.mm.default, row, transpose(graph, matrix)), 0, 0
    )


def _embedding_backward(
    graph: Graph, like: Spec, rows: Node, index: Node, _: int, padding: int, scales: bool
) -> Node | None:
    if scales:
        return None
    if padding >= 0:
        mask = call(graph, spec(index)._replace(dtype=torch.bool), aten.eq.Scalar, index, padding)
        mask = call(graph, spec(mask)._replace(shape=(*spec(mask).shape, 1)), aten.unsqueeze.default, mask, -1)
        rows = call(graph, like._replace(shape=spec(rows).shape), aten.masked_fill.Scalar, rows, mask, 0)
    return call(graph, like, aten.index_put.default, zeros_node(graph, like), [index], rows, True)


# The loop passes look for `mm` and `index_put`, which torch's decompositions of these would hide.
_REWRITES: dict[object, Callable[..., Node | None]] = {
    aten.addmm.default: _addmm,
    aten.embedding_dense_backward.default: _embedding_backward,
    aten.mv.default: _mv,
}


def _rewrite(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target in _REWRITES and not node.kwargs and spec(node).dtype in (torch.float32, torch.float64):
            with graph.inserting_before(node):
                new = _REWRITES[node.target](graph, spec(node), *node.args)
            if new is not None:
                node.replace_all_uses_with(new)
                graph.erase_node(node)


def _has_decomposition(target: Any) -> bool:
    namespace, name, *_ = f"{target}.".split(".")
    is_listed = namespace == "aten" and name in DECOMPOSED and name_in_table(target) in (None, "roll.default")
    return is_listed and target in _compat.decomposition_table


def _key(node: Node) -> str:
    """Calls with equal keys have the same decomposition."""
    names = {source: f"{number} {spec(source)}" for number, source in enumerate(node.all_input_nodes)}
    return f"{node.target} {map_arg((node.args, node.kwargs), names.__getitem__)} {[*results_of(node).values()]}"


class _Unsuitable(Exception):
    pass


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """For the few queries of a decoding step. Torch's kernel would be handed a copy of the whole cache."""
    (batch, heads, length, width), groups = query.shape, key.shape[1]
    is_short = all(isinstance(size, int) for size in (heads, groups, length, width)) and length <= _FEW_QUERIES
    if not is_short or dropout_p or is_causal or query.dtype not in (torch.float32, torch.float64):
        raise _Unsuitable
    grouped = (query * (width**-0.5 if scale is None else scale)).reshape(
        batch * groups, heads // groups * length, width
    )
    scores = torch.bmm(grouped, key.flatten(0, 1).transpose(1, 2)).view(batch, heads, length, key.shape[2])
    scores = scores if attn_mask is None else scores + attn_mask
    peak = scores.amax(-1, keepdim=True)
    is_blind = peak == -torch.inf  # Torch gives zeros for a query that may see nothing.
    peak = peak.masked_fill(is_blind, 0)
    weights = (scores - peak).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(is_blind, 1)
    mixed = torch.bmm(weights.view(*grouped.shape[:2], key.shape[2]), value.flatten(0, 1))
    return mixed.view(batch, heads, length, value.shape[3]) / total, (peak + total.log()).squeeze(-1)


def _lstm(xs: Tensor, from_x: Tensor, from_h: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """For `nn.LSTM` on a step or two. oneDNN would lay out its weights on each call."""
    first_bias, second_bias, h, c, is_reversed, packed, _, _, _, has_biases, *_ = rest
    if not isinstance(xs.shape[0], int) or xs.shape[0] > _FEW_STEPS or packed or h.dim() != 2:
        raise _Unsuitable
    ys = []
    for x in xs.unbind()[:: -1 if is_reversed else 1]:
        gates = x @ from_x.t() + h @ from_h.t()
        i, f, g, o = (gates + (first_bias + second_bias) if has_biases else gates).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        ys.append(h := o.sigmoid() * c.tanh())
    return torch.stack(ys[:: -1 if is_reversed else 1]), h, c


def _batch_norm_in_eval(*arguments: object) -> object:
    """Torch's decomposition stops at an operator that may write, although here it does not."""
    *tensors, momentum, eps = arguments
    return _compat.decomposition_table[aten._native_batch_norm_legit.default](*tensors, False, momentum, eps)


_OURS: dict[object, Callable[..., object]] = {
    aten._native_batch_norm_legit_no_training.default: _batch_norm_in_eval,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention,
    aten.mkldnn_rnn_layer.default: _lstm,
}


def _traced(node: Node) -> Graph | None:
    """None if the decomposition would fix a size that may vary, writes in place, or gives other types."""
    sources, results = node.all_input_nodes, results_of(node)

    def function(tensors: list[Tensor]) -> list[Tensor]:
        given = dict(zip(sources, tensors))
        loaded: Any = map_aggregate(
            (node.args, node.kwargs),
            lambda a: a.value if isinstance(a, Size) else given[a] if isinstance(a, Node) else a,
        )
        made: Any = (_OURS.get(node.target) or _compat.decomposition_table[node.target])(*loaded[0], **loaded[1])
        targets = [other.target for other in cast(Tracer, current()).recorder.graph.nodes]
        if any(isinstance(target, _compat.OpOverload) and _compat.is_mutable(target) for target in targets):
            raise _Unsuitable
        if not isinstance(made, Tensor) and max(filter(None, results.values()), default=0) >= len(made):
            raise _Unsuitable
        return [made if position is None else made[position] for position in results.values()]

    try:
        with no_new_guards(getattr(_compat.fake_mode(), "shape_env", None)):
            (graph,), closure = trace_pure([function], [*map(spec, sources)])
    except (GuardOnDataDependentSymNode, _Unsuitable):
        return None
    same_types = [str(spec(new)) for new in outputs(graph)] == [str(spec(old)) for old in results]
    return decomposed(graph) if same_types and not closure else None
