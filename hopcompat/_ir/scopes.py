"""Puts the calls that use a local size into a `Sized` record, so that no pass can move them away from its value."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from hopcompat._ir.editing import call, call_record, inline, placeholder
from hopcompat._ir.passes import extract, zeros_node
from hopcompat._ir.records import Requirement, Size, Sized, Spec, draws, inputs, outputs, spec
from hopcompat._state import local_sizes

aten = torch.ops.aten

COUNT = Spec((), torch.int64, torch.device("cpu"))


class Definition(NamedTuple):
    size: torch.SymInt
    value: Node  # a `COUNT`


def scoped(graph: Graph, sizes: Sequence[torch.SymInt], requires: Sequence[Requirement]) -> Graph:
    """The last outputs of `graph` are the values of `sizes`, in the order of their making. The result lacks them."""
    count = len(outputs(graph)) - len(sizes)
    results, pending = outputs(graph)[:count], [*map(Definition, sizes, outputs(graph)[count:])]
    for definition in pending[::-1]:
        others = [other for other in pending if other is not definition]
        rest = extract(graph, inputs(graph), [*results, *(value for _, value in others)])
        pending = pending if definition.size.node.expr in _used_in([rest], requires) else others
    if not pending and not requires:
        return extract(graph, inputs(graph), results)
    inside = _inside(graph, {size.node.expr for size, _ in pending}, everything=not pending)
    ready = [definition for definition in pending if definition.value not in inside]
    later = [definition for definition in pending if definition.value in inside]
    waiting = {size.node.expr for size, _ in later}
    due = [required for required in requires if waiting.isdisjoint(local_sizes.used_by(required.condition.value))]
    made = list(dict.fromkeys(node for node in results if node in inside))
    made = made or list(dict.fromkeys(node for node in results if node is not None))
    if not made:
        return extract(graph, inputs(graph), results)
    ends = [*made, *(value for _, value in later)]
    read = [source for node in graph.nodes if node in inside for source in node.all_input_nodes]
    operands = [node for node in dict.fromkeys([*read, *ends]) if node not in inside]
    body = scoped(extract(graph, operands, ends), [size for size, _ in later], [r for r in requires if r not in due])

    outer = Graph()
    arguments = [placeholder(outer, spec(node)) for node in inputs(graph)]
    before = [*operands, *(value for _, value in ready), *(node for node in results if node and node not in made)]
    found = dict(zip(before, inline(outer, extract(graph, inputs(graph), before), arguments)))
    values = COUNT.stacked(len(ready))
    index = (
        call(outer, values, aten.stack.default, [found[v] for _, v in ready]) if ready else zeros_node(outer, values)
    )
    record = Sized((body,), tuple(size for size, _ in ready), tuple(due))
    found.update(zip(made, call_record(outer, record, [index, *map(found.__getitem__, operands)], [*map(spec, made)])))
    outer.output([node and found[node] for node in results])
    return extract(outer, arguments, outputs(outer))


def used_by(node: Node) -> set[sympy.Symbol]:
    """The local sizes in a node's arguments and shape. Those that a record in it defines are left out."""
    values: list[object] = list(node.meta["spec"].shape) if "spec" in node.meta else []
    map_aggregate((node.args, node.kwargs), lambda a: values.append(a.value) if isinstance(a, Size) else None)
    found = local_sizes.used_by(*values)
    if (record := node.meta.get("record")) is not None:
        found |= _used_in(record.graphs, record.requires if isinstance(record, Sized) else ())
        found -= set(record.symbols if isinstance(record, Sized) else ())
    return found


def _used_in(graphs: Sequence[Graph], requires: Sequence[Requirement]) -> set[sympy.Symbol]:
    required = local_sizes.used_by(*(getattr(required.condition, "value", None) for required in requires))
    return required.union(*(used_by(node) for graph in graphs for node in graph.nodes))


def _inside(graph: Graph, symbols: set[sympy.Symbol], everything: bool) -> set[Node]:
    """The calls that need `symbols`. Draws keep their order, and a call stays with the nodes that take it apart."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    inside: set[Node] = set()
    has_drawn = False
    for node in calls:
        parts = [node, *(user for user in node.users if user.target is operator.getitem)]
        is_needed = everything or not inside.isdisjoint(node.all_input_nodes) or (has_drawn and draws(node))
        if is_needed or any(not symbols.isdisjoint(used_by(part)) for part in parts):
            inside.add(node)
            has_drawn |= draws(node)
    return inside
