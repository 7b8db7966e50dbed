"""What autograd did while a body was traced, noted beside the pure graph. Together they give the marked graph.

That is made only when a derivative asks for it. An event takes effect after the node that was last when it was noted.
"""

from __future__ import annotations

import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch.fx import Graph, Node

from hopcompat._ir.editing import call, inline, placeholder
from hopcompat._ir.marks import STOP, Custom, Follows, Refused, Rule, marked
from hopcompat._ir.passes import extract, reads
from hopcompat._ir.records import Record, Spec, inputs, is_inexact, nested, spec, with_graphs

aten = torch.ops.aten

# Only their first result has a derivative. GroupNorm's statistics have one, which its backward relies on.
_NORMS = (
    *(aten._native_batch_norm_legit, aten._native_batch_norm_legit_functional, aten.native_batch_norm),
    *(aten._native_batch_norm_legit_no_training, aten.native_layer_norm),
)
_UNSEEN = "A loop or branch in this body has no derivative of this kind. Take it in plain eager mode."


@dataclass(eq=False)
class Pin:
    """Stands for `node` with the derivative that it has at this point."""

    node: Node


class Alias(NamedTuple):
    node: Node
    original: Node


class Mark(NamedTuple):
    rule: Rule
    node: Node
    sources: Sequence[Node | Pin] = ()


class Inlined(NamedTuple):
    """A nested loop or branch, whose own marked graph gives these results."""

    graph: Callable[[], Graph]
    operands: Sequence[Node]
    results: Sequence[Node]


class Method(NamedTuple):
    """A traced `backward` or `jvp`."""

    seeds: Sequence[Node]
    results: Sequence[Pin | None]


@dataclass(eq=False)
class Applied:
    """One call of a custom `Function`. An exception is what its method raised, or why it was not traced."""

    results: Sequence[Node]
    inputs: Sequence[Pin]
    jvp: Method | Exception
    backward: Method | Exception | None = None


Event = Pin | Alias | Mark | Inlined | Applied


@dataclass
class Notes:
    graph: Graph
    events: dict[Node | None, list[Event]] = field(default_factory=lambda: defaultdict(list))
    cuts: dict[Node, Follows] = field(default_factory=dict)  # the calls that ran with a mode switched off
    final: dict[Node, Pin] = field(default_factory=dict)  # for each of the body's outputs
    reads_more: bool = False  # whether a derivative may need an input that the values do not

    def add(self, event: Event) -> None:
        last = next(iter(reversed(self.graph.nodes)), None)
        self.events[None if last is None or last.op == "placeholder" else last].append(event)
        self.reads_more |= isinstance(event, (Inlined, Applied)) or (isinstance(event, Mark) and bool(event.sources))

    def pin(self, node: Node) -> Pin:
        self.add(pin := Pin(node))
        return pin

    def marked(self, arguments: Sequence[Node], results: Sequence[Node]) -> Graph:
        """The marked graph from these inputs of the trace to these outputs."""
        whole = self._whole
        given = [whole.placeholder(node) for node in arguments]
        made = [whole.found.get(self.final.get(node, node)) or whole.placeholder(node) for node in results]
        return extract(whole.graph, given, made)

    def inputs_read(self, arguments: Sequence[Node], results: Sequence[Node]) -> set[Node]:
        """Those that only a derivative of `results` may need, among others."""
        return {arguments[i] for i in reads(self.marked(arguments, results))} if self.reads_more else set()

    @cached_property
    def _whole(self) -> _Whole:
        return _Whole(self)


def marked_record(record: Record, graphs: Sequence[Callable[[], Graph]]) -> Callable[[], Record]:
    """What makes `record` with these graphs, once."""
    return cache(lambda: with_graphs(record, [graph() for graph in graphs]))


class _Whole:
    """All of a trace as one marked graph."""

    def __init__(self, notes: Notes) -> None:
        self.graph = Graph()
        self._placeholders: dict[Node, Node] = {}
        self.found: dict[Node | Pin, Node] = {node: self.placeholder(node) for node in inputs(notes.graph)}
        self._cut: dict[tuple[Node, Follows], Node] = {}
        self._applied: list[tuple[Applied, list[Node]]] = []
        for node in [None, *(node for node in notes.graph.nodes if node.op == "call_function")]:
            if node is not None:
                self._copy(node, notes.cuts.get(node))
            for event in notes.events.get(node, ()):
                self._apply(event)
        for applied, results in reversed(self._applied):
            self._give_methods(applied, results)

    def placeholder(self, node: Node) -> Node:
        if node not in self._placeholders:
            with self.graph.inserting_before(None):
                self._placeholders[node] = placeholder(self.graph, spec(node))
        return self._placeholders[node]

    def _copy(self, node: Node, cut: Follows | None) -> None:
        self.found[node] = new = self.graph.node_copy(node, partial(self._argument, cut))
        if cut is not None:
            self._cut[new, cut] = new
        source: Any = node.args[0] if node.target is operator.getitem else None
        if source is not None and source.target is nested:
            self._apply(Mark(Refused(_UNSEEN, "an unknown line"), node, source.all_input_nodes))
        elif source is not None and node.args[1] and getattr(source.target, "overloadpacket", None) in _NORMS:
            self._apply(Mark(STOP, node))

    def _argument(self, cut: Follows | None, argument: Node) -> Node:
        node = self.found[argument]
        if cut is None or "spec" not in node.meta or not is_inexact(spec(node)):
            return node
        if (node, cut) not in self._cut:
            self._cut[node, cut] = self._mark(cut, [node], 1)[0]
        return self._cut[node, cut]

    def _apply(self, event: Event) -> None:
        found = self.found
        if isinstance(event, Pin):
            found[event] = found[event.node]
        elif isinstance(event, Alias):
            found[event.node] = found[event.original]
        elif isinstance(event, Mark):
            found[event.node] = self._mark(event.rule, [found[node] for node in (event.node, *event.sources)], 1)[0]
        elif isinstance(event, Inlined):
            found.update(zip(event.results, inline(self.graph, event.graph(), [found[o] for o in event.operands])))
        else:
            arguments = [found[node] for node in event.results] + [found[pin] for pin in event.inputs]
            results = self._mark(STOP, arguments, len(event.results))  # It gets its rule once its methods are here.
            self._applied.append((event, results))
            found.update(zip(event.results, results))

    def _mark(self, rule: Rule, arguments: list[Node], count: int) -> list[Node]:
        node = self.graph.call_function(marked, tuple(arguments))
        node.meta["rule"] = rule
        return [call(self.graph, spec(value), operator.getitem, node, i) for i, value in enumerate(arguments[:count])]

    def _give_methods(self, applied: Applied, results: list[Node]) -> None:
        node: Any = results[0].args[0]
        given = [*results, *node.args[len(results) :]]
        traced = [method for method in (applied.backward, applied.jvp) if isinstance(method, Method)]
        others = [read for read in self._read_by(traced, results[-1]) if read not in given]
        node.args = (*node.args, *others)

        def graph(method: Method | Exception) -> Callable[[], Graph]:
            if isinstance(method, Exception):
                return partial(_raise, method)
            arguments: list[Node | Spec] = [*given, *others, *(self.placeholder(seed) for seed in method.seeds)]
            made = [None if pin is None else self.found[pin] for pin in method.results]
            return cache(partial(extract, self.graph, arguments, made))

        backward = None if applied.backward is None else graph(applied.backward)
        node.meta["rule"] = Custom(len(results), len(applied.inputs), backward, graph(applied.jvp))

    def _read_by(self, methods: list[Method], end: Node) -> list[Node]:
        """What they read of the nodes up to `end`."""
        seeds = {self.placeholder(seed) for method in methods for seed in method.seeds}
        pending = [self.found[result] for method in methods for result in method.results if result is not None]
        seen: dict[Node, None] = {}
        while pending:
            if (node := pending.pop()) not in seen and node not in seeds:
                seen[node] = None
                pending += node.all_input_nodes if node > end else ()
        return [node for node in seen if not node > end]


def _raise(error: Exception) -> NoReturn:
    raise copy.copy(error)  # The traceback would keep this call's tensors in the program.
