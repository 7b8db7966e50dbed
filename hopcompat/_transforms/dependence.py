"""Which results depend on some of the inputs: for a gradient, for a tangent, or for differing between lanes."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Literal

from torch.fx import Graph, Node

from hopcompat._ir.marks import Custom, Follows, Mode, Rule, marked
from hopcompat._ir.records import Branch, Loop, Record, inputs, is_inexact, nested, outputs, spec

Kind = Mode | Literal["lanes"]
Flags = tuple[bool, ...]


def reached(graph: Graph, flags: Sequence[bool], kind: Kind) -> Flags:
    """For each output, whether it depends on a flagged input."""
    found: set[Node | None] = {node for node, flag in zip(inputs(graph), flags, strict=True) if flag}
    several: dict[object, Flags] = {}
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if node.target is nested:
            several[node] = through(node.meta["record"], [source in found for source in node.args], kind)[1]
        elif node.target is marked:
            rule = node.meta["rule"]
            several[node] = (any(node.args[i] in found for i in sources(rule, kind, len(node.args))),) * rule.results
        elif node.target is operator.getitem and node.args[0] in several:
            if several[node.args[0]][node.args[1]] and _can_depend(node, kind):
                found.add(node)
        elif found.intersection(node.all_input_nodes) and _can_depend(node, kind):
            found.add(node)
    return tuple(node in found for node in outputs(graph))


def sources(rule: Rule, kind: Kind, count: int) -> range:
    """The positions, among a mark's `count` arguments, that its results depend on."""
    if kind == "lanes":
        return range(count if isinstance(rule, (Custom, Follows)) else 1)
    return rule.sources(kind, count)


def through(record: Record, flags: Sequence[bool], kind: Kind) -> tuple[Flags, Flags]:
    """The operands' flags, with every carry that comes to depend on a flagged one, and the results' flags."""
    key = kind, tuple(flags)
    return record.once(key, lambda: _branch(record, *key) if isinstance(record, Branch) else _loop(record, *key))


def positions(flags: Iterable[object]) -> list[int]:
    return [position for position, flag in enumerate(flags) if flag]


def _can_depend(node: Node, kind: Kind) -> bool:
    return kind == "lanes" or "spec" not in node.meta or is_inexact(spec(node))


def _branch(branch: Branch, kind: Kind, flags: Flags) -> tuple[Flags, Flags]:
    arms = [reached(graph, flags[1:], kind) for graph in branch.graphs]
    return flags, tuple(flags[0] or any(column) for column in zip(*arms))


def _loop(loop: Loop, kind: Kind, flags: Flags) -> tuple[Flags, Flags]:
    n = loop.carries
    while True:
        results = reached(loop.step, flags, kind)
        # Lanes that stop at different trips differ in everything.
        stop_apart = kind == "lanes" and not loop.xs and flags[0]
        carries = tuple(stop_apart or old or new for old, new in zip(flags[:n], results))
        if carries == flags[:n]:
            return flags, carries + results[n:]
        flags = carries + flags[n:]
