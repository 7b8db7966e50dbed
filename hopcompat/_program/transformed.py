"""A part under transforms: its marked graph, and each graph that is made from it, when that is first needed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat import _compat
from hopcompat._backends.compilers import Code, Compiler, interpreted
from hopcompat._compat.transforms import legacy_vmap_off
from hopcompat._errors import GradientError, fail
from hopcompat._ir.collectives import communicates
from hopcompat._ir.editing import call, call_record, placeholder
from hopcompat._ir.hoisting import is_view
from hopcompat._ir.marks import unmarked
from hopcompat._ir.passes import select
from hopcompat._ir.records import Branch, Count, Record, Spec, inputs, outputs, result_specs, spec
from hopcompat._ir.tracer import lock, trace_pure
from hopcompat._program.sizes import Sizes
from hopcompat._transforms import jvp
from hopcompat._transforms.dependence import Flags, positions, reached
from hopcompat._transforms.vjp.halves import Halves, whole_backward
from hopcompat._transforms.vmap import Lanes, Vmap

T = TypeVar("T")
Dims = tuple[int | None, ...]

_MOST_DERIVED = 32  # from one operation
_COLLECTIVE = (
    "A lowered body that calls a collective has a first backward, and no other derivative or `vmap`.\n"
    "Communicate outside the loop."
)


class Partial(NamedTuple):
    """An operation that gives only some of the results asked for. The others are zero."""

    operation: Operation
    present: Flags

    def spread(self, results: Sequence[Tensor]) -> list[Tensor | None]:
        rest = iter(results)
        return [next(rest) if flag else None for flag in self.present]


@dataclass(eq=False)
class Operation:
    """A pure function of tensors that can be run, and transformed into another."""

    make: Callable[[], Graph]
    compiler: Compiler | None
    # Whether forward keeps anything for backward. Most operations that could be differentiated again never are.
    saves: bool

    def __post_init__(self) -> None:
        self._derived: dict[Hashable, Any] = {}

    @classmethod
    def of(cls, record: Callable[[], Record], operands: Sequence[Tensor], compiler: Compiler | None) -> Operation:
        specs = [Spec.of(operand) for operand in operands]

        def make() -> Graph:
            graph, marked = Graph(), record()
            arguments = [placeholder(graph, like) for like in specs]
            graph.output(call_record(graph, marked, arguments, result_specs(marked, specs)))
            return graph

        return cls(make, compiler, saves=True)

    @cached_property
    def graph(self) -> Graph:
        return self.make()

    def run(self, operands: Sequence[Tensor]) -> list[Tensor]:
        with torch.no_grad(), legacy_vmap_off():
            return self._code(operands, ()) if _compat.runs_for_real() else interpreted(self._pure, {})(operands, ())

    @cached_property
    def _pure(self) -> Graph:
        return _with_fresh_results(unmarked(self.graph))

    @cached_property
    def _code(self) -> Code:
        if self.compiler is None:
            return interpreted(self._pure, {})
        with lock, Sizes().compiling():
            return self.compiler(self._pure, {})

    def differentiable(self, wanted: Flags) -> Flags:
        """The results that a gradient flows from."""
        return self._once(("differentiable", wanted), lambda: reached(self.graph, wanted, "reverse"))

    def vmap(self, operands: Sequence[Tensor], dims: Dims, size: Count) -> tuple[Operation, Dims]:
        """For these operands, with lanes along `dims`. Also gives where the results have theirs."""

        def make() -> tuple[Operation, Dims]:
            made: list[Lanes] = []

            def batched(tensors: list[Tensor]) -> list[Tensor]:
                made.extend(Vmap(size)(self.graph, [*map(Lanes, tensors, dims)]))
                return [value.tensor for value in made]

            (graph,), _ = trace_pure([batched], [Spec.of(operand) for operand in operands])
            return self._like(graph, self.saves), tuple(value.dim for value in made)

        return self._once(("vmap", dims, str(size)), make)

    def jvp(self, given: Flags, with_values: bool) -> Partial:
        """It takes a tangent for each `given` operand after the operands, and gives tangents after any values."""

        def pushed(tensors: list[Tensor]) -> list[Tensor | None]:
            results = jvp.Jvp()(self.graph, jvp.unflatten(tensors, given))
            return [*(dual.value for dual in results if with_values), *(dual.tangent for dual in results)]

        def make() -> Partial:
            specs = [spec(node) for node in inputs(self.graph)]
            return self._partial(trace_pure([pushed], specs + [specs[i] for i in positions(given)])[0][0])

        return self._once(("jvp", given, with_values), make)

    def saving(self, wanted: Flags) -> Operation:
        """It gives what `resumed` needs after its results."""
        return self._once(("saving", wanted), lambda: self._like(self._halves(wanted).forward, saves=False))

    def resumed(self, wanted: Flags, seeded: Flags) -> Partial:
        """From the operands, what was saved, and the cotangents of the `seeded` results, to the gradients."""
        return self._once(("resumed", wanted, seeded), lambda: self._partial(self._halves(wanted).backward(seeded)))

    def backward(self, wanted: Flags, seeded: Flags) -> Partial:
        """The same where nothing was saved."""

        def make() -> Partial:
            return self._partial(whole_backward(self.graph, wanted, seeded, self._keeps_products))

        return self._once(("backward", wanted, seeded), make)

    def _halves(self, wanted: Flags) -> Halves:
        return self._once(("halves", wanted), lambda: Halves(self.graph, wanted, self._keeps_products))

    @property
    def _keeps_products(self) -> bool:
        """Off the CPU, memory is scarcer than time."""
        return self.compiler is not None and all(spec(node).device.type == "cpu" for node in inputs(self.graph))

    def _like(self, graph: Graph, saves: bool) -> Operation:
        return Operation(lambda: graph, self.compiler, saves)

    def _partial(self, graph: Graph) -> Partial:
        present = tuple(node is not None for node in outputs(graph))
        return Partial(self._like(select(graph, range(len(inputs(graph))), positions(present)), saves=False), present)

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if (found := self._derived.get(key)) is None:
            if communicates(Branch((self.graph,))):
                fail(GradientError, _COLLECTIVE)
            with lock, _compat.disable_autocast():
                found = self._derived.get(key) or make()
                self._derived = dict([*self._derived.items(), (key, found)][-_MOST_DERIVED:])
        return found


def _with_fresh_results(graph: Graph) -> Graph:
    """No result shares memory with an operand or another result."""
    end: Node = next(iter(reversed(graph.nodes)))
    results: list[Node] = []
    for node in outputs(graph):
        is_computed = (
            node.op != "placeholder" and not is_view(node) and node.target is not torch.ops.aten._unsafe_view.default
        )
        if not is_computed or node in results:
            with graph.inserting_before(end):
                node = call(graph, spec(node), torch.ops.aten.clone.default, node)
            node.kwargs = {"memory_format": torch.contiguous_format}
        results.append(node)
    end.args = (results,)
    return graph
