"""The CPU back end of `hopcompat.compile`: a graph, with the loops and branches in it, as one C++ file.

decompose  ->  loop passes  ->  graphs, records and rules  ->  source  ->  toolchain  ->  compiled
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence

import sympy
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from hopcompat import _compat
from hopcompat._backends.cpp import toolchain
from hopcompat._backends.cpp.code import Code
from hopcompat._backends.cpp.compiled import Compiled
from hopcompat._backends.cpp.decompose import decomposed
from hopcompat._backends.cpp.expressions import Unwritable
from hopcompat._backends.cpp.graphs import write_graph
from hopcompat._backends.cpp.records import write_record
from hopcompat._backends.cpp.rules.convolutions import images
from hopcompat._backends.cpp.source import source
from hopcompat._backends.cpp.values import View
from hopcompat._ir.optimize import optimized
from hopcompat._ir.records import Branch, Size, all_nodes, inputs, outputs, spec
from hopcompat._ir.sizes import is_unknown
from hopcompat._state import collector

__all__ = ["Compiled", "Unwritable", "code_of", "compile_graph", "suits", "torch_calls"]

_code: weakref.WeakKeyDictionary[Graph, weakref.ref[Compiled]] = weakref.WeakKeyDictionary()


@collector.paused()
def compile_graph(graph: Graph, symbols: Sequence[sympy.Symbol]) -> Compiled:
    """The sizes in `graph` are expressions over `symbols`, which belong to the active fake mode."""
    code, operands, results = _written(graph)
    text = source(code, [view.buffer for view in operands + results if view.buffer is not None])
    compiled = Compiled(toolchain.load(text), code, list(symbols), operands, results)
    _code[graph] = weakref.ref(compiled)
    return compiled


def code_of(graph: Graph) -> Compiled | None:
    """What `compile_graph` has made of this graph, if that is still in use."""
    return _code[graph]() if graph in _code else None


def torch_calls(graph: Graph) -> list[Node]:
    """The calls that the compiled code would hand to torch."""
    return [call.node for call in _written(graph)[0].calls]


def suits(graph: Graph) -> bool:
    """Whether all its tensors are on the CPU, and no size depends on their values."""
    nodes, sizes = all_nodes(Branch((graph,))), []
    specs = [spec(node) for node in nodes if "spec" in node.meta]
    for node in nodes:
        map_aggregate((node.args, node.kwargs), lambda a: sizes.append(a.value) if isinstance(a, Size) else None)
    if sys.platform == "win32" or any(like.device.type != "cpu" for like in specs):
        return False
    return not any(map(is_unknown, [*sizes, *(size for like in specs for size in like.shape)]))


def _written(graph: Graph) -> tuple[Code, list[View], list[View]]:
    graph, code = optimized(decomposed(graph), batches=False), Code()
    with _compat.outer_modes_off():
        code.images = images(all_nodes(Branch((graph,))), code.dims)
        operands = [code.new(spec(node).dtype, code.dims.shape(spec(node))) for node in inputs(graph)]
        results = [code.new(spec(node).dtype, code.dims.shape(spec(node))) for node in outputs(graph)]
        write_graph(code, graph, operands, [], results, write_record)
    return code, operands, results
