"""Holds a program's graphs against real trips of the body.

Before each trip the graph is given the state that Python has reached, so that no difference can grow.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph

from hopcompat import _trees
from hopcompat._call import Call, Function, Tree
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.records import Branch, Record, counter_device
from hopcompat._program.execute import bind
from hopcompat._program.padding import Resolve
from hopcompat._program.program import Arguments, Input, Part, Program
from hopcompat._program.validation.calls import ListCall, StackCall
from hopcompat._program.validation.comparison import Mismatch, first_fault, shown, unique
from hopcompat._program.validation.interpreter import TRIPS, interpreting, label, run
from hopcompat._program.validation.probe import (
    ForeignWrite,
    Inconclusive,
    Probe,
)
from hopcompat._program.validation.sandbox import Sandbox
from hopcompat._results import join
from hopcompat._state.paths import Slot
from hopcompat._state.snapshot import Change, Snapshot
from hopcompat._trace import side_effects
from hopcompat._trace.randomness.generator import default_generators
from hopcompat._trace.variables import Role

_STATE = (Role.CAPTURED, Role.LAYER)


class _Step(NamedTuple):
    """A function of the call, and the graph that stands for it."""

    when: str
    function: Function
    part: Part | None  # None if the program takes the function to do nothing
    graph: Graph | None
    row: int = 0


def compare_trips(
    call: Call, program: Program, arguments: Arguments, records: Sequence[Record], probe: Probe, resolve: Resolve
) -> None:
    """`records` are those of the program's parts, at the sizes of this call."""
    _Trips(call, program, arguments, probe, resolve).compare(records)


class _Trips:
    def __init__(self, call: Call, program: Program, arguments: Arguments, probe: Probe, resolve: Resolve) -> None:
        self._resolve = resolve
        self._call, self._program, self._arguments, self._probe = call, program, arguments, probe
        self._subject = f"The program for `{program.label}` differs from Python"
        self._written = [given for given in program.inputs if given.is_written and given.role in _STATE]
        self._carries = [carry for carry in program.carries if carry.role is Role.CARRY]
        rebound = [carry for carry in program.carries if carry.role is Role.REBOUND]
        written = [arguments.tensors[i] for given in (*self._written, *rebound) for i in given.sources]
        roots = [*call.functions, call.first_trip, call.trips_of if isinstance(call, StackCall) else None]
        self._box = Sandbox(roots, written, probe)
        self._carry = [probe.own(self._box.twin(tensor).clone()) for tensor in call.carry]
        self._xs = [*map(self._box.twin, call.xs)]
        # The carries for the next run of a graph
        self._values = {carry: arguments.tensors[carry.sources[0]] for carry in program.carries}

    def compare(self, records: Sequence[Record]) -> None:
        with self._box.undoing():
            if any(given.role is Role.SEED for given in self._program.inputs):
                self._probe.save_generators(default_generators())  # The body may seed them.
            for step in self._steps(records):
                self._compare_step(step)
            self._compare_assignments()

    def _steps(self, records: Sequence[Record]) -> Iterator[_Step]:
        call, program = self._call, self._program
        part, record = (program.parts[-1], records[-1]) if records else (None, None)
        index = 0 if call.index is None else int(call.index)
        graph = None if record is None else record.graphs[index]
        if program.cause is not None:
            yield _Step("on its first trip", call.first_trip or call.functions[0], part, graph)
        elif call.kind == "while":
            yield _Step("in its first test", call.functions[1], program.parts[0], records[0].graphs[0])
            for trip in itertools.takewhile(lambda _: self._carry[0], range(TRIPS)):
                yield _Step(f"on trip {trip + 1}", call.functions[0], part, graph)
        elif isinstance(call, StackCall):
            for trip, function in enumerate(call.trips_of(program.finish)[:TRIPS]):
                yield _Step(f"on trip {trip + 1}", function, part, graph, trip)
        elif call.kind == "scan":
            for trip in range(min(TRIPS, call.trips)):
                yield _Step(f"on trip {trip + 1}", call.functions[0], part, graph, trip)
        else:
            yield _Step(f"in branch {index}", call.functions[index], part, graph)

    def _compare_step(self, step: _Step) -> None:
        operands = self._operands(step)
        actual = self._in_graph(step, operands, probe := self._probe.another())
        expected = self._in_python(step)
        expected = {name: _like(value, actual.get(name)) for name, value in expected.items()}
        name = first_fault(actual, expected, functools.partial(self._in_graph, step, operands), probe)
        if name is not None:
            values = shown(("Python", "the program"), expected.get(name), actual.get(name))
            raise Mismatch.of(self._subject, f"{step.when}, in {name}.\n{values}")

    def _state(self, row: int) -> dict[Input, Tensor]:
        """What Python now has in the tensors that the program writes."""
        tensors = self._arguments.tensors
        return {g: self._box.twin(tensors[g.sources[row if g.role is Role.LAYER else 0]]) for g in self._written}

    def _operands(self, step: _Step) -> dict[Input, Tensor]:
        """What Python may write is copied, so that the graph can run again afterwards."""
        tensors, inputs = self._arguments.tensors, self._program.inputs
        values = {given: tensors[given.sources[step.row]] for given in inputs if given.role is Role.LAYER}
        values |= {given: given.spec.zeros() for given in inputs if given.role is Role.SEED}
        values |= {given: value.detach().clone() for given, value in (self._values | self._state(step.row)).items()}
        if step.part is None:
            return values
        with torch.no_grad():
            operands = bind(self._program, step.part, tensors, values)
        if isinstance(step.part.record, Branch):
            return values | dict(zip(step.part.inputs, operands[1:]))
        return values | {g: t[step.row] if g.role is Role.ROW else t for g, t in zip(step.part.inputs, operands)}

    def _in_graph(self, step: _Step, operands: dict[Input, Tensor], probe: Probe) -> dict[str, object]:
        program, new, returned = self._program, dict(operands), []
        if step.part is not None and step.graph is not None:
            for given in (given for given in operands if given.role is Role.SEED):
                probe.mark_drawn(operands[given])
            with interpreting(probe):
                results = self._results(step.part, step.graph, [operands[given] for given in step.part.inputs])
            outputs = [*zip(step.part.outputs, results)]
            new |= {target: result for target, result in outputs if target is not None}
            returned = [result for target, result in outputs if target is None]
        if not all(value for given, value in new.items() if given.role is Role.CHECK and given.literal is not None):
            raise Inconclusive("The call fails one of its checks.")
        result = join(program.result, returned)
        has_produced = bool(program.assigned) and program.assigned[-1].results is not None
        result, produced = result if has_produced else (result, [])
        left = [produced[i] for assigned in program.assigned for i in assigned.results or ()]
        return self._named({given: new[given] for given in (*program.carries, *self._written)}, result, left)

    def _results(self, part: Part, graph: Graph, operands: list[Tensor]) -> list[Tensor]:
        if part.padding is None:
            return evaluate(graph, operands, run)
        results = evaluate(graph, part.padding.padded(operands, self._resolve), run)
        return part.padding.cut(results, self._resolve, has_ended=False)

    def _in_python(self, step: _Step) -> dict[str, object]:
        try:
            x = [rows[step.row] for rows in self._xs]
            with self._box.running():
                carry, result = step.function(self._carry, x)
            self._carry, held, produced = [*map(self._box.current, carry)], *self._in_places()
            self._values = dict(zip(self._program.carries, [*self._carry, *held], strict=True))
            result = _trees.map_tensors(self._box.current, result)
            return self._named(self._values | self._state(step.row), result, produced)
        except ForeignWrite as write:
            name = self._box.name_of(write.storage)
            if name is None or self._box.is_copied(write.storage):
                raise Inconclusive("A write has passed by the twins.") from None
            raise Mismatch.of(self._subject, f"{step.when}: only Python writes to `{name}`.") from None

    def _in_places(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors and numbers where the body assigns: those that are carried, and the others."""
        held: list[Tensor] = []
        produced: list[Tensor] = []
        device = counter_device(self._arguments.tensors)
        for slot, (kind, positions) in zip(self._arguments.places, self._program.assigned):
            if (tensors := kind.tensors(slot.get(), device)) is None:
                raise Inconclusive(f"The program has widened the type of `{slot.name}`.")
            (held if positions is None else produced).extend(map(self._box.current, tensors))
        devices = [carry.spec.device for carry in self._program.carries[len(self._carries) :]]
        return [tensor.to(device) for tensor, device in zip(held, devices)], produced

    def _named(self, state: dict[Input, Tensor], result: Tree, produced: list[Tensor]) -> dict[str, object]:
        pairs: list[tuple[str, object]] = [(label(given), value) for given, value in state.items()]
        places = zip(self._arguments.places, self._program.assigned)
        pairs += zip([f"`{slot.name}`" for slot, assigned in places for _ in assigned.results or ()], produced)
        if isinstance(self._call, ListCall):
            pairs += [(f"`{name}`", value) for name, value in self._call.items_of(result).items()]
        elif self._program.finish is None:
            names = _trees.leaf_names(result, "y" if self._call.kind == "scan" else "result")
            pairs += [(f"`{name}`", value) for name, value in zip(names, _trees.leaves(result))]
        return unique(pairs)

    def _compare_assignments(self) -> None:
        """A stack of layers makes its changes after the loop, and is not asked."""
        places = self._arguments.places
        changes = self._box.snapshot.restore()
        if self._program.finish is not None:
            return
        for change in (change for change in changes if not isinstance(change.before, torch.Generator)):
            if change.slot is None or not self._is_harmless(change, change.slot, places):
                raise Mismatch.of(self._subject, f"in its effects: only Python changes `{change.name}`.")

    def _is_harmless(self, change: Change, slot: Slot, places: list[Slot]) -> bool:
        if any(slot.place == place.place for place in places) or side_effects.is_memo(change):
            return True
        if isinstance(change.before, Tensor) and change.after is self._box.current(change.before):
            return True  # as `self.count += 1` leaves it
        ours = [value for value in self._box.snapshot.objects if str(type(value).__module__).startswith("hopcompat.")]
        tables = [getattr(value, "__dict__", {}) for value in ours]
        if any(slot.holder is held for table in tables for held in (table, *table.values())):
            return True  # The stand-in for a list keeps books of the items that real code has read.
        return id(slot.holder) in Snapshot([place.get() for place in places]).holders


def _like(value: object, traced: object) -> object:
    """Where one side of an `if` gives a number and the other a tensor, the program makes a tensor of both."""
    if isinstance(value, Tensor) and isinstance(traced, Tensor) and not value.dim():
        is_number = value.dtype in (torch.bool, torch.int64, torch.float64)
        return (
            value.to(traced.dtype).expand(traced.shape)
            if is_number and torch.can_cast(value.dtype, traced.dtype)
            else value
        )
    return value
