"""Loops and branches. Each carry and each result has a home, which the graph inside may overwrite."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import sympy
from torch.fx import Graph, Node

from hopcompat._backends.cpp.code import Code, address
from hopcompat._backends.cpp.dims import Dim, Region, text
from hopcompat._backends.cpp.frame import Frame
from hopcompat._backends.cpp.graphs import write_graph
from hopcompat._backends.cpp.values import V, Value, View, is_local, selected, sliced
from hopcompat._errors import AssumptionError
from hopcompat._ir.batching import Batched, batched
from hopcompat._ir.editing import results_of
from hopcompat._ir.records import Branch, Loop, Sized, Spec, inputs, nested, outputs, spec
from hopcompat._ir.sizes import example

# A block of steps gives its products this many rows, if what it stores fits the second cache or the weights' size.
_BLOCK_ROWS, _BLOCK_BYTES = 256, 2**19
_USUAL_GROWTH = 16  # Choices are made for a local size that is this much above its example.


def write_record(frame: Frame, node: Node, operands: list[Value]) -> Sequence[Value]:
    record, code = node.meta["record"], frame.code
    operands = [frame.cheap(operand) for operand in operands]
    destinations = {at: frame.destinations.get(result) for result, at in results_of(node).items()}
    if isinstance(record, Branch):
        return _branch(frame, record, operands, destinations)
    results, homes = outputs(record.step), []
    for i in range(record.carries):
        like = operands[i]
        order = frame.order_for(like.shape)
        if order != tuple(sorted(order)) or is_local(math.prod(like.shape), like.dtype):
            homes.append(frame.copy(like, frame.new(like.dtype, like.shape, order)))
        else:
            homes.append(_taken(frame, operands, i) or frame.copy(like, _room(frame, destinations.get(i), results[i])))
    xs, constants = operands[record.carries :][: record.xs], operands[record.carries + record.xs :]
    if not xs:
        test, left = f"*({address(homes[0])})", code.variable()
        # The limit is for the program's own loop. One that was hoisted out of that comes before it.
        is_own = len(code.scopes) == 1 and node is [other for other in node.graph.nodes if other.target is nested][-1]
        header = f"for (long {left} = trip_limit; {left} && {test}; --{left})" if is_own else f"while ({test})"
        with code.scope(header, repeats=True):
            code.add("", homes, homes)
            write_graph(code, record.step, [*homes, *constants], homes, [], write_record)
        return homes
    stacks = [
        destinations.get(i) or frame.new(spec(y).dtype, (xs[0].shape[0], *frame.shape(y)))
        for i, y in enumerate(results[record.carries :], record.carries)
    ]
    if xs[0].shape[0] != 0:
        _scan(code, record, homes, xs, constants, stacks, is_in_block=node.meta.get("batched", False))
    return homes + stacks


def _taken(frame: Frame, operands: list[Value], position: int) -> View | None:
    """The operand's own memory, if it can be had. Other operands that read it are replaced."""
    value, others = operands[position], operands[:position] + operands[position + 1 :]
    home = frame.take(value, others) if isinstance(value, View) and value.is_contiguous else None
    operands[:] = [*others[:position], value, *others[position:]]
    return home


def _room(frame: Frame, destination: View | None, result: Node) -> View:
    return destination if destination is not None and destination.is_contiguous else frame.room_for(result)


def _scan(
    code: Code,
    loop: Loop,
    homes: list[View],
    xs: list[Value],
    constants: list[Value],
    ys: list[View],
    is_in_block: bool,
) -> None:
    """A trip is one step, or a block of steps if products can be taken out of them."""
    length, first, count = xs[0].shape[0], code.variable(), code.variable(hint=16)
    plan = None if is_in_block else batched(loop, count)
    stride = 1 if plan is None else _block_length(code, plan, length)

    def part(stack: V) -> V:
        return selected(stack, 0, first) if plan is None else sliced(stack, 0, first, count)

    with code.scope(
        f"for (long {first} = 0; {first} < {text(length)}; {first} += {text(stride)})", repeats=True
    ) as scope:
        scope.settled.add(first)
        code.add("", homes, homes)
        if plan is not None:
            code.bounds[count] = stride
            code.assign(count, f"lesser({text(stride)}, {text(length - first)})")
        graph = loop.step if plan is None else plan.graph
        write_graph(code, graph, [*homes, *map(part, xs), *constants], homes, [*map(part, ys)], write_record)


def _block_length(code: Code, plan: Batched, length: Dim) -> Dim:
    def size(specs: Sequence[Spec]) -> Dim:
        return sum(math.prod(code.dims.shape(like)) * like.dtype.itemsize for like in specs)

    by_rows = sympy.ceiling(sympy.Integer(_BLOCK_ROWS) / sympy.Max(code.dims.of(plan.rows), 1))
    by_bytes = sympy.floor(sympy.Max(_BLOCK_BYTES, size(plan.weights)) / sympy.Max(size(plan.stacked), 1))
    return code.dims.computed(sympy.Max(1, sympy.Min(by_rows, by_bytes, length)))


def _branch(frame: Frame, branch: Branch, operands: list[Value], destinations: dict[Any, View | None]) -> list[View]:
    """A result that some side makes by updating an operand gets that operand's memory."""
    code, index, operands = frame.code, frame.in_memory(operands[0]), operands[1:]
    homes, free = [], set(range(len(operands)))
    for i, result in enumerate(outputs(branch.graphs[0])):
        sources = free.intersection(_updated_input(graph, outputs(graph)[i]) for graph in branch.graphs)
        home = _taken(frame, operands, min(sources)) if sources else None
        free -= sources
        homes.append(home or _room(frame, destinations.get(i), result))
    if isinstance(branch, Sized):
        _sized(code, branch, index, operands, homes)
        return homes
    code.assign(chosen := code.variable(), f"*({address(index)})", [index])
    for number, graph in enumerate(branch.graphs):
        with code.scope(f"if ({chosen} == {number})"):
            write_graph(code, graph, operands, homes, [], write_record)
    return homes


def _sized(code: Code, record: Sized, sizes: View, operands: list[Value], homes: list[View]) -> None:
    values = [code.variable() for _ in record.sizes]
    for position, variable in enumerate(values):
        code.assign(variable, f"*({address(selected(sizes, 0, position))})", [sizes])
    with code.scope("") as scope:
        scope.region = region = Region(scope.settled)
        code.dims.regions.append(region)
        for size, variable in zip(record.sizes, values):
            code.dims.define(region, size.node.expr, str(variable), example(size) + _USUAL_GROWTH)
        for required in record.requires:
            code.fail_if(f"!{text(code.dims.of(required.condition))}", AssumptionError, required.message)
        write_graph(code, record.graphs[0], operands, homes, [], write_record)
        code.dims.regions.pop()


def _updated_input(graph: Graph, node: Any) -> int | None:
    """The position of the input that `node` most likely is, or is a new version of."""
    like = spec(node)
    while node.op != "placeholder":
        if node.target is operator.getitem and node.args[0].target is nested:
            node = _updated_operand(node.args[0], node.args[1])
        else:
            node = node.args[0] if node.args else None
        if not isinstance(node, Node) or "spec" not in node.meta or str(spec(node)) != str(like):
            return None
    return inputs(graph).index(node)


def _updated_operand(node: Node, result: int) -> Any:
    record = node.meta["record"]
    if isinstance(record, Loop):
        return node.args[result] if result < record.carries else None
    sources = (_updated_input(graph, outputs(graph)[result]) for graph in record.graphs)
    return next((node.args[source + 1] for source in sources if source is not None), None)
