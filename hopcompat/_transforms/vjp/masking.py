"""Rewrites a backward graph so that an absent cotangent adds nothing, not even NaN.

What is always absent is not computed, and what is always present is left as it is. Any other cotangent gets a boolean
flag, which loops carry and branches return. Calls on it run whatever the flag says, and a `where` drops their result
at the point where it would mix with other cotangents. So no branch is added, and nothing waits for the host.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Collection, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat._ir import cotangents
from hopcompat._ir.collectives import is_tie
from hopcompat._ir.editing import call, call_record, inline, placeholder, results_of, with_records
from hopcompat._ir.hoisting import is_view
from hopcompat._ir.passes import extract, zeros_node
from hopcompat._ir.records import (
    Branch,
    Loop,
    Record,
    Spec,
    all_nodes,
    counter_device,
    inputs,
    is_inexact,
    nested,
    outputs,
    result_specs,
    spec,
    with_graphs,
)
from hopcompat._ir.sizes import example_bytes
from hopcompat._ir.tracer import trace_pure
from hopcompat._transforms.vjp.presence import ABSENT, MAYBE, PRESENT, PRIMAL, Analysis, Flow, States, factors, is_gate

aten = torch.ops.aten

# Beside views and sums of two, these give zeros if their floating-point arguments are zeros.
_KEEP_ZEROS = {
    *(aten._to_copy, aten._unsafe_view, aten.cat, aten.clone, aten.embedding_dense_backward, aten.flip),
    *(aten.index_add, aten.index_put, aten.index_select, aten.neg, aten.scatter_add, aten.select_backward),
    *(aten.select_scatter, aten.slice_backward, aten.slice_scatter, aten.stack, aten.sum),
}
_MOST_DEPTH = 32  # how many such calls a mask moves back over

# A cotangent is present if one of these nodes is true. True stands for always.
Condition = frozenset[Node] | bool


class _Options(NamedTuple):
    checks_items: bool
    device: torch.device  # of the flags

    @property
    def flag(self) -> Spec:
        return Spec((), torch.bool, self.device)


class Masked(NamedTuple):
    """A backward graph whose gradients are None if they are always absent, and zeros if they are absent this time."""

    graph: Graph  # If there are `flags`, they are one more output: a vector that is true for what is present.
    flags: dict[int, int | slice]  # for a gradient that may be absent, where its flag is, or those of its rows


def masked(
    graph: Graph,
    first: int,
    *,
    checks_items: bool = False,
    flagged: Collection[int] = (),
    by_row: Collection[int] = (),
) -> Masked:
    """The inputs from `first` on are the cotangents that are given.

    Flags are returned for the outputs at `flagged`. Those at `by_row`, gradients of a scan's `xs`, get one a row.
    """
    checks_items = checks_items or cotangents.with_absent_rows in notes_in(Branch((graph,)))
    options = _Options(checks_items, counter_device([*map(spec, inputs(graph))]))
    given = tuple(PRIMAL if position < first else PRESENT for position in range(len(inputs(graph))))
    rewrite = _Rewrite(graph, given, options)
    results = [None if node is None or rewrite.states[node] is ABSENT else node for node in rewrite.results]
    flags: dict[int, int | slice] = {}
    starts: dict[Node, int] = {}
    vectors: list[Node] = []
    with rewrite.at_the_end():
        for position, node in enumerate(results):
            rows = rewrite.row_flags.get(node) if node is not None and position in by_row else None
            if node is None or position not in flagged or (rows is None and rewrite.states[node] is not MAYBE):
                continue
            flag = rows or rewrite.flag(node)
            if flag not in starts:
                starts[flag] = sum(spec(vector).shape[0] for vector in vectors)
                vectors.append(rows or call(rewrite.graph, options.flag.stacked(1), aten.unsqueeze.default, flag, 0))
            flags[position] = starts[flag] if rows is None else slice(starts[flag], starts[flag] + spec(rows).shape[0])
        values = [node and rewrite.value(node) for node in results]
        if vectors:
            like = options.flag.stacked(sum(spec(vector).shape[0] for vector in vectors))
            values.append(call(rewrite.graph, like, aten.cat.default, vectors))
    return Masked(rewrite.finished(rewrite.arguments, values), flags)


def notes_in(record: Record) -> set[object]:
    return record.once("notes", lambda: {node.target for node in all_nodes(record) if node.target in cotangents.NOTES})


def _without_notes(graph: Graph) -> Graph:
    graph = with_records(graph, _without_notes)
    _erase_notes(graph)
    return extract(graph, inputs(graph), outputs(graph))


def _erase_notes(graph: Graph) -> None:
    for node in graph.nodes:
        if node.target in cotangents.NOTES:
            node.replace_all_uses_with(node.all_input_nodes[0])


class _Rewrite:
    """Edits a copy of one graph. Each input that is `MAYBE` gets a flag, and must be zeros where that is false."""

    def __init__(self, graph: Graph, given: States, options: _Options) -> None:
        self.graph = graph = _copy(graph)
        self._options = options
        analysis = Analysis(graph, given, options.checks_items)
        self.states, self.arguments, self.results = analysis.states, inputs(graph), outputs(graph)
        self.row_flags: dict[Node, Node] = {}  # for stacks of which only some rows may be present
        self._conditions: dict[Node, frozenset[Node]] = {}
        self._flags: dict[Condition, Node] = {}
        self._zeroed: dict[Node, Node] = {}  # the same value, but zeros if it is absent
        calls = [node for node in graph.nodes if node.op == "call_function"]
        with graph.inserting_before(None):
            self.given_flags = {a: placeholder(graph, options.flag) for a in self.arguments if self.states[a] is MAYBE}
        for argument, flag in self.given_flags.items():
            self._conditions[argument], self._zeroed[argument] = frozenset([flag]), argument
        done: set[Node] = set()
        for node in calls:
            with graph.inserting_before(node):
                if node in analysis.flows:
                    done.update(results_of(node))
                    self._record(node, analysis.flows[node])
                elif node not in done and self.states[node] is not ABSENT:
                    self._call(node)

    def at_the_end(self) -> AbstractContextManager[object]:
        return self.graph.inserting_before(next(iter(reversed(self.graph.nodes))))

    def finished(self, arguments: Sequence[Node | Spec], results: Sequence[Node | None]) -> Graph:
        end = next(iter(reversed(self.graph.nodes)))
        end.args = (list(results),)
        _erase_notes(self.graph)
        return extract(self.graph, arguments, outputs(self.graph))

    def condition(self, node: Node) -> Condition:
        return self._conditions[node] if self.states[node] is MAYBE else self.states[node] is not ABSENT

    def flag(self, node: Node) -> Node:
        """A boolean that says whether `node` is present."""
        return self.flag_of(self.condition(node))

    def flag_of(self, condition: Condition) -> Node:
        like = self._options.flag
        if condition not in self._flags:
            if isinstance(condition, bool):
                self._flags[condition] = self._full(like, condition)
            else:
                either = functools.partial(call, self.graph, like, aten.logical_or.default)
                self._flags[condition] = functools.reduce(either, sorted(condition))
        return self._flags[condition]

    def value(self, node: Node, depth: int = 0) -> Node:
        """`node`, or zeros if it is absent."""
        if self.states[node] in (PRIMAL, PRESENT):
            return node
        if node not in self._zeroed:
            is_absent = self.states[node] is ABSENT
            self._zeroed[node] = self._zeros(spec(node)) if is_absent else self._masked(node, depth + 1)
        return self._zeroed[node]

    def _call(self, node: Node) -> None:
        if node.target is aten.flip.default and (rows := self.row_flags.get(node.all_input_nodes[0])):
            self.row_flags[node] = call(self.graph, spec(rows), aten.flip.default, rows, [0])
        if self.states[node] is MAYBE:
            conditions = [self._conditions.get(source, frozenset()) for source in factors(node)]
            self._conditions[node] = frozenset().union(*conditions)
        if node.target is nested and notes_in(record := node.meta["record"]):
            node.meta["record"] = with_graphs(record, [*map(_without_notes, record.graphs)])
        # What is not one of torch's kernels may communicate, or never end on NaN.
        is_kernel = node.target is operator.getitem or str(node.target).startswith("aten.")
        checks = is_gate(node, self._options.checks_items) and self.states[node] is MAYBE
        is_harmless = is_kernel or (node.target in cotangents.NOTES and not checks)
        for source in node.all_input_nodes:
            if self.states[source] is MAYBE and is_tie(node) and source is node.args[0]:
                continue
            if "spec" in source.meta and (not is_harmless or self.condition(source) != self.condition(node)):
                node.replace_input_with(source, self._like(source, self.value(source)))
        if node.target is cotangents.written:
            self._write(node)
        if checks:
            self._conditions[node], self._zeroed[node] = frozenset([self._passes(*node.all_input_nodes)]), node

    def _write(self, node: Node) -> None:
        new, old, *causes = [source for source in node.args if isinstance(source, Node)]
        conditions = [self.condition(cause) for cause in causes]
        flags = frozenset(flag for condition in conditions if not isinstance(condition, bool) for flag in condition)
        if True not in conditions:
            node.update_arg(0, self._chosen(self.flag_of(flags), new, old) if flags else old)

    def _like(self, original: Node, new: Node) -> Node:
        """`new`, which takes the place of `original` and needs no further mask."""
        if new is not original:
            self.states[new], self._zeroed[new] = self.states[original], new
            if original in self._conditions:
                self._conditions[new] = self._conditions[original]
        return new

    def _passes(self, cotangent: Node, flag: Node | None = None) -> Node:
        """The flag of a gate. Without a `flag` of its own it looks at the cotangent."""

        def test(tensors: list[Tensor]) -> list[Tensor]:
            return [(cotangents.has_cotangent(tensors[0]) if flag is None else tensors[0]).to(self._options.device)]

        (graph,), _ = trace_pure([test], [spec(flag or cotangent)])
        (found,) = inline(self.graph, graph, [flag or cotangent])
        if self.states[cotangent] is PRESENT:
            return found
        return call(self.graph, spec(found), aten.logical_and.default, found, self.flag(cotangent))

    def _masked(self, node: Node, depth: int) -> Node:
        """The mask goes where it costs least, which also keeps sums of products in a form that can be batched."""
        sources = node.all_input_nodes
        if depth > _MOST_DEPTH:
            return self._where(node, node)
        if node.target in cotangents.NOTES:
            is_cotangent = self.states[sources[0]] is ABSENT or self.condition(sources[0]) == self.condition(node)
            return self.value(sources[0], depth) if is_cotangent else self._where(node, node)
        is_free = len(node.users) <= 1 or is_view(node) or all(self._is_zeroed(source) for source in sources)
        if is_free and self._keeps_zeros(node):
            return self._with_arguments(node, [self.value(source, depth) for source in sources])
        sizes = [example_bytes(spec(each)) for each in (node, *sources)] if node.target is aten.mm.default else [0]
        if is_free and sizes[0] > sum(sizes[1:]):
            return self._with_arguments(node, [self._where(node, source) for source in sources])
        return self._where(node, node)

    def _is_zeroed(self, node: Node) -> bool:
        return self.states[node] is not MAYBE or self._zeroed.get(node) is node

    def _keeps_zeros(self, node: Node) -> bool:
        if node.target is operator.getitem:
            return False
        packet = getattr(node.target, "overloadpacket", None)
        if packet in (aten.add, aten.sub):
            return all(isinstance(term, Node) and self.states[term] is not PRIMAL for term in node.args[:2])
        others = [source for source in node.all_input_nodes if self.states[source] is PRIMAL]
        are_zeros = all(_is_zeros(other) or not is_inexact(spec(other)) for other in others)
        return (is_view(node) or packet in _KEEP_ZEROS) and are_zeros

    def _with_arguments(self, node: Node, sources: list[Node]) -> Node:
        if sources == node.all_input_nodes:
            return node
        return self.graph.node_copy(node, dict(zip(node.all_input_nodes, sources)).__getitem__)

    def _where(self, cotangent: Node, value: Node) -> Node:
        mask = self._chosen(self.flag(cotangent), value, self._zeros(spec(value)._replace(shape=())))
        mask.meta["is_mask"] = True  # For the next order, to which `value` is absent in turn.
        return mask

    def _chosen(self, flag: Node, value: Node, otherwise: Node) -> Node:
        like = spec(value)
        if like.device != self._options.device:
            flag = call(self.graph, spec(flag)._replace(device=like.device), aten._to_copy.default, flag)
            flag.kwargs = {"device": like.device}
        return call(self.graph, like, aten.where.self, flag, value, otherwise)

    def _zeros(self, like: Spec) -> Node:
        is_row = self._options.checks_items and like.dtype.is_floating_point
        return self._full(like, cotangents.ABSENT_ROW if is_row else 0)

    def _full(self, like: Spec, value: float) -> Node:
        node = zeros_node(self.graph, like)
        node.update_arg(1, value)
        return node

    def _record(self, node: Node, flow: Flow) -> None:
        record, options = node.meta["record"], self._options
        operands: list[Node] = list(node.args)  # type: ignore[arg-type]
        if not notes_in(record) and {*flow.inside, *flow.results} <= {PRIMAL, PRESENT}:
            return
        if isinstance(record, Branch):
            wiring = record.once(("masked", flow, options), lambda: _masked_branch(record, flow, options))
        else:
            starts = _numbered([self.condition(operand) for operand in operands[: record.carries]])
            wiring = record.once(("masked", flow, starts, options), lambda: _masked_loop(record, flow, starts, options))
        given = [
            self.flag_of(False) if i is None else self.flag(operands[i]) if is_flag else self.value(operands[i])
            for i, is_flag in wiring.operands
        ]
        made = call_record(self.graph, wiring.record, given, result_specs(wiring.record, [*map(spec, given)]))
        for result, position in results_of(node).items():
            assert position is not None
            result.args, self._zeroed[result] = made[wiring.values[position]].args, result
            if self.states[result] is ABSENT:
                del self._zeroed[result]
            elif self.states[result] is MAYBE:
                self._conditions[result] = frozenset([made[wiring.flags[position]]])
            if position in wiring.row_flags:
                self.row_flags[result] = made[wiring.row_flags[position]]


class _Wiring(NamedTuple):
    """A record with flags, and how it takes the place of the one without."""

    record: Record
    operands: list[tuple[int | None, bool]]  # an old operand, and whether this is its flag. None stands for false.
    values: Sequence[int]  # for each old result, its new position
    flags: dict[int, int]  # for an old result, the position of its flag
    row_flags: dict[int, int]


def _masked_branch(branch: Branch, flow: Flow, options: _Options) -> _Wiring:
    arms = [_Rewrite(graph, flow.inside, options) for graph in branch.graphs]
    count, maybe = len(flow.results), [i for i, state in enumerate(flow.results) if state is MAYBE]
    numbers = _numbered([tuple(arm.condition(arm.results[i]) for arm in arms) for i in maybe])
    distinct = list(dict(zip(numbers, maybe)).values())
    graphs = []
    for arm in arms:
        with arm.at_the_end():
            results = [*map(arm.value, arm.results), *(arm.flag(arm.results[i]) for i in distinct)]
        graphs.append(arm.finished([*arm.arguments, *arm.given_flags.values()], results))
    operands: list[tuple[int | None, bool]] = [(i, False) for i in range(len(flow.inside) + 1)]
    operands += [(i + 1, True) for i, state in enumerate(flow.inside) if state is MAYBE]
    return _Wiring(
        with_graphs(branch, graphs), operands, range(count), {i: count + n for i, n in zip(maybe, numbers)}, {}
    )


def _masked_loop(loop: Loop, flow: Flow, starts: Sequence[int], options: _Options) -> _Wiring:
    """`starts` has equal numbers for the carries whose flags start equal. Flags that also stay equal become one."""
    step, n = _Rewrite(loop.step, flow.inside, options), loop.carries
    carried = {i: step.given_flags[step.arguments[i]] for i in range(n) if flow.inside[i] is MAYBE}
    following = {i: step.condition(step.results[i]) for i in carried}
    for i in [i for i in range(n, len(flow.results)) if flow.results[i] is MAYBE]:
        with step.graph.inserting_before(None):
            carried[i] = placeholder(step.graph, options.flag)  # whether any row has been present
        row = step.condition(step.results[i])
        following[i] = row is True or frozenset([carried[i], *(row or ())])

    def course(i: int) -> Hashable:
        start, later = starts[i] if i < n else None, following[i]
        return (start, later) if isinstance(later, bool) else (start, carried[i] in later, later - {carried[i]})

    numbers = dict(zip(carried, _numbered([*map(course, carried)])))
    distinct = list({number: i for i, number in numbers.items()}.values())
    rows = [i for i in range(n, len(flow.results)) if step.states[step.results[i]] is MAYBE]
    with step.at_the_end():
        values = [*map(step.value, step.results)]
        flags = [step.flag_of(following[i]) for i in distinct]
        results = [*values[:n], *flags, *values[n:], *(step.flag(step.results[i]) for i in rows)]
    merged = {carried[i]: carried[distinct[number]] for i, number in numbers.items()}
    for flag, kept in merged.items():
        if flag is not kept:
            flag.replace_all_uses_with(kept)
    others = [i for i in range(n, len(flow.inside)) if flow.inside[i] is MAYBE]
    arguments = [*step.arguments[:n], *(carried[i] for i in distinct), *step.arguments[n:]]
    arguments += [step.given_flags[step.arguments[i]] for i in others]
    graph, extra = step.finished(arguments, [merged.get(node, node) for node in results]), len(distinct)
    operands: list[tuple[int | None, bool]] = [(i, False) for i in range(len(flow.inside))]
    operands[n:n] = [(i if i < n else None, True) for i in distinct]
    return _Wiring(
        dataclasses.replace(loop, step=graph, carries=n + extra),
        operands + [(i, True) for i in others],
        [i if i < n else i + extra for i in range(len(values))],
        {i: n + number for i, number in numbers.items()},
        {i: len(values) + extra + position for position, i in enumerate(rows)},
    )


def _numbered(keys: Sequence[Hashable]) -> tuple[int, ...]:
    """Equal keys get equal numbers, which count up from 0."""
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(key, len(numbers)) for key in keys)


def _copy(graph: Graph) -> Graph:
    """The records stay the same objects, and so keep what has been worked out for them."""
    copy = Graph()
    copy.output(inline(copy, graph, [placeholder(copy, spec(node)) for node in inputs(graph)]))
    return copy


def _is_zeros(node: Node) -> bool:
    return node.target is aten.zeros.default or (node.target is aten.full.default and bool(node.args[1] == 0))
