"""A part under transforms: its marked graph, and each graph that is made from it, when that is first needed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat import _compat
from hopcompat._backends.compilers import Code, Compiler, Fastest, interpreted, reported
from hopcompat._compat.symbolic import no_new_guards
from hopcompat._compat.transforms import legacy_vmap_off
from hopcompat._errors import GradientError, fail
from hopcompat._ir.collectives import communicates
from hopcompat._ir.editing import call, call_record, placeholder
from hopcompat._ir.hoisting import is_view
from hopcompat._ir.marks import unmarked
from hopcompat._ir.passes import select
from hopcompat._ir.records import Branch, Count, Loop, Record, Spec, all_nodes, inputs, outputs, result_specs, spec
from hopcompat._ir.specialize import specialized
from hopcompat._ir.tracer import lock, trace_pure
from hopcompat._program.sizes import Sizes
from hopcompat._transforms import jvp
from hopcompat._transforms.dependence import Flags, positions, reached
from hopcompat._transforms.vjp.split import Split, whole_backward
from hopcompat._transforms.vmap import Lanes, Vmap

aten = torch.ops.aten

T = TypeVar("T")
Dims = tuple[int | None, ...]
Operands = Sequence[Tensor]

_MOST_DERIVED = 32  # from one operation
_NEEDS_LENGTH = object()
_COLLECTIVE = (
    "A lowered body that calls a collective has a first backward, and no other derivative or `vmap`.\n"
    "Communicate outside the loop."
)


class Length(NamedTuple):
    """A scan's length, as the one symbol of `sizes`. Each derived operation takes that operand at the same place."""

    sizes: Sizes
    operand: int
    dim: int = 0

    def of(self, operands: Operands) -> tuple[int]:
        return (operands[self.operand].shape[self.dim],)

    def beside(self, lanes: Dims) -> Length:
        dim = lanes[self.operand]
        return self._replace(dim=self.dim + (dim is not None and dim <= self.dim))


class Partial(NamedTuple):
    """An operation that gives only some of the results asked for. The others are zero."""

    operation: Operation
    present: Flags
    places: Mapping[int, int | slice] = {}  # If there are any, the last result has the gradients' flags at these.

    def spread(self, results: Sequence[Tensor]) -> list[Tensor | None]:
        rest = iter(results)
        return [next(rest) if flag else None for flag in self.present]


@dataclass(eq=False)
class Operation:
    """A pure function of tensors that can be run, and transformed into another."""

    make: Callable[[], Graph]
    compiler: Compiler | None = None
    length: Length | None = None
    # Whether forward keeps anything for backward. Most derivatives that could be differentiated again never are.
    saves: bool = True
    # A graph with the same results, which runs faster but is worse to transform
    make_faster: Callable[[], Graph] | None = None
    title: str = ""  # of the loop or branch that it was made from

    def __post_init__(self) -> None:
        self._derived: dict[Hashable, Any] = {}
        self._differentiable: dict[Flags, Flags] = {}
        self._halves: dict[Flags, Split] = {}
        self._underivable: set[Flags] = set()

    @cached_property
    def graph(self) -> Graph:
        return self.make()

    def run(self, operands: Operands) -> list[Tensor]:
        code = self._code if _compat.runs_for_real() else self._interpreted
        sizes = () if self.length is None else self.length.of(operands)
        if self.length is not None and not self.length.sizes.admit(sizes):  # Its compiler has assumed more.
            return self._fixed(operands).run(operands)
        with torch.no_grad(), legacy_vmap_off():
            return code(operands, sizes)

    def differentiable(self, wanted: Flags) -> Flags:
        """The results that a gradient flows from."""
        if wanted not in self._differentiable:
            self._differentiable[wanted] = reached(self.graph, wanted, "reverse")
        return self._differentiable[wanted]

    def vmap(self, operands: Operands, dims: Dims, size: Count) -> tuple[Operation, Dims]:
        """It takes operands that have lanes along `dims`. Also gives where its results have theirs."""
        return self._once(("vmap", dims, str(size)), operands, lambda other: other._vmap(dims, size))

    def jvp(self, operands: Operands, given: Flags, with_values: bool) -> Partial:
        """It takes a tangent for each `given` operand after the operands, and gives tangents after any values."""
        return self._once(("jvp", given, with_values), operands, lambda other: other._jvp(given, with_values))

    def saving(self, operands: Operands, wanted: Flags) -> Operation:
        """It gives what `resumed` needs after its results."""
        return self._once(("saving", wanted), operands, lambda other: other._like(other._halved(wanted).forward))

    def can_save(self, operands: Operands, wanted: Flags) -> bool:
        """False if it has no derivative. That is an error only once backward asks for one."""
        if wanted not in self._underivable:
            try:
                self.saving(operands, wanted)
            except (GradientError, RuntimeError):
                self._underivable.add(wanted)
        return wanted not in self._underivable

    def resumed(self, operands: Operands, wanted: Flags, seeded: Flags) -> Partial:
        """From the operands, what was saved, and the cotangents of the `seeded` results, to the gradients."""

        def make(other: Operation) -> Partial:
            return other._partial(*other._halved(wanted).backward(seeded))

        return self._once(("resumed", wanted, seeded), operands, make)

    def backward(self, operands: Operands, wanted: Flags, seeded: Flags) -> Partial:
        """The same where nothing was saved."""

        def make(other: Operation) -> Partial:
            return other._partial(*whole_backward(other.graph, wanted, seeded, other._keeps_products))

        return self._once(("backward", wanted, seeded), operands, make)

    # Deriving

    def _once(self, key: Hashable, operands: Operands, make: Callable[[Operation], T]) -> T:
        if (found := self._derived.get(key)) is None:
            found = self._kept(key, lambda: self._made(make))
        if found is not _NEEDS_LENGTH:
            return found
        other = self._fixed(operands)
        return other._once(key, operands, make)

    def _kept(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with lock:
            found = self._derived.get(key) or make()
            self._derived = dict([*self._derived.items(), (key, found)][-_MOST_DERIVED:])
        return found

    def _made(self, make: Callable[[Operation], object]) -> object:
        if communicates(Branch((self.graph,))):
            fail(GradientError, _COLLECTIVE)
        if self.length is None:
            return make(self)
        try:
            with self.length.sizes.compiling(), no_new_guards(_compat.fake_mode().shape_env):
                return make(self)
        except Exception:  # Not every rule of torch's takes a symbol. Any other error comes again without one.
            return _NEEDS_LENGTH

    def _fixed(self, operands: Operands) -> Operation:
        """For this length alone."""
        assert self.length is not None
        values = dict(zip(self.length.sizes.symbols, sizes := self.length.of(operands)))
        return self._kept(sizes, lambda: self._with(lambda: specialized(self.graph, values), None, self.saves))

    def _vmap(self, dims: Dims, size: Count) -> tuple[Operation, Dims]:
        def with_lanes(like: Spec, dim: int | None) -> Spec:
            return like if dim is None else like._replace(shape=(*like.shape[:dim], size, *like.shape[dim:]))

        def traced(in_blocks: bool) -> tuple[Graph, Dims]:
            made: list[Lanes] = []

            def batched(tensors: list[Tensor]) -> list[Tensor]:
                made.extend(Vmap(size, in_blocks)(self.graph, [*map(Lanes, tensors, dims)]))
                return [value.tensor for value in made]

            (graph,), _ = trace_pure([batched], [*map(with_lanes, map(spec, inputs(self.graph)), dims)])
            return graph, tuple(value.dim for value in made)

        graph, made = traced(in_blocks=False)
        operation = self._with(lambda: graph, self.length and self.length.beside(dims), self.saves)
        if isinstance(self.compiler, Fastest) and _has_while_loop(graph) and self.compiler.choice(graph) == "C++":
            operation.make_faster = lambda: traced(in_blocks=True)[0]
        return operation, made

    def _jvp(self, given: Flags, with_values: bool) -> Partial:
        def pushed(tensors: list[Tensor]) -> list[Tensor | None]:
            results = jvp.Jvp()(self.graph, jvp.unflatten(tensors, given))
            return [*(dual.value for dual in results if with_values), *(dual.tangent for dual in results)]

        specs = [spec(node) for node in inputs(self.graph)]
        return self._partial(trace_pure([pushed], specs + [specs[i] for i in positions(given)])[0][0])

    def _halved(self, wanted: Flags) -> Split:
        if wanted not in self._halves:
            self._halves[wanted] = Split(self.graph, wanted, self._keeps_products)
        return self._halves[wanted]

    @property
    def _keeps_products(self) -> bool:
        """Off the CPU, memory is scarcer than time."""
        return self.compiler is not None and all(spec(node).device.type == "cpu" for node in inputs(self.graph))

    def _like(self, graph: Graph) -> Operation:
        return self._with(lambda: graph, self.length, saves=False)

    def _with(self, make: Callable[[], Graph], length: Length | None, saves: bool) -> Operation:
        return Operation(make, self.compiler, length, saves, title=self.title)

    def _partial(self, graph: Graph, places: Mapping[int, int | slice] | None = None) -> Partial:
        present = tuple(node is not None for node in outputs(graph))
        return Partial(self._like(select(graph, range(len(inputs(graph))), positions(present))), present, places or {})

    # Running

    @cached_property
    def _interpreted(self) -> Code:
        return interpreted(_runnable(self.graph), {} if self.length is None else self.length.sizes.symbols)

    @cached_property
    def _code(self) -> Code:
        if self.compiler is None:
            return self._interpreted
        sizes = Sizes() if self.length is None else self.length.sizes
        with lock, sizes.compiling():
            graph = self.graph if self.make_faster is None else self.make_faster()
            return reported(self.compiler, f"a transform of {self.title}", _runnable(graph), sizes.symbols)


def calling(record: Record, operands: Sequence[Spec]) -> Graph:
    graph = Graph()
    graph.output(
        call_record(graph, record, [placeholder(graph, like) for like in operands], result_specs(record, operands))
    )
    return graph


def _has_while_loop(graph: Graph) -> bool:
    records = [node.meta.get("record") for node in all_nodes(Branch((graph,)))]
    return any(isinstance(record, Loop) and not record.xs for record in records)


def _runnable(marked: Graph) -> Graph:
    """Without marks. No result shares memory with an operand or another result."""
    graph = unmarked(marked)
    end: Node = next(iter(reversed(graph.nodes)))
    results: list[Node] = []
    for node in outputs(graph):
        if node.op == "placeholder" or is_view(node) or node.target is aten._unsafe_view.default or node in results:
            with graph.inserting_before(end):
                node = call(graph, spec(node), aten.clone.default, node)
            node.kwargs = {"memory_format": torch.contiguous_format}
        results.append(node)
    end.args = (results,)
    return graph
