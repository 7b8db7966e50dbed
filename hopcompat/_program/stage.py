"""Traces a call, and cuts the traces into a program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from hopcompat import _compat, _context, _reporting
from hopcompat._call import Call, Tree
from hopcompat._errors import user_line
from hopcompat._ir import cotangents, tracer
from hopcompat._ir.notes import marked_record
from hopcompat._ir.records import Branch, Loop, Record, Size, Spec
from hopcompat._program.joins import joined
from hopcompat._program.padding import Extent, Padding
from hopcompat._program.program import Arguments, Input, Part, Program
from hopcompat._program.sizes import Sizes
from hopcompat._results import Layout, split
from hopcompat._staging import result_layouts
from hopcompat._staging.capture import Captured
from hopcompat._staging.fixed_point import Setting, Settled, settle
from hopcompat._staging.padding import Padded
from hopcompat._state.footprint import unwatched
from hopcompat._trace.gradients import outer_graph
from hopcompat._trace.session import Session
from hopcompat._trace.variables import Output, Role, Trace, Variable
from hopcompat._transforms.vjp import Plan, make_plan
from hopcompat._transforms.vjp.masking import notes_in


@dataclass
class Lowering:
    """What one call became, with its traces and tensors. Observers, such as `explain`, are handed these."""

    call: Call
    captured: Captured
    part: Part
    inputs: list[Variable]
    line: str

    @property
    def record(self) -> Record:
        return self.part.record

    @property
    def plan(self) -> Plan | None:
        return self.part.plan


class Staged(NamedTuple):
    program: Program
    arguments: Arguments
    touched: list[Tensor]  # the closed-over tensors that the body looked at, if only for their shape
    scanned: Sequence[Tensor]
    length: int  # of a scan without `xs`
    readings: list[outer_graph.Reading]  # of autograd graphs from before the call

    @property
    def sees_length(self) -> bool:
        """Whether the body also closes over a tensor that it scans."""
        return not set(map(id, self.scanned)).isdisjoint(map(id, self.touched))


@unwatched
def stage(call: Call, names: dict[int, str] | None = None, sizes: Sizes | None = None) -> Staged:
    """Dynamo gives `names` to its graph's tensors, by id. With `sizes` the program is to be kept and compiled.

    If the first trip changes a type, the program is that trip alone.
    """
    known = sizes or Sizes()
    step = _reporting.step("tracing", "Traced", title_of(call))
    with step, _context.beneath_transforms(), outer_graph.noting() as readings:
        found = _captured(call, names, known, may_open=sizes is not None and sizes.may_open)
        with known.tracing():
            cutter = _Cutter(found.call, found.captured, is_compiled=sizes is not None)
            program = replace(cutter.program(), assigned=tuple(found.assigned), cause=found.call.cause)
    program = replace(program, aliases=found.aliases(cutter.tensors))
    objects, finish = found.call.ending or ((), None)
    arguments = Arguments(cutter.tensors, found.places, objects)
    return Staged(replace(program, finish=finish), arguments, found.touched, call.xs, found.call.length, readings)


def title_of(call: Call) -> str:
    return f"`{call.label}` at {call.line or user_line()}"


def _captured(call: Call, names: dict[int, str] | None, sizes: Sizes, may_open: bool = False) -> Settled:
    join = functools.partial(joined, lambda inner, known: stage(inner, known)[:2])
    open_size = sizes.open_size if may_open else None
    return settle(call, Setting(join, names, sizes.example, sizes.tracing, sizes.shape_env, open_size, sizes.floats))


def stage_inline(label: str, function: Callable[[], Tree]) -> tuple[Program, Arguments]:
    """`function` as a branch with one arm. That keeps values in the graph as a body does, and leaves no operator."""
    index = torch.zeros((), dtype=torch.int64)
    return stage(Call("inline", label, [lambda carry, _: (carry, function())], index=index))[:2]


def result_types(function: Callable[[], Tree], label: str, device: torch.device) -> tuple[list[Spec], Layout]:
    """Those of what `function` returns, from a trace that leaves no mark."""
    index = torch.zeros((), dtype=torch.int64, device=device)
    with _context.setting(observers=()), _context.beneath_transforms(), torch.no_grad():
        found = _captured(Call("probe", label, [lambda carry, _: (carry, function())], index=index), None, Sizes())
    result = found.captured.traces[0].result
    tensors, layout = split(result[0] if any(place.results is not None for place in found.assigned) else result)
    with _compat.disable_torch_function():
        return [Spec.of(tensor) for tensor in tensors], layout


class _Cutter:
    def __init__(self, call: Call, captured: Captured, is_compiled: bool) -> None:
        self._call, self._captured, self._is_compiled = call, captured, is_compiled
        self._variables = [*captured.carries, *captured.others]
        self._inputs: dict[Variable, Input] = {}
        self.tensors: list[Tensor] = []

    def program(self) -> Program:
        call, traces = self._call, self._captured.traces
        if call.kind == "while":
            parts = [self._part(traces[1:], repeats=False, reports=False), self._part(traces[:1], repeats=True)]
        else:
            parts = [self._part(traces, call.repeats)]
        carries = tuple(map(self._input, self._captured.carries))
        return Program(
            label=call.label,
            parts=tuple(part for part in parts if part is not None),
            inputs=tuple(self._inputs.values()),
            carries=carries,
            index=None if call.index is None else self._position(call.index),
            result=split(traces[0].result)[1],
        )

    def _position(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _input(self, variable: Variable) -> Input:
        if variable not in self._inputs:
            traces = self._captured.traces
            writers = [trace for trace in traces if variable in trace.written]
            tensors = variable.source if variable.role is Role.LAYER else [variable.source]
            is_given = all(isinstance(tensor, Tensor) for tensor in tensors)
            is_read_again = self._call.repeats and variable.role is not Role.CARRY and any(t.written for t in traces)
            self._inputs[variable] = Input(
                variable.role,
                variable.name,
                variable.spec,
                sources=tuple(map(self._position, tensors)) if is_given else (),
                literal=None if is_given else variable.source,
                is_written=bool(writers),
                is_quiet=all(variable in trace.quiet for trace in writers),
                writes=tuple(write for trace in writers for write in trace.written[variable]),
                is_read_late=not writers and (is_read_again or any(variable in trace.late for trace in traces)),
                is_written_later=self._may_be_written_later(variable),
            )
        return self._inputs[variable]

    def _may_be_written_later(self, variable: Variable) -> bool:
        references = self._call.references
        is_computed = variable.role is Role.CAPTURED and not variable.is_leaf
        return is_computed and references is not None and references.writes_others_later

    def _most_trips(self) -> Size | int | None:
        """Only an export without while loops needs it."""
        export, padded = _context.switches.export, self._captured.padded
        most = self._call.most_trips if padded is None or padded.wanted is None else padded.trips
        return None if export is None or export.while_loops else Size(most) if isinstance(most, torch.SymInt) else most

    def _part(self, traces: list[Trace], repeats: bool, reports: bool = True) -> Part | None:
        call, variables = self._call, self._variables
        changed = [variable for variable in variables if any(variable in trace.outputs for trace in traces)]
        if call.kind == "probe":
            changed = [variable for variable in changed if variable.role is Role.SIZE]
        if repeats and call.kind == "while" and variables[0] not in changed:
            changed.insert(0, variables[0])
        per_trip = [variable for variable in variables if variable.role in (Role.ROW, Role.LAYER)]
        carried = [variable for variable in changed if variable not in per_trip]
        positions = [output for output in traces[0].outputs if isinstance(output, int)]
        outputs: list[Output] = [*carried, *positions, *(variable for variable in changed if variable in per_trip)]
        if not outputs:
            return None

        # A loop that makes no trip, or a branch that leaves it alone, hands on what it was given.
        may_pass = isinstance(call.trips, int) and call.trips == 0
        flags = tuple(
            any(output in trace.differentiable for trace in traces)
            or (isinstance(output, Variable) and output.requires_grad and may_pass)
            for output in outputs
        )
        differentiable = self._captured.differentiable and any(flags)
        used = {variable for trace in traces for variable in trace.used(outputs, differentiable)}
        rows = [variable for variable in per_trip if variable in used] or per_trip[:1]
        inputs = carried + rows + [v for v in variables if v in used and v not in carried and v not in rows]

        graphs = tuple(trace.forward(inputs, outputs) for trace in traces)
        record: Record = (
            Loop(graphs[0], len(carried), len(rows), call.unroll, call.checkpoints, self._most_trips())
            if repeats
            else Branch(graphs)
        )
        plan, has_items, vjps = None, False, []
        if differentiable and not _context.switches.transformed:
            # On XLA, memory is scarcer than time.
            keeps_more = self._is_compiled and all(variable.spec.device.type != "xla" for variable in inputs)
            vjps = [trace.backward(inputs, outputs) for trace in traces]
            plan = make_plan(record, vjps, call.checkpoints, keeps_more)
            has_items = cotangents.of_item in notes_in(Branch(tuple(vjps)))
        part = Part(
            record,
            inputs=tuple(map(self._input, inputs)),
            used=tuple(variable in used for variable in inputs),
            outputs=tuple(self._input(output) if isinstance(output, Variable) else None for output in outputs),
            differentiable=flags,
            plan=plan,
            has_items=has_items,
            backward_state=tuple(map(self._input, self._captured.backward_state)),
            failure=next((trace.failure for trace in traces if trace.failure is not None), None),
            marked=marked_record(record, [trace.marked(inputs, outputs) for trace in traces]),
            is_transformed=_context.switches.transformed,
            title=title_of(call),
            vjps=tuple(vjps),
            orders=result_layouts.orders(traces, outputs, repeats, call.fills_lists),
            padding=None
            if (padded := self._captured.padded) is None or not reports
            else _padding(padded, outputs, repeats),
            items=frozenset(i for i, v in enumerate(inputs) if call.reads_lists and repeats and v.role is Role.ROW),
        )
        if reports and call.kind != "probe":
            _report(Lowering(call, self._captured, part, inputs, call.line or user_line()))
        return part


def _padding(padded: Padded, outputs: list[Output], repeats: bool) -> Padding:
    extents = {
        outputs.index(output): [Extent(e.dim, e.base, outputs.index(e.excess), e.most, e.is_full) for e in extents]
        for output, extents in padded.extents.items()
    }
    wanted = None if padded.wanted is None else outputs.index(padded.wanted)
    return Padding(extents, repeats, wanted, padded.trips, padded.growing)


def _report(lowering: Lowering) -> None:
    if isinstance(enclosing := tracer.current(), Session):
        enclosing.inner.append(lowering)
    for observer in _context.switches.observers:
        observer(lowering)
