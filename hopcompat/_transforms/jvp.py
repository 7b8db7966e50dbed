"""Forward mode. A loop carries each tangent beside its value, so nothing is kept from trip to trip."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import Graph, Node

from hopcompat import _compat
from hopcompat._compat.transforms import forward_mode
from hopcompat._errors import GradientError, fail
from hopcompat._ir import tracer
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.marks import Follows, Refused, Rule
from hopcompat._ir.passes import become_zeros
from hopcompat._ir.records import Branch, Loop, Record, Spec, is_inexact
from hopcompat._ir.tracer import call_in_trace, mark_in_trace
from hopcompat._transforms import build
from hopcompat._transforms.build import Tensors
from hopcompat._transforms.dependence import Flags, positions, through
from hopcompat._transforms.walk import Functional, Operator, Walk, called, plain, transformable

aten = torch.ops.aten


class Dual(NamedTuple):
    value: Tensor
    tangent: Tensor | None = None

    def filled(self) -> Tensor:
        return Spec.of(self.value).zeros() if self.tangent is None else self.tangent


def flatten(duals: Sequence[Dual], flags: Flags) -> Tensors:
    """The values, and then a tangent for each that is flagged."""
    return [dual.value for dual in duals] + [duals[i].filled() for i in positions(flags)]


def unflatten(tensors: Tensors, flags: Flags) -> list[Dual]:
    tangents = dict(zip(positions(flags), tensors[len(flags) :], strict=True))
    return [Dual(value, tangents.get(i)) for i, value in enumerate(tensors[: len(flags)])]


class Jvp(Walk[Dual]):
    def call(self, node: Node, arguments: list[Dual]) -> Sequence[Dual | None]:
        if all(dual.tangent is None for dual in arguments):
            return [value if value is None else Dual(value) for value in called(node, [d.value for d in arguments])]
        try:
            return _pushed(node, arguments, transformable(node))
        except NotImplementedError:
            if node.target not in _compat.decomposition_table:
                raise
        return _pushed(node, arguments, _compat.decomposition_table[node.target])

    def mark(self, rule: Rule, arguments: list[Dual]) -> Sequence[Dual]:
        given = [dual.value for dual in arguments]
        values = mark_in_trace(rule, given)
        sources = [arguments[i] for i in rule.sources("forward", len(arguments))]
        if all(dual.tangent is None for dual in sources):
            return [Dual(value) for value in values]
        if isinstance(rule, Refused):
            fail(GradientError, rule.message, rule.line)
        if isinstance(rule, Follows):
            # Reverse mode takes the same way through the tangent as through the value.
            return [Dual(values[0], *mark_in_trace(rule, _followed(rule, arguments)))]
        read = [*values, *given[rule.results :], *(dual.filled() for dual in sources)]
        return [*map(Dual, values, evaluate(rule.jvp(), read, call_in_trace))]

    def record(self, node: Node, record: Record, operands: list[Dual]) -> Sequence[Dual]:
        given, made = through(record, [dual.tangent is not None for dual in operands], "forward")
        if not any(made):
            return [Dual(value) for value in call_in_trace(record, [dual.value for dual in operands])]
        if isinstance(record, Branch):
            arms = [partial(_arm, graph, operands[1:], made) for graph in record.graphs]
            return unflatten(build.switch(operands[0].value, arms, record), made)
        return _loop(record, operands, given, made)


def _arm(graph: Graph, operands: list[Dual], made: Flags, _: Tensors) -> Tensors:
    return flatten(Jvp()(graph, operands), made)


def _loop(loop: Loop, operands: list[Dual], given: Flags, made: Flags) -> list[Dual]:
    n, end = loop.carries, loop.carries + loop.xs

    def step(carry: Tensors, x: Tensors) -> Tensors:
        results = Jvp()(loop.step, [*unflatten(carry, given[:n]), *unflatten(x, given[n:end]), *operands[end:]])
        return flatten(results[:n], given[:n]) + flatten(results[n:], made[n:])

    start, xs = flatten(operands[:n], given[:n]), flatten(operands[n:end], given[n:end])
    results = build.like(loop, step, start, xs)
    return unflatten(results[: len(start)], given[:n]) + unflatten(results[len(start) :], made[n:])


def _followed(rule: Follows, arguments: list[Dual]) -> Tensors:
    assert rule.forward is not None
    return [arguments[rule.forward].filled(), *(dual.filled() for dual in arguments[1:])]


def _pushed(node: Node, arguments: list[Dual], target: Operator | None) -> list[Dual | None]:
    """By torch's own formula."""
    flags = tuple(dual.tangent is not None for dual in arguments)
    current = tracer.current()
    assert current is not None
    tensors = [current.lift(tensor) for tensor in flatten(arguments, flags)]
    last = next(iter(reversed(current.recorder.graph.nodes)))
    with forward_mode(), Functional().of(tensors) as functional:
        duals = [v if t is None else forward_ad.make_dual(v, t) for v, t in unflatten(functional, flags)]
        results = called(node, duals, target)
        pairs = [plain(forward_ad.unpack_dual(r) if r is not None and is_inexact(r) else (r, None)) for r in results]
    _drop_absent_terms(last, {current.node(tangent) for tangent in tensors[len(flags) :]})
    return [None if value is None else Dual(value, tangent) for value, tangent in pairs]


def _drop_absent_terms(last: Node, linear: set[Node]) -> None:
    """A formula computes with zeros for an argument that has no tangent. That costs time, and `0 * inf` is NaN."""
    absent: set[Node] = set()
    node = last
    while (node := node.next).op != "root":
        terms = [source for source in node.all_input_nodes if source in linear]
        if terms or node.meta.get("is_absent"):
            linear.add(node)
        if node in linear and absent.issuperset(terms):
            absent.add(node)
            if "spec" in node.meta:
                become_zeros(node)
        elif node.target is aten.add.Tensor and not node.kwargs and len(node.args) == len(terms) == 2:
            rest = [term for term in terms if term not in absent]
            if len(rest) == 1 and str(rest[0].meta["spec"]) == str(node.meta["spec"]):
                node.target, node.args = aten.alias.default, (rest[0],)
