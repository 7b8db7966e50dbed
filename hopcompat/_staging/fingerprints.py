"""What a trace computes, in a form that can be compared with another trace's."""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.node import map_arg

from hopcompat import _compat, _trees
from hopcompat._ir.passes import extract, reads, zeros_node
from hopcompat._ir.records import Branch, Loop, Sized, inputs, nested, outputs, spec
from hopcompat._state.types import IMMUTABLE
from hopcompat._trace.numbers import Number
from hopcompat._trace.session import current_session
from hopcompat._trace.variables import Role, Variable

aten = torch.ops.aten

_ZEROS = (aten.zero.default, aten.zeros_like.default, aten.new_zeros.default)


class Fingerprint(NamedTuple):
    calls: Hashable
    read: set[int]  # the ids of the tensors from outside that it depends on


def fingerprint_of(values: object, given: Collection[int] = ()) -> Fingerprint:
    """That of the running trace, so far, for `values` and for the state that it has written.

    `given` has the ids of tensors that stand in for others, and that no snapshot knows.
    """
    session = current_session()
    assert session is not None
    known = {*session.scope.names, *given}
    leaves = [leaf.tensor if type(leaf) is Number else leaf for leaf in _trees.leaves(values)]
    with session.bookkeeping():
        results = [session.node(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        written = {v: held for v, held in session.stand_ins.items() if session.unwrap(held.tensor) is not held.start}
        results += [session.node(held.tensor) for held in written.values()]
    nodes = {variable: held.node for variable, held in session.stand_ins.items()}
    graph = _without_overwritten(extract(session.recorder.graph, [*nodes.values()], results))
    # In the order of their first use, which does not depend on what else the body touched
    variables = dict(zip(inputs(graph), nodes))
    read = list({source: None for node in graph.nodes for source in node.all_input_nodes if source in variables})
    others = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
    constants = [repr(leaf if isinstance(leaf, IMMUTABLE) else type(leaf)) for leaf in others]
    identities = map(functools.partial(_identity, known), [*map(variables.__getitem__, read), *written])
    calls = *identities, *_calls(extract(graph, read, outputs(graph))), *constants
    return Fingerprint(calls, {id(variables[node].source) for node in read})


def _without_overwritten(graph: Graph) -> Graph:
    """Zeros read nothing, however they are made. A carry that no trip reads starts as such."""
    graph = extract(graph, inputs(graph), outputs(graph))
    for node in [node for node in graph.nodes if node.target in _ZEROS]:
        with graph.inserting_before(node):
            node.replace_all_uses_with(zeros_node(graph, spec(node)))
    for node in graph.find_nodes(op="call_function", target=nested):
        record = node.meta["record"]
        if isinstance(record, Branch):
            node.meta["record"] = replace(record, graphs=tuple(map(_without_overwritten, record.graphs)))
            continue
        node.meta["record"] = loop = replace(record, step=_without_overwritten(record.step))
        for position in sorted(set(range(0 if loop.xs else 1, loop.carries)) - reads(loop.step)):
            with graph.inserting_before(node):
                node.update_arg(position, zeros_node(graph, spec(node.args[position])))
    return extract(graph, inputs(graph), outputs(graph))


def _identity(names: Container[int], variable: Variable) -> Hashable:
    """A tensor that the call has made from data, as `torch.from_numpy` does, is another object in each trace."""
    if variable.role is not Role.CAPTURED:
        return variable.name
    if id(variable.source) in names or _compat.is_fake(variable.source):
        return id(variable.source)
    with _compat.outer_modes_off():
        return repr(variable.source.tolist())


def _calls(graph: Graph) -> Iterator[str]:
    positions = {node: f"%{position}" for position, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        arguments = map_arg((node.args, node.kwargs), positions.__getitem__)  # type: ignore[type-var]
        yield repr((node.target if node.op == "call_function" else node.op, arguments, node.meta.get("spec")))
        if (record := node.meta.get("record")) is not None:
            yield repr((record.carries, record.xs) if isinstance(record, Loop) else len(record.graphs))
            yield from [repr((record.sizes, record.requires))] if isinstance(record, Sized) else ()
            yield from (call for inner in record.graphs for call in _calls(inner))
