"""Turns `a += b` into `a + b` where nothing else can see the write. That is the residual sum that fx passes expect."""

from __future__ import annotations

import operator

from torch import nn
from torch.fx import Graph, Node

from hopcompat._compat import export as export_compat
from hopcompat._fx.proxies import in_place

_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.matmul)


def remove_unseen(graph: Graph, root: nn.Module) -> None:
    fresh: set[Node] = set()  # tensors whose memory nothing reaches, except through this node
    for node in list(graph.nodes):
        if node.target is in_place and node.args[1] in fresh and len(node.args[1].users) == 1:
            fresh.add(_replace(graph, node))
        elif _is_fresh(node, root, fresh):
            fresh.add(node)


def _is_fresh(node: Node, root: nn.Module, fresh: set[Node]) -> bool:
    sources = node.all_input_nodes
    if node.target in _ARITHMETIC:
        return not fresh.isdisjoint(sources)
    if node.op != "call_module":
        return False
    try:
        module = root.get_submodule(str(node.target))
    except AttributeError:  # It is a loop or a branch.
        return False
    if not type(module).__module__.startswith("torch.nn.modules.") or export_compat.has_hooks(module):
        return False
    # A layer with weights computes a new tensor. One without, such as dropout, may hand back what it is given.
    has_weights = next(module.parameters(recurse=False), None) is not None
    return has_weights or (len(sources) == 1 and sources[0] in fresh and len(sources[0].users) == 1)


def _replace(graph: Graph, write: Node) -> Node:
    name, target, value = write.args
    plain = getattr(operator, f"__{str(name).removeprefix('i')}__")
    with graph.inserting_before(write):
        total = graph.call_function(plain, (target, value))
        result = graph.call_method("type_as", (total, target))  # A write keeps its target's dtype.
    total.meta, result.meta = dict(write.meta), dict(write.meta)
    write.replace_all_uses_with(result)
    graph.erase_node(write)
    return result
