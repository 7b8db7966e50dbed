"""A program's parts as compiled code: one function for forward, and one for each way that backward is asked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor
from torch.fx import Graph

from hopcompat._backends import cpp
from hopcompat._backends.compilers import Code, Compiler, interpreted, reported
from hopcompat._ir.passes import select
from hopcompat._ir.records import Branch, Count, Loop, Spec, inputs, outputs, spec
from hopcompat._ir.sizes import Symbols, resolved_size, symbols
from hopcompat._ir.specialize import specialized_record
from hopcompat._ir.tracer import lock, trace_pure
from hopcompat._program.absence import Gradients
from hopcompat._program.autograd import Given, Uncompiled
from hopcompat._program.program import Part
from hopcompat._program.sizes import Sizes
from hopcompat._program.transformed import Length, Operation, calling
from hopcompat._transforms.dependence import positions

_MOST_SIZES = 16  # for which a part keeps what transforms have made of it


@dataclass(frozen=True)
class _Function:
    graph: Graph
    code: Code
    positions: list[int]  # of the results that are not None
    places: dict[int, int | slice]  # of the gradients' flags, which are a backward's last result
    is_cpp: bool


class CompiledPart:
    def __init__(self, part: Part, index: torch.device, sizes: Sizes, length: Count, compiler: Compiler) -> None:
        """`index` is where a branch's index is, and `length` is a scan's."""
        self._part, self._sizes, self._length, self._compiler = part, sizes, length, compiler
        record = part.record
        self._specs = [spec(node) for node in inputs(record.graphs[0])]
        if isinstance(record, Branch):
            self._specs.insert(0, Spec((), torch.int64, index))
        else:
            rows = range(record.carries, record.carries + record.xs)
            self._specs = [like.stacked(length) if i in rows else like for i, like in enumerate(self._specs)]
        self._traced = Uncompiled(part)
        self._backward: dict[tuple[tuple[bool, ...], bool], _Function] = {}
        self._operations: dict[tuple[int, ...], Operation] = {}
        if not part.is_transformed:  # Otherwise only what a transform makes of it will run.
            self._forward = self._compile_forward()
        self.is_cpp = not part.is_transformed and self._forward.is_cpp

    @property
    def forward_graph(self) -> Graph:
        return self._forward.graph

    @property
    def forward_code(self) -> Code:
        return self._forward.code

    def forward(self, sizes: tuple[int, ...], operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results, count = self._forward.code(operands, sizes), len(self._part.outputs)
        return results[:count], results[count:]

    def backward(self, sizes: tuple[int, ...], given: Given) -> Gradients:
        arguments = given.arguments
        key = tuple([argument is not None for argument in arguments]), given.checks_items
        if key not in self._backward:
            with lock:
                self._backward[key] = self._backward.get(key) or self._compile_backward(*key)
        function = self._backward[key]
        # Compiling may have assumed more about the sizes than forward did. Later calls then get another program.
        code = function.code if self._sizes.admit(sizes) else interpreted(function.graph, self._sizes.symbols)
        tensors = [argument for argument in arguments if argument is not None]
        if self.is_cpp and not (function.is_cpp and code is function.code):
            tensors = [tensor.detach() for tensor in tensors]
        found = dict(zip(function.positions, code(tensors, sizes)))
        count = len(given.operands)
        return Gradients([found.get(position) for position in range(count)], found.get(count), function.places)

    def symbols(self, sizes: tuple[int, ...]) -> Symbols:
        return dict(zip(self._sizes.symbols, sizes))

    def operation(self, sizes: tuple[int, ...], operands: Sequence[Tensor]) -> Operation:
        """There is one for each value of the sizes in the step. A scan's length stays open."""
        key = tuple([sizes[position] for position in self._sizes_in_step])
        if (found := self._operations.get(key)) is None:
            found = self._new_operation(self.symbols(sizes), [*map(Spec.of, operands)])
            self._operations = dict([*self._operations.items(), (key, found)][-_MOST_SIZES:])
        return found

    @cached_property
    def _sizes_in_step(self) -> list[int]:
        with lock, self._sizes.compiling():
            used = symbols(self._part.marked(), [])
        return [position for position, symbol in enumerate(self._sizes.symbols) if symbol in used]

    def _new_operation(self, values: Symbols, specs: list[Spec]) -> Operation:
        record, length = specialized_record(self._part.marked(), values), None
        is_open = (
            isinstance(self._length, torch.SymInt) and self._sizes.position(self._length) not in self._sizes_in_step
        )
        if is_open and isinstance(record, Loop):
            length = Length(Sizes(), record.carries)
            rows = length.sizes.symbol(specs[record.carries].shape[0])
            for i in range(record.carries, record.carries + record.xs):
                specs[i] = specs[i]._replace(shape=(rows, *specs[i].shape[1:]))
        return Operation(lambda: calling(record, specs), self._compiler, length, title=self._part.title)

    def whole_backward(self) -> Graph:
        """The graph for a loss that uses every result."""
        assert self._part.plan is not None
        read = [position in self._part.plan.operands_read for position in range(len(self._specs))]
        saved = [True] * (len(outputs(self._forward.graph)) - len(self._part.outputs))
        return self._compile_backward((*read, *saved, *self._part.differentiable), False).graph

    def _compile_backward(self, present: tuple[bool, ...], checks_items: bool) -> _Function:
        made, count = [spec(node) for node in outputs(self._forward.graph)], len(self._part.outputs)
        specs = [like if flag else None for like, flag in zip([*self._specs, *made[count:], *made[:count]], present)]
        with self._sizes.compiling(), torch.no_grad():
            graph, places = self._traced.backward_graph(specs, self._length, checks_items, has_flags=True)
            return self._compile(graph, places, f"the backward of {self._part.title}")

    def _compile_forward(self) -> _Function:
        with self._sizes.compiling(), torch.no_grad():
            (graph,), _ = trace_pure([lambda operands: [*chain(*self._traced.forward(operands))]], self._specs)
            is_test = isinstance(self._part.record, Branch) and self._part.title.startswith("`while_loop`")
            return self._compile(graph, {}, f"{'the first test of ' * is_test}{self._part.title}")

    def _compile(self, graph: Graph, places: dict[int, int | slice], subject: str) -> _Function:
        if len(present := positions(outputs(graph))) < len(outputs(graph)):
            graph = select(graph, range(len(inputs(graph))), present)
        code = reported(self._compiler, subject, graph, self._sizes.symbols)
        return _Function(graph, code, present, places, cpp.code_of(graph) is not None)


@dataclass
class Bound:
    """A compiled part with the sizes of one call."""

    part: CompiledPart
    sizes: tuple[int, ...]

    @property
    def reads_memory(self) -> bool:
        return self.part.is_cpp

    def forward(self, operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return self.part.forward(self.sizes, operands)

    def backward(self, given: Given, length: Count) -> Gradients:
        return self.part.backward(self.sizes, given)

    def operation(self, operands: Sequence[Tensor]) -> Operation:
        return self.part.operation(self.sizes, operands)

    def resolved(self, size: Count, operands: Sequence[Tensor]) -> Count:
        return resolved_size(self.symbols, size)

    @property
    def symbols(self) -> Symbols:
        return self.part.symbols(self.sizes)
