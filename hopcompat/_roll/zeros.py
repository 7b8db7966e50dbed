"""A variable that starts as None or 0 most often means zeros. If the traces prove that, no trip has to run apart."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from hopcompat import _context
from hopcompat._call import Call
from hopcompat._ir.records import inputs, outputs
from hopcompat._program.stage import Staged, stage
from hopcompat._roll.scans import Values, flat
from hopcompat._roll.sites import Notes
from hopcompat._roll.variables import UNBOUND
from hopcompat._state.types import NUMBER, Type
from hopcompat._trace.session import current_session

aten = torch.ops.aten

_ZEROS = (aten.zeros.default, aten.new_zeros.default, aten.zeros_like.default)
_ZERO = "zero"


def is_blank(value: object) -> bool:
    return value is None or value is UNBOUND or (type(value) in (int, float) and value == 0)


def types_of(trip: Callable[[], Values]) -> dict[Any, Type]:
    """The types of those of its results that hold tensors, and no numbers."""
    return {key: found for key, found in _staged(trip)[1].items() if found.specs and NUMBER not in found.form.leaves}


def are_same(first: Callable[[], Values], second: Callable[[], Values]) -> bool:
    """Whether they compute the same results and state, with the same calls."""
    numbers: dict[object, int] = {}
    return _meaning(_staged(first)[0], numbers) == _meaning(_staged(second)[0], numbers)


def _staged(trip: Callable[[], Values]) -> tuple[Staged, dict[Any, Type]]:
    notes = Notes()

    def function(carry: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], object]:
        results = trip()
        notes.types = {key: packed.type for key, packed in results.items()}
        return carry, flat(results)

    session = current_session()
    count = 0 if session is None else len(session.inner)
    with _context.setting(observers=()):
        staged = stage(Call("inline", "roll", [function], index=torch.zeros((), dtype=torch.int64)))
    if session is not None:
        del session.inner[count:]
        for tensor in staged.touched:  # A kept program depends on their types too.
            session.lift(tensor)
    return staged, notes.types


def _meaning(staged: Staged, numbers: dict[object, int]) -> object:
    """Equal computations get equal `numbers`, in whatever order their calls were made."""
    (part,) = staged.program.parts
    (graph,) = part.record.graphs

    def identity(given: Any) -> object:
        return given and (given.role, repr(given.literal), *[id(staged.arguments.tensors[i]) for i in given.sources])

    keys: dict[Node, Any] = {node: identity(given) for node, given in zip(inputs(graph), part.inputs)}
    for node in graph.nodes:
        if node.op == "call_function":
            keys[node] = _key(node, keys, numbers)
    return staged.program.result, [(identity(given), keys[node]) for given, node in zip(part.outputs, outputs(graph))]


def _key(node: Node, keys: dict[Node, Any], numbers: dict[object, int]) -> object:
    arguments: Any = map_arg(node.args, keys.__getitem__)
    options = map_arg(node.kwargs, keys.__getitem__)
    spec = repr(node.meta.get("spec"))

    def is_zero(position: int) -> bool:
        value = arguments[position]
        return value[0] == _ZERO if isinstance(node.args[position], Node) else value == 0

    is_scaled = node.target is aten.mul.Tensor and type(node.args[1]) in (int, float) and math.isfinite(arguments[1])
    if node.target in _ZEROS or (node.target is aten.full.default and is_zero(1)) or (is_scaled and is_zero(0)):
        return _ZERO, spec
    if node.target is aten.add.Tensor and not options and is_zero(0) != is_zero(1):
        return "plus zero", spec, arguments[is_zero(0)]
    return (numbers.setdefault((node.target, repr(arguments), repr(options), spec), len(numbers)),)
