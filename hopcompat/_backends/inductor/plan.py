"""A record as a tree of work on tensors, in which it is known who may overwrite what.

Work that *owns* a tensor is its last reader, and no other tensor shares its memory. Each result is owned by whoever
receives it, and is contiguous.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat._ir.passes import extract
from hopcompat._ir.records import Branch, Loop, Record, Spec, inputs, nested, outputs, spec
from hopcompat._ir.scans import counted
from hopcompat._ir.simplify import UPDATES

aten = torch.ops.aten


@dataclass(eq=False)
class Block:
    """Compiled code without control flow. `call` takes the operands and then the dynamic sizes, in one list."""

    call: Callable[[list[Any]], Sequence[Tensor]]
    overwrites: dict[int, int]  # result -> the operand that holds it afterwards; `call` returns only the others


@dataclass(eq=False)
class Copy:
    """A copy of each operand."""


@dataclass(eq=False)
class Chain:
    """Values are numbered as they appear: the operands, and then each stage's results."""

    stages: list[tuple[Work, list[int]]]
    results: list[int]


@dataclass(eq=False)
class While:
    """Owns its carries. `trip` maps all operands to the carries, and runs while the first is true."""

    trip: Chain
    carries: int


@dataclass(eq=False)
class Scan:
    """Owns its carries. `trip` maps a counter, the `stacks` and all operands to the counter, stacks and carries."""

    trip: Chain
    carries: int
    counter: Spec
    stacks: list[Spec]


@dataclass(eq=False)
class Switch:
    branches: list[Chain]


Work = Block | Copy | Chain | While | Scan | Switch
# (a graph, which result may overwrite which input) -> its code
Compiler = Callable[[Graph, dict[int, int]], Block]


class Planner:
    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler

    def record(self, record: Record, operands: Sequence[Spec], owned: Collection[int] = ()) -> Work:
        if isinstance(record, Branch):
            return Switch([self.graph(graph, {i - 1 for i in owned if i}) for graph in record.graphs])
        loop = self._loop(record, operands)
        shared = [i for i in range(record.carries) if i not in owned]
        if not shared:
            return loop
        reads = [len(operands) + shared.index(i) if i in shared else i for i in range(len(operands))]
        start = len(operands) + len(shared)
        return Chain([(Copy(), shared), (loop, reads)], list(range(start, start + len(outputs(record.step)))))

    def _loop(self, loop: Loop, operands: Sequence[Spec]) -> Work:
        if not loop.xs:
            return While(self.graph(loop.step, range(loop.carries)), loop.carries)
        trip, counter, stacks = counted(loop, operands)
        return Scan(self.graph(trip.step, range(trip.carries)), loop.carries, counter, stacks)

    def graph(self, graph: Graph, owned: Collection[int]) -> Chain:
        numbers = {node: number for number, node in enumerate(inputs(graph))}
        borrowed = {node for node, number in numbers.items() if number not in owned}
        order = {node: position for position, node in enumerate(graph.nodes)}
        stages: list[tuple[Work, list[int]]] = []
        count = len(numbers)

        def add(work: Work, reads: Sequence[Node], results: dict[Node, int], size: int) -> None:
            nonlocal count
            stages.append((work, [numbers[node] for node in reads]))
            numbers.update({node: count + position for node, position in results.items()})
            count += size

        def given_up(reads: Sequence[Any], last: Node) -> list[int]:
            """Of `reads`, the ones that are ours to hand on because nothing after `last` wants them."""
            unused = [all(order[user] <= order[last] for user in node.users) for node in reads]
            return [i for i, node in enumerate(reads) if unused[i] and node not in borrowed and reads.count(node) == 1]

        run: dict[Node, None] = {}
        for node in graph.nodes:
            if node.op == "call_function" and node.target is not nested and node not in numbers:
                run[node] = None
            elif run:
                reads = list(dict.fromkeys(a for call in run for a in call.all_input_nodes if a not in run))
                made = [call for call in run if any(user not in run for user in call.users)]
                block = extract(graph, reads, made)
                overwrites = _overwrites(block, given_up(reads, next(reversed(run))))
                add(self._compiler(block, overwrites), reads, {call: i for i, call in enumerate(made)}, len(made))
                run = {}
            if node.target is nested:
                record, operands = node.meta["record"], list(node.args)
                work = self.record(record, [*map(spec, operands)], given_up(operands, node))
                items = {user: user.args[1] for user in node.users if user.target is operator.getitem}
                add(work, operands, items, len(outputs(record.graphs[0])))

        results, wanted = [], outputs(graph)
        for position, node in enumerate(wanted):
            if node in borrowed or node in wanted[:position]:
                add(Copy(), [node], {}, 1)
                results.append(count - 1)
            else:
                results.append(numbers[node])
        return Chain(stages, results)


def _overwrites(block: Graph, owned: Collection[int]) -> dict[int, int]:
    """The results that are an owned input with some part replaced. Others cost as much in a new tensor."""
    free = {node: position for position, node in enumerate(inputs(block)) if position in owned}
    found = {}
    for position, result in enumerate(outputs(block)):
        node, updated = result, False
        while (name := getattr(node.target, "overloadpacket", None)) in UPDATES or name in (aten.clone, aten.alias):
            node, updated = node.args[0], updated or name in UPDATES
        if updated and node in free:
            found[position] = free.pop(node)
    return found
