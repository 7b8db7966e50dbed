"""What a trace computes, in a form that can be compared with another trace's."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from torch import Tensor
from torch.fx import Graph
from torch.fx.node import map_arg

from hopcompat import _trees
from hopcompat._capture.numbers import Number
from hopcompat._capture.session import current_session
from hopcompat._capture.variables import Role, Variable
from hopcompat._ir.passes import extract, reads
from hopcompat._ir.records import Loop, inputs


class Work(NamedTuple):
    calls: Hashable
    read: set[int]  # the ids of the tensors from outside that it depends on


def work_behind(values: object) -> Work:
    """That of the running trace, so far, for `values` and for the state that it has written."""
    session = current_session()
    assert session is not None
    leaves = [leaf.tensor if type(leaf) is Number else leaf for leaf in _trees.leaves(values)]
    with session.bookkeeping():
        results = [session.node(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        written = {v: held for v, held in session.stand_ins.items() if session.unwrap(held.tensor) is not held.start}
        results += [session.node(held.tensor) for held in written.values()]
    graph = session.recorder.graph
    nodes = {inputs(graph)[position] for position in reads(graph, results)}
    read = {variable: held.node for variable, held in session.stand_ins.items() if held.node in nodes}
    constants = [repr(leaf) for leaf in leaves if not isinstance(leaf, Tensor)]
    calls = *map(_identity, [*read, *written]), *_calls(extract(graph, [*read.values()], results)), *constants
    return Work(calls, {id(variable.source) for variable in read})


def _identity(variable: Variable) -> Hashable:
    return id(variable.source) if variable.role is Role.CAPTURED else variable.name


def _calls(graph: Graph) -> Iterator[str]:
    positions = {node: f"%{position}" for position, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        arguments = map_arg((node.args, node.kwargs), positions.__getitem__)  # type: ignore[type-var]
        yield repr((node.target if node.op == "call_function" else node.op, arguments, node.meta.get("spec")))
        if (record := node.meta.get("record")) is not None:
            yield repr((record.carries, record.xs) if isinstance(record, Loop) else len(record.graphs))
            yield from (call for inner in record.graphs for call in _calls(inner))
