"""Compiles a graph without control flow, through Inductor."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from hopcompat import _compat
from hopcompat._backends import copies
from hopcompat._backends.inductor.plan import Block
from hopcompat._compat.inductor import compile_bare
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.records import inputs, outputs, spec
from hopcompat._ir.simplify import UPDATES
from hopcompat._ir.sizes import Symbols, resolve
from hopcompat._ir.tracer import call_in_trace, map_tensors

# A block is a plain Python function that calls kernels, whatever the user chose for the code around it.
_PLAIN = {"freezing": False, "graph_partition": False, "triton.cudagraphs": False, "cpp_wrapper": False}
_PLAIN["keep_output_stride"] = True  # Results are moved as contiguous memory.


def compile_block(
    mode: Any, sizes: Symbols, options: dict[str, Any], graph: Graph, overwrites: dict[int, int]
) -> Block:
    """`mode` is the program's fake mode, which thus gets the guards on `sizes` that Inductor adds."""
    count, returned = len(inputs(graph)), len(outputs(graph)) - len(overwrites)

    def function(*args: Any) -> list[Tensor]:
        known = dict(zip(sizes, args[count:]))
        results = evaluate(graph, args[:count], call_in_trace, apply=_apply, constant=partial(resolve, known))
        new = [copies.distinct(result) for position, result in enumerate(results) if position not in overwrites]
        for position, operand in overwrites.items():
            # Inductor makes this a write to the changed part alone, unless the old value is read after it.
            args[operand].copy_(results[position])
        return new

    wrapper = Graph()
    call = wrapper.call_function(function, tuple(wrapper.placeholder(f"a{i}") for i in range(count + len(sizes))))
    wrapper.output(tuple(wrapper.call_function(operator.getitem, (call, i)) for i in range(returned)))
    with mode:
        examples = [spec(node).empty() for node in inputs(graph)]
    with _compat.outer_modes_off():
        compiled = compile_bare(GraphModule({}, wrapper), [*examples, *sizes.values()], mode, {**options, **_PLAIN})
    return Block(compiled, overwrites)


def _apply(node: Node, target: Any, args: Any, kwargs: Any) -> Any:
    if getattr(target, "overloadpacket", None) in UPDATES:
        # Inductor makes this a write in place, even if what is written is still being read from the same memory.
        rest = map_tensors(lambda t: copies.stored(copies.distinct(t)) if t.dim() else t, (args[1:], dict(kwargs)))
        args, kwargs = (args[0], *rest[0]), rest[1]
    return copies.apply(node, target, args, kwargs)
