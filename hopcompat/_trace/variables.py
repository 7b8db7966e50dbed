"""What goes into and comes out of a traced body."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from hopcompat._compat.layouts import estimates
from hopcompat._ir.buffers import with_buffers
from hopcompat._ir.layouts import Order
from hopcompat._ir.notes import Notes
from hopcompat._ir.passes import extract, reads
from hopcompat._ir.records import Requirement, Spec
from hopcompat._ir.records import inputs as inputs_of
from hopcompat._ir.scopes import Definition, scoped

aten = torch.ops.aten


class Role(enum.Enum):
    CARRY = "carry"
    REBOUND = "rebound"  # an attribute, item or variable that the body assigns; it travels as a carry
    ROW = "xs"  # `source` is the whole of it
    LAYER = "layer"  # `source` is one tensor for each trip; the body names the first
    CAPTURED = "captured"
    CONSTANT = "constant"  # made by `torch.tensor` in the body
    SEED = "seed"  # `source` is the call's `Effect` on torch's generator
    COLLECTOR = "collector"  # takes the sparse gradient of the table that is its `source`
    SIZE = "size"  # the value of a local size, or a count that keeps a loop within its buffers. It starts at zero.
    CHECK = "check"  # true until an assertion in the body fails; `source` is its `Failure`, or None for any


@dataclass(eq=False)
class Variable:
    role: Role
    name: str
    spec: Spec
    source: Any = None
    strides: tuple[Any, ...] | None = None
    requires_grad: bool = False
    is_leaf: bool = False
    is_offset: bool = False  # whether it may start after the start of its memory
    is_conj: bool = False
    is_neg: bool = False

    def viewed_as(self, tensor: torch.Tensor) -> Variable:
        """Take over what makes `tensor` a view, besides its strides."""
        self.is_offset = self.role is Role.ROW or estimates([tensor.storage_offset()]) != [0]
        self.is_conj, self.is_neg = tensor.is_conj(), tensor.is_neg()
        return self


# An output of a body: a variable's next value, or the result at a position
Output = Variable | int


@dataclass
class Trace:
    """One function, forward and then backward in one graph."""

    graph: Graph
    notes: Notes
    inputs: dict[Variable, Node]
    outputs: dict[Output, Node]  # of the variables, only those that change
    differentiable: set[Output]
    result: Any  # as the function returned it, for its structure
    written: dict[Variable, list[tuple[str, str]]]  # in place, with the operator and the line of each write
    quiet: set[Variable]  # written behind autograd's back, as BatchNorm does
    draws: bool
    inner: list[Any]
    orders: dict[Output, tuple[Order, Order]] = field(default_factory=dict)  # in memory, before and after
    late: set[Variable] = field(default_factory=set)  # read after a write to another
    cotangents: dict[Output, Node] = field(default_factory=dict)
    gradients: dict[Variable, Node] = field(default_factory=dict)
    failure: Exception | None = None
    sizes: list[Definition] = field(default_factory=list)  # the local ones that it defines
    requires: Iterable[Requirement] = ()
    # The buffers for those inputs and outputs whose sizes vary
    given: dict[Variable, Spec] = field(default_factory=dict)
    made: dict[Output, Spec] = field(default_factory=dict)

    def node_of(self, output: Output) -> Node:
        """Its value when the function ends."""
        if output in self.outputs or isinstance(output, int):
            return self.outputs[output]
        return self._input(output)

    def used(self, outputs: list[Output], backward: bool) -> set[Variable]:
        """The variables that `outputs` depend on, and with `backward` those that gradients need or are taken for."""
        gradients = self.gradients if backward else {}
        results = [*map(self.node_of, outputs), *gradients.values(), *self._sizes]
        placeholders = inputs_of(self.graph)
        read = {placeholders[i] for i in reads(self.graph, results)}
        read |= self.notes.inputs_read(list(self.inputs.values()), results[: len(outputs)])
        return {variable for variable, node in self.inputs.items() if node in read} | set(gradients)

    def marked(self, inputs: list[Variable], outputs: list[Output]) -> Callable[[], Graph]:
        """`forward`, with what a transform needs to know. It is made when asked for, and holds no variable."""
        flat = partial(self.notes.marked, [*map(self._input, inputs)], [*map(self.node_of, outputs), *self._sizes])
        close = self._closing(_at(inputs, self.given), _at(outputs, self.made))
        return lambda: close(flat())

    def forward(self, inputs: list[Variable], outputs: list[Output]) -> Graph:
        arguments = [self._input(variable) for variable in inputs]
        close = self._closing(_at(inputs, self.given), _at(outputs, self.made), reuses=bool(self.given))
        return close(extract(self.graph, arguments, [*map(self.node_of, outputs), *self._sizes]))

    def backward(self, inputs: list[Variable], outputs: list[Output]) -> Graph:
        """From `inputs` and a cotangent for each of `outputs` to a gradient, or None, for each of `inputs`."""
        cotangents = {o: self.cotangents.get(o) or self._placeholder(self.node_of(o).meta["spec"]) for o in outputs}
        gradients = dict(self.gradients)
        for variable, cotangent in cotangents.items():
            # State that only another branch writes passes through this one.
            if isinstance(variable, Variable) and variable.requires_grad and variable not in self.outputs:
                gradients[variable] = self._add(gradients.get(variable), cotangent)
        arguments = [*map(self._input, inputs), *cotangents.values()]
        given = _at(inputs, self.given)
        close = self._closing(given | {len(inputs) + i: like for i, like in _at(outputs, self.made).items()}, given)
        return close(extract(self.graph, arguments, [*map(gradients.get, inputs), *self._sizes]))

    @property
    def _sizes(self) -> list[Node]:
        return [value for _, value in self.sizes]

    def _closing(self, given: dict[int, Spec], made: dict[int, Spec], reuses: bool = False) -> Callable[[Graph], Graph]:
        """What gives fixed shapes to the ends of a graph whose last outputs are the local sizes."""
        sizes, requires = [size for size, _ in self.sizes], list(self.requires)
        if not (sizes or requires or given or made):
            return lambda graph: graph
        return lambda graph: scoped(with_buffers(graph, given, made, reuses), sizes, requires)

    def _input(self, variable: Variable) -> Node:
        if variable not in self.inputs:
            self.inputs[variable] = self._placeholder(variable.spec)
        return self.inputs[variable]

    def _placeholder(self, spec: Spec) -> Node:
        with self.graph.inserting_before(None):
            node = self.graph.placeholder("input")
        node.meta["spec"] = spec
        return node

    def _add(self, a: Node | None, b: Node) -> Node:
        if a is None:
            return b
        node = self.graph.call_function(aten.add.Tensor, (a, b))
        node.meta["spec"] = b.meta["spec"]
        return node


def _at(keys: Sequence[Output], buffers: Mapping[Any, Spec]) -> dict[int, Spec]:
    return {position: buffers[key] for position, key in enumerate(keys) if key in buffers}
