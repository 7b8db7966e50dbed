"""Graph to graph: keep what some outputs need."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from hopcompat._ir.records import Branch, Loop, Record, Size, Spec, inputs, nested, outputs, spec, with_graphs

aten = torch.ops.aten


def extract(graph: Graph, arguments: Sequence[Node | Spec], results: Sequence[Node | None]) -> Graph:
    """A new graph from `arguments` to `results`, without dead code. A `Spec` makes an input that nothing reads."""
    needed, narrowed = _liveness(graph, results, {node for node in arguments if isinstance(node, Node)})
    new = Graph()
    copies: dict[Node, Node] = {}
    for argument in arguments:
        placeholder = new.placeholder("input")
        placeholder.meta["spec"] = spec(argument) if isinstance(argument, Node) else argument
        if isinstance(argument, Node):
            copies.setdefault(argument, placeholder)
    for node in graph.nodes:
        if node in copies or node not in needed:
            continue
        target, args, meta = node.target, node.args, dict(node.meta)
        if node in narrowed:
            meta["record"], operands, _ = narrowed[node]
            args = tuple(args[position] for position in operands)
        elif target is operator.getitem and args[0] in narrowed:
            args = (args[0], narrowed[args[0]][2].index(args[1]))
        elif _drops_statistics(node, needed):
            target, args = aten._native_batch_norm_legit.no_stats, (*args[:3], *args[5:])
        loaded: Any = map_arg((args, node.kwargs), copies.__getitem__)
        copies[node] = new.create_node(node.op, target, loaded[0], loaded[1], name=node.name)
        copies[node].meta = meta
    new.output([None if result is None else copies[result] for result in results])
    return new


def reads(graph: Graph, results: Iterable[Node | None] | None = None) -> set[int]:
    """The positions of the inputs on which `results`, by default all outputs, depend."""
    needed, _ = _liveness(graph, outputs(graph) if results is None else results, ())
    return {position for position, node in enumerate(inputs(graph)) if node in needed}


def carries_feeding(loop: Loop, carries: Iterable[int]) -> list[int]:
    """`carries`, and every carry that they depend on after any number of trips."""
    results, kept = outputs(loop.step), set(carries)
    while more := {i for i in reads(loop.step, [results[i] for i in kept]) if i < loop.carries} - kept:
        kept |= more
    return sorted(kept)


def narrow(record: Record, wanted: Collection[int]) -> tuple[Record, list[int], list[int]]:
    """The least record that gives the `wanted` results, with the positions of the operands and results it keeps."""
    least, operands, results = record.once(("narrow", frozenset(wanted)), lambda: _narrowed(record, wanted))
    # A graph that holds `least` asks again, for the same results in their new places.
    again = frozenset(results.index(position) for position in wanted)
    least.once(("narrow", again), lambda: (least, [*range(len(operands))], [*range(len(results))]))
    return least, operands, results


def _narrowed(record: Record, wanted: Collection[int]) -> tuple[Record, list[int], list[int]]:
    if isinstance(record, Branch):
        kept = sorted(wanted)
        read = sorted({i for graph in record.graphs for i in reads(graph, [outputs(graph)[i] for i in kept])})
        least = with_graphs(record, [select(graph, read, kept) for graph in record.graphs])
        return least, [0, *(i + 1 for i in read)], kept
    results, n = outputs(record.step), record.carries
    ys = sorted(i for i in wanted if i >= n)
    roots = {i for i in (*wanted, *reads(record.step, [results[i] for i in ys])) if i < n}
    carries = carries_feeding(record, roots if record.xs else roots | {0})
    read = sorted(reads(record.step, [results[i] for i in carries + ys]))
    xs = [i for i in read if n <= i < n + record.xs] or [n][: record.xs]
    operands = carries + xs + [i for i in read if i >= n + record.xs]
    step = select(record.step, operands, carries + ys)
    return Loop(step, len(carries), len(xs), record.unroll, record.checkpoints), operands, carries + ys


def select(graph: Graph, arguments: Iterable[int], results: Iterable[int]) -> Graph:
    old_inputs, old_outputs = inputs(graph), outputs(graph)
    return extract(graph, [old_inputs[i] for i in arguments], [old_outputs[i] for i in results])


def zeros_node(graph: Graph, like: Spec) -> Node:
    node = graph.call_function(aten.full.default)
    node.meta["spec"] = like
    return become_zeros(node)


def become_zeros(node: Node) -> Node:
    like = spec(node)
    shape: Any = [size if isinstance(size, int) else Size(size) for size in like.shape]
    node.target, node.args, node.kwargs = aten.full.default, (shape, 0), {"dtype": like.dtype, "device": like.device}
    node.meta.pop("orders", None)
    return node


def _liveness(
    graph: Graph, results: Iterable[Node | None], given: Collection[Node]
) -> tuple[dict[Node, set[int]], dict[Node, tuple[Record, list[int], list[int]]]]:
    """The needed nodes, each with those of its several results that are used, and the narrowed nested records."""
    needed: dict[Node, set[int]] = {node: set() for node in results if node is not None}
    narrowed = {}
    for node in reversed(graph.nodes):
        if node not in needed or node in given:
            continue
        sources: Any = node.all_input_nodes
        if node.target is operator.getitem:
            needed.setdefault(node.args[0], set()).add(node.args[1])
        elif node.target is nested:
            narrowed[node] = narrow(node.meta["record"], needed[node])
            sources = [node.args[position] for position in narrowed[node][1]]
        elif _drops_statistics(node, needed):
            sources = [source for source in node.args[:3] if source is not None]
        for source in sources:
            needed.setdefault(source, set())
    return needed, narrowed


def _drops_statistics(node: Node, needed: dict[Node, set[int]]) -> bool:
    """Whether this is a BatchNorm in training whose new running statistics nobody uses, as in a recomputation."""
    is_batch_norm = node.target is aten._native_batch_norm_legit_functional.default
    return is_batch_norm and bool(node.args[5]) and needed[node] <= {0, 1, 2}
