"""Reverse mode on a marked graph. What it traces is a marked graph again, so there is no last order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat._errors import GradientError, fail
from hopcompat._ir.cotangents import caused_by, only_if
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.marks import Follows, Refused, Rule
from hopcompat._ir.passes import select
from hopcompat._ir.records import Branch, Loop, Record, Spec, inputs, outputs, spec, with_graphs
from hopcompat._ir.tracer import call_in_trace, mark_in_trace, trace_pure
from hopcompat._transforms.build import Tensors
from hopcompat._transforms.dependence import Flags, positions, through
from hopcompat._transforms.vjp.plans import Plan, make_plan
from hopcompat._transforms.walk import Functional, Walk, called, plain, transformable

Optionals = Sequence[Tensor | None]
# From a cotangent, or None, for each result to a gradient, or None, for each argument
Pullback = Callable[[Optionals], Optionals]


@dataclass(eq=False)
class Tracked:
    value: Tensor
    is_active: bool = False  # whether a gradient flows through it


class Vjp(Walk[Tracked]):
    """Calling it traces forward. `gradients` then traces backward."""

    def __init__(self, saves_residuals: bool) -> None:
        self._keeps_products, self._functional = saves_residuals, Functional()
        self._tape: list[tuple[Sequence[Tracked], Sequence[Tracked | None], Pullback]] = []

    def gradients(self, results: Sequence[Tracked], cotangents: Optionals, wanted: Sequence[Tracked]) -> Optionals:
        sums: dict[Tracked | None, Tensor] = {}

        def add(targets: Sequence[Tracked], terms: Optionals) -> None:
            for target, term in zip(targets, terms, strict=True):
                if target.is_active and term is not None:
                    sums[target] = sums[target] + term if target in sums else term

        add(results, cotangents)
        for arguments, made, pullback in reversed(self._tape):
            if any(result in sums for result in made):
                add(arguments, pullback([sums.get(result) for result in made]))
        return [sums.get(argument) for argument in wanted]

    def call(self, node: Node, arguments: list[Tracked]) -> Sequence[Tracked | None]:
        tensors, active = [argument.value for argument in arguments], positions(a.is_active for a in arguments)
        if not active:
            return [value if value is None else Tracked(value) for value in called(node, tensors)]
        with self._functional.of(tensors) as given, torch.enable_grad():
            leaves = [given[i].requires_grad_() for i in active]
            results = called(node, given, transformable(node))
            made = [r if r is None else Tracked(plain([r])[0], r.requires_grad) for r in results]

        def pullback(cotangents: Optionals) -> Optionals:
            roots = [r for r, cotangent in zip(results, cotangents) if r is not None and cotangent is not None]
            with self._functional.of([cotangent for cotangent in cotangents if cotangent is not None]) as seeds:
                # With `create_graph`, torch's formulas keep to operators that have a derivative themselves.
                found = plain(torch.autograd.grad(roots, leaves, seeds, create_graph=True, allow_unused=True))
            return [only_if(gradient, tensors[0]) for gradient in found] if node.meta.get("is_mask") else found

        self._tape.append(([arguments[i] for i in active], made, pullback))
        return made

    def mark(self, rule: Rule, arguments: list[Tracked]) -> Sequence[Tracked]:
        given, sources = [a.value for a in arguments], [arguments[i] for i in rule.sources("reverse", len(arguments))]
        values = mark_in_trace(rule, given)
        made = [Tracked(value, any(source.is_active for source in sources)) for value in values]

        def pullback(cotangents: Optionals) -> Optionals:
            if isinstance(rule, Follows):
                return cotangents
            if isinstance(rule, Refused):
                fail(GradientError, rule.message, rule.line)
            assert rule.backward is not None
            causes = [seed for seed in cotangents if seed is not None]
            seeds = [Spec.of(value).zeros() if seed is None else seed for value, seed in zip(values, cotangents)]
            seeds = [caused_by(seed, *causes) for seed in seeds]
            found = evaluate(rule.backward(), [*values, *given[rule.results :], *seeds], call_in_trace)
            return [None if gradient is None else caused_by(gradient, *causes) for gradient in found]

        self._tape.append((sources, made, pullback))
        return made

    def record(self, node: Node, record: Record, operands: list[Tracked]) -> Sequence[Tracked]:
        given, flags = through(record, [operand.is_active for operand in operands], "reverse")
        tensors = [operand.value for operand in operands]
        if not any(flags):
            return [Tracked(value) for value in self.forward(node, lambda: (call_in_trace(record, tensors), []))[0]]
        plan = record.once(("plan", given, self._keeps_products), lambda: _plan(record, given, self._keeps_products))
        values, saved = self.forward(node, lambda: plan.forward(tensors))
        length = tensors[record.carries].shape[0] if isinstance(record, Loop) and record.xs else 0
        made = [*map(Tracked, values, flags)]
        self._tape.append((operands, made, lambda cotangents: plan.backward(tensors, saved, [*cotangents], length)))
        return made

    def forward(self, node: Node, run: Callable[[], tuple[Tensors, Tensors]]) -> tuple[Tensors, Tensors]:
        """A nested record's results, and what its backward needs."""
        return run()


def _plan(record: Record, flags: Flags, saves_residuals: bool) -> Plan:
    given = flags[1:] if isinstance(record, Branch) else flags
    graphs, vjps = zip(*[_differentiated(graph, given, saves_residuals) for graph in record.graphs])
    checkpoints = record.checkpoints if isinstance(record, Loop) else None
    return make_plan(with_graphs(record, graphs), vjps, checkpoints, saves_residuals)


def _differentiated(graph: Graph, flags: Flags, saves_residuals: bool) -> tuple[Graph, Graph]:
    """`graph` again and its vjp, from one trace, so that a plan can tell which calls they share."""
    count, results = len(flags), len(outputs(graph))

    def both(tensors: Tensors) -> Optionals:
        vjp, arguments = Vjp(saves_residuals), [*map(Tracked, tensors, flags)]
        made = vjp(graph, arguments)
        return [*(result.value for result in made), *vjp.gradients(made, tensors[count:], arguments)]

    (joint,), _ = trace_pure([both], [*map(spec, inputs(graph) + outputs(graph))])
    forward = select(joint, range(count), range(results))
    return forward, select(joint, range(count + results), range(results, results + count))
