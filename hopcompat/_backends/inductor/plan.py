"""Cuts a graph into work: compiled blocks, and the loops and branches between them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from hopcompat._backends.copies import has_all_kernels
from hopcompat._backends.inductor import costs, cuda_graphs
from hopcompat._backends.inductor.replay import Failures, Replays, trips_between_waits
from hopcompat._backends.inductor.steps import filled, idling, step_of
from hopcompat._backends.inductor.work import Block, Chain, Copy, Scan, Scope, Switch, While, Work, parts
from hopcompat._compat.cuda_graphs import has_while_nodes
from hopcompat._ir.passes import extract
from hopcompat._ir.records import Branch, Loop, Record, Sized, Spec, all_nodes, has_draws, inputs, nested, outputs, spec
from hopcompat._ir.simplify import UPDATES

aten = torch.ops.aten

# (a graph, which result may overwrite which input, the local sizes around it) -> its code
Compiler = Callable[[Graph, dict[int, int], Sequence[Hashable]], Block]

_MOST_COPYING = 1e-5  # seconds a trip; more would cost as much as a wait


class Planner:
    def __init__(self, compiler: Compiler, failures: Failures | None, local: Sequence[Hashable] = ()) -> None:
        """Without `failures`, which is where they are reported, there are no CUDA graphs."""
        self._compiler, self._failures, self._local = compiler, failures, local

    def record(self, record: Record, operands: Sequence[Spec], owned: Collection[int] = ()) -> Work:
        if isinstance(record, Sized):
            inside = Planner(self._compiler, None, list(dict.fromkeys([*self._local, *record.symbols])))
            return Scope(record, inside.graph(record.graphs[0], {i - 1 for i in owned if i}))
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
        device, specs = operands[0].device, [*operands, *map(spec, outputs(loop.step))]
        can_stage = all(like.device == device and has_all_kernels(like.dtype) for like in specs)
        failures = self._failures if can_stage and cuda_graphs.is_supported(device) else None
        with_while_nodes = not loop.xs and has_while_nodes()
        idles = failures is not None and not loop.xs and not with_while_nodes and _is_worth_idling(loop)
        carries = loop.carries * (2 if idles else 1)
        graph, sources, constants = step_of(idling(loop) if idles else loop, gathers=failures is not None)
        trip = self.graph(graph, range(len(outputs(graph))))
        rows = [spec(node) for node in inputs(graph)[carries : len(outputs(graph)) + len(sources)]]
        replays = None
        if failures is not None and all(_only_launches(w, with_while_nodes=with_while_nodes) for w in parts(trip)):
            replays = Replays(graph, rows, device, failures)
        if loop.xs:
            return Scan(trip, carries, constants, replays, sources, rows)
        return While(trip, loop.carries, [i - carries + loop.carries for i in constants], replays, idles)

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
                add(
                    self._compiler(block, overwrites, self._local),
                    reads,
                    {call: i for i, call in enumerate(made)},
                    len(made),
                )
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


def _only_launches(work: Work, *, with_while_nodes: bool) -> bool:
    """Whether a CUDA graph can hold this much of the work, leaving aside what is inside it."""
    if isinstance(work, While):
        return with_while_nodes
    return work.is_capturable if isinstance(work, Block) else not isinstance(work, (Switch, Scope))


def _is_worth_idling(loop: Loop) -> bool:
    """Idle trips need the old carries, so nothing can be updated in place. They must not draw from the generator."""
    copying = 4 * sum(costs.seconds_to_move(spec(node)) for node in outputs(loop.step))
    has_choices = any(isinstance(r := node.meta.get("record"), Branch) or (r and not r.xs) for node in all_nodes(loop))
    is_repeatable = not has_draws(loop)
    is_light = copying <= _MOST_COPYING and trips_between_waits(costs.seconds(loop.step)) > 1
    return is_light and is_repeatable and not has_choices


def _overwrites(block: Graph, owned: Collection[int]) -> dict[int, int]:
    """The results that are an owned input with some part replaced. Others cost as much in a new tensor."""
    free = {node: position for position, node in enumerate(inputs(block)) if position in owned}
    found = {}
    for position, result in enumerate(outputs(block)):
        node, updated = (result.args[0], True) if result.target is filled else (result, False)
        while (name := getattr(node.target, "overloadpacket", None)) in UPDATES or name in (aten.clone, aten.alias):
            node, updated = node.args[0], updated or name in UPDATES
        if updated and node in free:
            found[position] = free.pop(node)
    return found
