"""Gives each tensor whose size varies a buffer, and each such size a carry or a result of its own."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from hopcompat._call import Call
from hopcompat._compat.symbolic import Max, is_known, size_of
from hopcompat._errors import CarryError, TraceError, fail
from hopcompat._ir.buffers import count_node
from hopcompat._ir.editing import call as add_call
from hopcompat._ir.passes import extract
from hopcompat._ir.records import Branch, Count, Size, Spec, all_nodes, inputs, is_inexact, spec
from hopcompat._ir.scopes import COUNT
from hopcompat._staging.growth import Group, Growth, Room, Settles, is_resized
from hopcompat._state import local_sizes
from hopcompat._state.local_sizes import bound, expression, same
from hopcompat._trace.variables import Output, Role, Trace, Variable

aten = torch.ops.aten

NO_BOUND = (
    "`{}` grows, and nothing bounds the number of trips, as one graph needs.\n"
    "Write the loop as `for _ in range(limit)` with a `break`, or give `while_loop` its `max_steps`."
)
Comparison = Callable[[sympy.Expr, int], sympy.Basic]


class Extent(NamedTuple):
    """One size of a padded tensor: `base` plus the value of `excess`."""

    dim: int
    base: Count
    excess: Variable
    most: Count  # that `excess` can be
    is_full: bool = False  # whether it is sure to end at that


@dataclass
class Padded:
    extents: dict[Output, list[Extent]] = field(default_factory=dict)
    # A while loop stops when its buffers may be full. This then says whether it would have gone on.
    wanted: Variable | None = None
    trips: Count = 0
    growing: str = ""  # the name of a carry for which it stops


def pad_loop(
    call: Call, trace: Trace, carries: Sequence[Variable], growth: Growth, env: ShapeEnv, trips: Count | None
) -> Padded:
    """`trips` is how many the buffers must last for, if that is known."""
    padded, table = Padded(), local_sizes.table(env)
    pending = list(growth.groups)
    rooms: dict[Group, Room] = {}
    trips = _guessed_trips(trace, carries, growth, env) if trips is None else trips
    while pending:
        found = ((group, growth.room(group, trace, carries, env)) for group in pending)
        group, room = next(((group, room) for group, room in found if room is not None), (pending[0], None))
        name = carries[group.axes[0].carry].name
        if room is None:
            fail(
                TraceError,
                f"`{name}` grows, and nothing bounds how much one trip adds to it.\n"
                "Add a fixed number of rows, or a selection from a tensor of fixed size.",
            )
        if room.step != 0 and trips is None:
            fail(TraceError, NO_BOUND.format(name))
        padded.growing = padded.growing or (name if room.step != 0 else "")
        table[expression(group.size)].most = room.start + room.step * expression(0 if trips is None else trips)
        rooms[group] = room
        pending.remove(group)
    for group, room in rooms.items():
        most = size_of(env, table[expression(group.size)].most)
        trace.outputs[group.count] = count_node(trace.graph, COUNT, growth.following(group, trace, carries))
        for (position, dim), base in zip(group.axes, growth.bases(group, carries)):
            extent = Extent(dim, base, group.count, most, room.is_exact and call.kind == "scan")
            padded.extents.setdefault(carries[position], []).append(extent)
    for carry, extents in padded.extents.items():
        assert isinstance(carry, Variable)
        trace.given[carry] = trace.made[carry] = _buffer(carry.spec, extents)
    if padded.growing and call.kind == "while":
        assert trips is not None
        padded.wanted, padded.trips = _stop_after(trace, carries[0], trips), trips
    return padded


def _buffer(like: Spec, extents: Sequence[Extent]) -> Spec:
    sizes = {extent.dim: extent.base + extent.most for extent in extents}
    return like._replace(shape=tuple(sizes.get(dim, size) for dim, size in enumerate(like.shape)))


def _stop_after(trace: Trace, predicate: Variable, trips: Count) -> Variable:
    graph, like = trace.graph, predicate.spec
    wanted = Variable(Role.SIZE, "(wants another trip)", like)
    made = Variable(Role.SIZE, "(trips so far)", like._replace(dtype=torch.int64))
    trace.node_of(wanted)
    trace.outputs[wanted] = goes_on = trace.node_of(predicate)
    trace.outputs[made] = count = add_call(graph, made.spec, aten.add.Tensor, trace.node_of(made), 1)
    has_room = add_call(graph, like, aten.lt.Scalar, count, trips if isinstance(trips, int) else Size(trips))
    trace.outputs[predicate] = add_call(graph, like, aten.logical_and.default, goes_on, has_room)
    return wanted


def _guessed_trips(trace: Trace, carries: Sequence[Variable], growth: Growth, env: ShapeEnv) -> Count | None:
    """The most that the loop's test compares a count with, or the size that shrinks. The running loop checks it."""
    test = extract(trace.graph, inputs(trace.graph), [trace.node_of(carries[0])])
    limits = list(_limits(test))
    for group in growth.groups:
        if growth.room(group, trace, carries, env) == Room(first := expression(growth.first(group, carries))):
            limits.append(first)
    known = [limit for limit in limits if limit.free_symbols.isdisjoint(local_sizes.table(env))]
    return size_of(env, Max(*known) + 1) if known else None


def _limits(test: Graph) -> Iterator[sympy.Expr]:
    """The numbers that whole numbers are held to be below."""
    for node in all_nodes(Branch((test,))):
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
        if name in ("lt", "le", "gt", "ge") and not is_inexact(spec(node.all_input_nodes[0])):
            constants = [_constant(operand) for operand in node.args]
            yield from (limit for limit in constants if limit is not None and (limit <= 1) is not sympy.true)
        for argument in node.args:
            if isinstance(argument, Size) and isinstance(argument.value, torch.SymBool):
                for relation in argument.value.node.expr.atoms(sympy.Rel):
                    local = dict.fromkeys(local_sizes.used_by(argument.value), sympy.Integer(0))
                    gap = (relation.lhs - relation.rhs).xreplace(local)
                    yield from [Max(gap, -gap)] if local and not (gap.is_Integer and abs(gap) <= 1) else []


def _constant(operand: object) -> sympy.Expr | None:
    if isinstance(operand, Node) and operand.target in (aten.scalar_tensor.default, aten.full.default):
        operand = operand.args[operand.target is aten.full.default]
    value = operand.value if isinstance(operand, Size) else operand
    return expression(value) if type(value) in (int, torch.SymInt) else None  # type: ignore[arg-type]


def refuse_varying_rows(trace: Trace) -> None:
    own = {expression(size) for size, _ in trace.sizes}
    for output, node in trace.outputs.items():
        if isinstance(output, int) and not own.isdisjoint(local_sizes.used_by(*spec(node).shape)):
            fail(
                TraceError,
                "A step's output has a size that varies, so the outputs cannot be stacked.\n"
                "Pad it to one size, or `torch.cat` it onto a carry.",
            )


def resizes(trace: Trace) -> bool:
    changed = [(trace.inputs[v], node) for v, node in trace.outputs.items() if isinstance(v, Variable)]
    return not all(local_sizes.same_shape(spec(old).shape, spec(new).shape) for old, new in changed)


def varying_outputs(traces: Sequence[Trace], with_state: bool) -> dict[Output, list[int]]:
    """The dimensions of a branch's outputs whose sizes are known only once it has run."""
    own = {expression(size) for trace in traces for size, _ in trace.sizes}
    found: dict[Output, list[int]] = {}
    for output in dict.fromkeys(o for trace in traces for o in trace.outputs if with_state or isinstance(o, int)):
        nodes = [trace.node_of(output) for trace in traces]
        for dim, sizes in enumerate(zip(*[spec(node).shape for node in nodes])):
            if not own.isdisjoint(local := local_sizes.used_by(*sizes)) or not all(same(sizes[0], s) for s in sizes):
                if not local and not any(map(is_resized, nodes, sizes)):
                    raise Settles
                found.setdefault(output, []).append(dim)
    return found


def pad_branch(traces: Sequence[Trace], varying: dict[Output, list[int]], env: ShapeEnv) -> Padded:
    own = [expression(size) for trace in traces for size, _ in trace.sizes]
    padded, counts = Padded(), dict[tuple[sympy.Expr, ...], Variable]()
    for output, dims in varying.items():
        for dim in dims:
            sizes = [expression(spec(trace.node_of(output)).shape[dim]) for trace in traces]
            largest = [bound(env, size, upper=True, over=own) for size in sizes]
            if None in largest:
                fail(
                    CarryError,
                    "A tensor leaves a branch with a size that nothing bounds.\n"
                    "Make it a slice of a tensor that has the full size: `x[:n]`.",
                )
            base = _least(env, sizes, own)
            values = tuple(size - base for size in sizes)
            if values not in counts:
                counts[values] = count = Variable(Role.SIZE, "(a size)", COUNT)
                for trace, value in zip(traces, values):
                    trace.node_of(count)
                    trace.outputs[count] = count_node(trace.graph, COUNT, size_of(env, value))
            most = _extreme(env, [size - base for size in largest], operator.ge)  # type: ignore[operator]
            extent = Extent(
                dim, size_of(env, base), counts[values], size_of(env, Max(*largest) - base if most is None else most)
            )
            padded.extents.setdefault(output, []).append(extent)
        for trace in traces:
            trace.made[output] = _buffer(spec(traces[0].node_of(output)), padded.extents[output])
    return padded


def _least(env: ShapeEnv, sizes: list[sympy.Expr], own: list[sympy.Expr]) -> sympy.Expr:
    for over in (own, None):
        ends = [bound(env, size, upper=False, over=over) for size in sizes]
        if None not in ends and (least := _extreme(env, ends, operator.le)) is not None and is_known(env, least >= 0):
            return least
    return sympy.Integer(0)


def _extreme(env: ShapeEnv, values: list[sympy.Expr], compare: Comparison) -> sympy.Expr | None:
    return next((a for a in values if all(a == b or is_known(env, compare(a - b, 0)) for b in values)), None)
