"""Compiles a graph without control flow, through Inductor."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from hopcompat import _compat
from hopcompat._backends import copies
from hopcompat._backends.inductor.cuda_graphs import can_capture
from hopcompat._backends.inductor.work import Block
from hopcompat._compat.inductor import autograd_cache_off, compile_bare
from hopcompat._compat.shapes import Environment
from hopcompat._ir.buffers import is_front
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.records import draws, inputs, outputs, spec
from hopcompat._ir.simplify import UPDATES
from hopcompat._ir.sizes import Symbols, resolve
from hopcompat._ir.specialize import specialized
from hopcompat._ir.tracer import call_in_trace, lock, map_tensors

# A block is a plain Python function that calls kernels, whatever the user chose for the code around it.
_PLAIN = {"freezing": False, "graph_partition": False, "triton.cudagraphs": False, "cpp_wrapper": False}
_PLAIN["keep_output_stride"] = True  # Results are moved as contiguous memory.


def compile_block(
    mode: Any, sizes: Symbols, options: dict[str, Any], graph: Graph, overwrites: dict[int, int]
) -> Block:
    """`mode` is the program's fake mode, which thus gets the guards on `sizes` that Inductor adds."""
    count, returned = len(inputs(graph)), len(outputs(graph)) - len(overwrites)
    products = {i for i, node in enumerate(outputs(graph)) if _is_own_product(node, outputs(graph))}

    def function(*args: Any) -> list[Tensor]:
        known = dict(zip(sizes, args[count:]))
        results = evaluate(graph, args[:count], call_in_trace, apply=_apply, constant=partial(resolve, known))
        new = [r if i in products else copies.distinct(r) for i, r in enumerate(results) if i not in overwrites]
        for position, operand in overwrites.items():
            # Inductor makes this a write to the changed part alone, unless the old value is read after it.
            args[operand].copy_(results[position])
        return new

    wrapper = Graph()
    call = wrapper.call_function(function, tuple(wrapper.placeholder(f"a{i}") for i in range(count + len(sizes))))
    wrapper.output(tuple(wrapper.call_function(operator.getitem, (call, i)) for i in range(returned)))
    with mode:
        examples = [spec(node).empty() for node in inputs(graph)]
    examples += sizes.values()
    with _compat.outer_modes_off():
        compiled, decomposed = compile_bare(GraphModule({}, wrapper), examples, mode, {**options, **_PLAIN})
    return Block(compiled, overwrites, can_capture(decomposed) and not any(map(draws, graph.nodes)))


@dataclass
class Variants:
    """A block that uses local sizes. Inductor needs values to guard on, so it is compiled when it first runs.

    Where the guards of one compilation fail, as they may for a size of 0 or 1, there is another.
    """

    symbols: list[Hashable]  # those whose values follow the operands
    first_local: int
    options: dict[str, Any]
    graph: Graph
    overwrites: dict[int, int]
    _known: list[tuple[Callable[[Sequence[int]], bool], Block]] = field(default_factory=list)

    def __call__(self, arguments: list[Tensor | int]) -> Sequence[Tensor]:
        count = len(arguments) - len(self.symbols)
        sizes = [int(size) + self._shift(i) for i, size in enumerate(arguments[count:])]
        block = next((block for admits, block in self._known if admits(sizes)), None) or self._compile(sizes)
        return block.call([*arguments[:count], *sizes])

    def _shift(self, position: int) -> int:
        """Torch has no symbols for 0 and 1."""
        return 2 * (position >= self.first_local)

    def _compile(self, values: list[int]) -> Block:
        with lock, _compat.outer_modes_off(), autograd_cache_off():
            environment = Environment()
            sizes = [environment.symbol(value) - self._shift(i) for i, value in enumerate(values)]
            graph = specialized(self.graph, dict(zip(self.symbols, sizes)))
            with environment.mode:
                block = compile_block(environment.mode, environment.symbols, self.options, graph, self.overwrites)
            self._known.append((environment.test(), block))
        return block


def _is_own_product(node: Node, results: list[Node]) -> bool:
    """cuBLAS writes a product to memory of its own, and a copy of that would be a kernel of its own."""
    return node.target is torch.ops.aten.mm.default and spec(node).device.type == "cuda" and results.count(node) == 1


def _apply(node: Node, target: Any, args: Any, kwargs: Any) -> Any:
    if target is torch.ops.aten.index_select.default and is_front(node):
        return args[0].narrow(args[1], 0, args[2].shape[0])  # A library's kernel then reads a cache where it lies.
    if getattr(target, "overloadpacket", None) in UPDATES:
        # Inductor makes this a write in place, even if what is written is still being read from the same memory.
        rest = map_tensors(lambda t: copies.stored(copies.distinct(t)) if t.dim() else t, (args[1:], dict(kwargs)))
        args, kwargs = (args[0], *rest[0]), rest[1]
    return copies.apply(node, target, args, kwargs)
