"""Writes the code of a graph, a node at a time."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from hopcompat import _compat
from hopcompat._backends.cpp import rules
from hopcompat._backends.cpp.calls import TorchCall, orders_of
from hopcompat._backends.cpp.code import RAISED, Code, address
from hopcompat._backends.cpp.frame import Frame
from hopcompat._backends.cpp.values import (
    Formula,
    Value,
    View,
    disturbs,
    flipped,
    is_cheap,
    parts,
    position,
    try_reshaped,
)
from hopcompat._ir.editing import results_of
from hopcompat._ir.records import Size, inputs, nested, outputs, spec
from hopcompat._ir.scopes import used_by
from hopcompat._ir.simplify import UPDATES

aten = torch.ops.aten

# A larger formula is computed into memory. Registers would run out, and views copy the whole of it.
_WORK_OF_A_CALL = 2**12
_LARGEST_FORMULA = 48

WriteRecord = Callable[[Frame, Node, list[Value]], Sequence[Value]]


def write_graph(
    code: Code,
    graph: Graph,
    arguments: Sequence[Value],
    homes: Sequence[View],
    fresh: Sequence[View],
    record: WriteRecord,
) -> None:
    """The outputs go to `homes`, which this code may overwrite and which arguments may read, and then to `fresh`."""
    frame, results = Frame(code, homes), outputs(graph)
    frame.live = {node: value for node, value in zip(inputs(graph), arguments, strict=True) if node.users}
    for node, view in zip(results[len(homes) :], fresh, strict=True):
        _send(frame, node, view)
    home_of = {_before_updates(node): home for node, home in zip(results, homes)}
    last_user = {source: node for node in graph.nodes for source in node.all_input_nodes}
    for node in graph.nodes:
        if node.op != "call_function" or node.target is operator.getitem:
            continue
        given = {source: frame.live[source] for source in node.all_input_nodes}
        for source in given:
            if last_user[source] is node:
                del frame.live[source]
        if node.target is nested:
            made: Any = record(frame, node, [given[source] for source in node.args])
        else:
            made = _by_rule(frame, node, given) or _by_torch(frame, node, given)
        values = {result: made if at is None else made[at] for result, at in results_of(node).items() if result.users}
        frame.live.update(values)
        for result in values:
            _settle(frame, result, home_of.get(result))
    frame.move([*homes, *fresh], [frame.live[node] for node in results])


def _before_updates(node: Any) -> Node:
    while getattr(node.target, "overloadpacket", None) in UPDATES:
        node = node.args[0]
    return node


def _send(frame: Frame, node: Any, view: View | None) -> None:
    """Have a value made where it must end up, also if views come between."""
    if view is None or any(other.buffer is view.buffer for other in frame.destinations.values()):
        return
    source: Any = node.args[0] if node.args else None
    if node.target is aten.flip.default and len(source.users) == 1:
        _send(frame, source, flipped(view, node.args[1]))
    elif node.target in (aten.view.default, aten._unsafe_view.default, aten.clone.default) and len(source.users) == 1:
        _send(frame, source, try_reshaped(view, frame.shape(source)))
    else:
        frame.destinations.setdefault(node, view)


def _settle(frame: Frame, node: Node, home: View | None) -> None:
    """Compute a formula now if several nodes use it, or if it has grown large."""
    value = frame.live[node]
    uses = sum(outputs(node.graph).count(node) if user.op == "output" else 1 for user in node.users)
    if is_cheap(value) or (uses == 1 and sum(1 for _ in parts(value)) <= _LARGEST_FORMULA):
        return
    del frame.live[node]
    if node in frame.destinations or home is None or frame.is_read(home.buffer) or disturbs(home, value):
        home = frame.room_for(node, frame.order_for(value.shape, value))
    frame.live[node] = frame.copy(value, home)


def _by_rule(frame: Frame, node: Node, given: dict[Node, Value]) -> Value | Sequence[Value | None] | None:
    def load(argument: Any) -> Any:
        if isinstance(argument, Size):
            size = frame.code.dims.of(argument)
            is_float = isinstance(argument.value, torch.SymFloat)
            return Formula("bits<double>({0})", torch.float64, (), (position(size),)) if is_float else size
        return given[argument] if isinstance(argument, Node) else argument

    if (rule := rules.rule_for(node.target, {spec(n).dtype for n in (*given, *results_of(node))})) is None:
        return None
    loaded: Any = map_aggregate((node.args, node.kwargs), load)
    return rule(frame, node, *_compat.bound_arguments(node.target, *loaded).values())


def _by_torch(frame: Frame, node: Node, given: dict[Node, Value]) -> Any:
    code, results = frame.code, results_of(node)
    orders = orders_of(node)
    arguments = [frame.in_order(value, orders.get(source)) for source, value in given.items()]
    targets = [*map(frame.room_for, results)]
    local = {symbol: variable for region in code.dims.regions for symbol, variable in region.variables.items()}
    sizes = sorted(set().union(*map(used_by, (node, *given, *results))), key=str)
    words = [*map(address, arguments + targets), *(f"(void*){local[symbol]}" for symbol in sizes), "nullptr"]
    addresses = f"const void* at[] = {{{', '.join(words)}}};"
    call = f"torch_raises(call, descriptions, {len(code.calls)}, at)"
    work = sum(math.prod(view.shape) for view in arguments + targets) + _WORK_OF_A_CALL
    code.add(f"{{ {addresses} if ({call}) return {RAISED}; }}", arguments, targets, work)
    code.calls.append(TorchCall(node, [*map(spec, [*given, *results])], list(results.values()), sizes))
    made = dict(zip(results.values(), targets))
    return made.get(None, made)
