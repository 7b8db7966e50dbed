"""Gives a call one more carry or result for each place that its body assigns.

What keeps its type is carried. What changes its type can only be a result, which a function that runs once can have.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from hopcompat import _compat, _trees
from hopcompat._call import Call, Function, Tree, Use
from hopcompat._context import switches
from hopcompat._errors import HopCompatError, Peel, StateError, TraceError, fail, located
from hopcompat._ir.records import counter_device
from hopcompat._staging import scratch
from hopcompat._state.paths import MISSING, Slot
from hopcompat._state.snapshot import Change, Snapshot
from hopcompat._state.types import TENSOR, Example, Type
from hopcompat._trace import side_effects
from hopcompat._trace.numbers import named
from hopcompat._trace.session import current_session
from hopcompat._trace.variables import Role
from hopcompat._trace.varying import Varying


class Assigned(NamedTuple):
    """What a program leaves in one place."""

    held_type: Type
    results: tuple[int, ...] | None = None  # the positions of its tensors among the results; None if it is carried


class Changed(BaseException):
    """A traced function has changed Python objects in ways that the places do not allow for yet."""

    def __init__(self, changes: list[Change]) -> None:
        self.changes = changes


class Appends(StateError):
    """A body adds to lists outside it."""

    lists: Sequence[tuple[str, list[object]]] = ()


class Places:
    """The attributes, items and variables that the functions of one call assign."""

    def __init__(self, call: Call, example: Example, varying: Varying) -> None:
        self._call, self._example = call, example
        self._device = counter_device([*call.carry, *call.xs, *([] if call.index is None else [call.index])])
        # What runs once and has no other side needs no carry for a new size.
        self._any_sizes = varying.is_allowed and (call.repeats or len(call.functions) > 1)
        self._memos: list[Slot] = []
        self._fillers: dict[Slot, Tree] = {}
        self.closure = Snapshot(())  # of the latest trace
        self.carried: dict[Slot, Type] = {}
        self.changes: list[Change] = []  # that made a place a carried one
        self.produced: list[Slot] = []
        self.results: list[Assigned] = []  # for each of `produced`, from the latest trace

    def extended(self) -> Call:
        call = self._call
        if not self.carried and not self.produced:
            return call
        self.carried = dict(sorted(self.carried.items(), key=lambda item: item[0].name))  # however they were found
        starts = [
            (held_type, self._fillers.get(slot, slot.get()), slot.name) for slot, held_type in self.carried.items()
        ]
        held = [tensor for held_type, value, _ in starts for tensor in self._tensors(held_type, value)]
        names = [name for held_type, value, root in starts for name in held_type.names(value, root)]
        return dataclasses.replace(
            call,
            functions=[self._assigning(function, number == 0) for number, function in enumerate(call.functions)],
            carry=[*call.carry, *held],
            carry_names=[*call.carry_names, *names],
            rebound=call.rebound + len(held),
        )

    def uses(self) -> list[Use | None]:
        """For each tensor that the places hold. An exported buffer takes its last value by a write in any case."""
        references = self._call.references
        is_written = references is not None and references.writes_others_later
        return [
            Use(
                is_written_later=is_written,
                has_other_names=True,
                starts_private=slot in self._fillers or (slot.is_buffer and _compat.is_exporting()),
            )
            if kind == TENSOR
            else None
            for slot, held_type in self.carried.items()
            for kind in held_type.form.kinds
        ]

    def _tensors(self, held_type: Type, value: object) -> list[Tensor]:
        tensors = held_type.tensors(value, self._device)
        assert tensors is not None
        return tensors

    # In the trace

    def _assigning(self, function: Function, is_first: bool) -> Function:
        """`function` with what the places hold after its own carries and results. It leaves the places as they were."""
        count = len(self._call.carry)

        def assigning(carry: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], Tree]:
            before = {slot: slot.get() for slot in (*self.carried, *self.produced)}
            given = iter(carry[count:])
            for slot, held_type in self.carried.items():
                slot.set(held_type.form.build(given, named(slot.name)))
            copies = [(s, node, _trees.children(node)) for s in self.carried for node in _trees.containers(s.get())]
            try:
                new, result = function(carry[:count], x)
                changes = [Change(slot.name, old, slot.get(), slot) for slot, old in before.items()]
            finally:  # After an error they would be taken for new assignments, on every trace.
                for slot, old in before.items():
                    slot.set(old)
            for slot, node, children in copies:
                if [*map(id, _trees.children(node) or ())] != [*map(id, children or ())]:
                    fail(StateError, side_effects.changed_and_replaced(slot.name))
            carried, produced = changes[: len(self.carried)], changes[len(self.carried) :]
            for change in carried:
                if any(map(self._is_shared, _trees.containers(change.after))):
                    fail(StateError, side_effects.gets_second_name(change.name), peel=Peel.RUN)
            if misfits := [
                change for change, held_type in zip(carried, self.carried.values()) if self._outgrows(held_type, change)
            ]:
                raise Changed(misfits)
            for change, held_type in zip(carried, self.carried.values()):
                new = [*new, *self._tensors(held_type, change.after)]
            return new, (result, self._results(produced, is_first)) if produced else result

        return assigning

    def _outgrows(self, held_type: Type, change: Change) -> bool:
        joined = held_type.admitting(change.after, self._example, any_sizes=self._any_sizes)
        return joined is None or len(joined.specs) != len(held_type.specs)

    def _results(self, changes: list[Change], is_first: bool) -> list[Tensor]:
        results: list[Tensor] = []
        assigned = []
        for position, change in enumerate(changes):
            held_type = Type.of(change.after, self._example, self._is_shared)
            if not is_first:
                held_type = self.results[position].held_type
                if self._outgrows(held_type, change):
                    fail(StateError, side_effects.disagreement(change), peel=Peel.TRACED)
            tensors = self._tensors(held_type, change.after)
            if held_type.holds_objects or any(map(self._must_stay_itself, tensors)):
                self._refuse([change], Peel.RUN if side_effects.may_be_created(change) else None)
            # One tensor in two places stays one. Of several branches, only some may share it.
            shares = len(self._call.functions) == 1
            results += [t for i, t in enumerate(tensors) if not shares or not _holds([*results, *tensors[:i]], t)]
            ends = range(len(results) - len(tensors), len(results))
            assigned.append(
                Assigned(held_type, tuple(_position(results, t) for t in tensors) if shares else tuple(ends))
            )
        self.results = [Assigned(held_type._replace(is_leaf=None), positions) for held_type, positions in assigned]
        return results

    def _is_shared(self, value: object) -> bool:
        """A copy of a container that was there before would not follow later changes to it."""
        return id(value) in self.closure.names and not isinstance(value, tuple)

    def _must_stay_itself(self, tensor: Tensor) -> bool:
        """A result is a copy. That will not do for a new parameter, nor for a view of a tensor that lives on."""
        session = current_session()
        assert session is not None
        with session.bookkeeping():
            owner = session.owner_of(session.lift(tensor))
        if owner is None or owner.role is not Role.CAPTURED:
            return owner is None and isinstance(tensor, torch.nn.Parameter)
        return not _holds(_trees.leaves([slot.get() for slot in self.produced]), owner.source)

    # Between traces

    def add(self, changes: list[Change]) -> None:
        changes = [change for change in side_effects.outermost(changes) if not self._keeps_memo(change)]
        side_effects.convert_stale_weights(changes)
        types = [self._carried_type(change) for change in changes]
        others = [change for change, held_type in zip(changes, types) if held_type is None]
        if lost := [change for change in others if change.slot is None]:
            self._refuse(lost, None)
        if others and self._call.repeats:
            self._fill(others)
            return
        for change, held_type in zip(changes, types):
            assert change.slot is not None
            self.carried.pop(change.slot, None)
            if held_type is None:
                self.produced.append(change.slot)
            else:
                self.carried[change.slot] = held_type
                self.changes.append(change)

    def expect(self, changes: list[Change]) -> None:
        """Carry these places from the first trace on, as far as this call reaches them."""
        for earlier in changes:
            slot = earlier.slot
            is_new = slot is not None and all(slot.place != other.place for other in [*self.carried, *self.produced])
            if slot is not None and is_new and id(slot.holder) in self.closure.holders:
                change = dataclasses.replace(earlier, before=slot.get())
                if (held_type := self._carried_type(change)) is not None:
                    self.carried[slot] = held_type
                    self.changes.append(change)

    def _fill(self, changes: list[Change]) -> None:
        """Scratch is carried from a value of its type. Anything else needs a first trip."""
        call = self._call
        is_exported = _compat.is_exporting() or switches.follows_assignments
        would_peel = call.first_trip is not None or (call.kind == "while" and call.references is not None)
        fillers = scratch.fillers(self.extended(), changes) if is_exported and would_peel else None
        if fillers is None or not self._fillers.keys().isdisjoint(fillers):
            self._refuse(changes, Peel.TRACED)
        self._fillers.update(fillers)
        self.carried.update({slot: Type.of(value, self._example) for slot, value in fillers.items()})

    def _keeps_memo(self, change: Change) -> bool:
        """What a library has learnt about a type stays learnt. If it changes again, it was no memo."""
        if change.slot is None:
            return False
        for memo in self._memos:
            if memo.place == change.slot.place and not side_effects.is_memo(change):
                memo.set(MISSING)
                self._refuse([change], None)
        if not side_effects.is_memo(change) or len(self._memos) >= side_effects.MOST_MEMOS:
            return False
        self._memos.append(change.slot)
        change.slot.set(change.after)
        return True

    def _carried_type(self, change: Change) -> Type | None:
        call = self._call
        if change.slot is None or change.slot.is_contents:
            return None
        start = self.carried.get(change.slot) or Type.of(change.before, self._example)
        held_type = start.admitting(change.after, self._example, any_sizes=self._any_sizes)
        if held_type is None or held_type.holds_objects:
            return None
        # In a first trip, `if self.step == 0` needs no branch. A flag is most often set once, and then a constant.
        if call.kind == "trip" and held_type.kinds - {float}:
            return None
        if bool in held_type.kinds and self._may_settle(change.slot):
            return None
        if held_type.kinds and side_effects.is_told_from_stand_in(change.slot, self.closure):
            if self._may_settle(change.slot) or not call.repeats:
                return None
            fail(
                StateError,
                f"The body changes the Python number `{change.name}`, and tests it with `is` or `type`.\n"
                "Test its truth, compare it with `==`, or use `isinstance`.",
                peel=None if self._has_changed(change.slot) else Peel.TRACED,
            )
        if not _compat.is_tracing() and any(isinstance(leaf, torch.SymInt) for leaf in _trees.leaves(change.before)):
            raise TypeError("A number that changes in the loop is no size.")
        return held_type

    def _may_settle(self, slot: Slot) -> bool:
        return self._call.first_trip is not None and not self._has_changed(slot)

    def _has_changed(self, slot: Slot) -> bool:
        """Whether an earlier first trip started from the same types."""
        return side_effects.state_of(slot.name, slot.get()) in self._call.met

    def offer_first_trip(self, error: HopCompatError) -> None:
        """A number whose value the body needs may change on the first trip only."""
        slots = [slot for slot, held_type in self.carried.items() if held_type.kinds]
        if isinstance(error, TraceError) and any(map(self._may_settle, slots)):
            error.peel = Peel.TRACED

    def _refuse(self, changes: list[Change], peel: Peel | None) -> NoReturn:
        if any(side_effects.state_of(change.name, change.before) in self._call.met for change in changes):
            peel = None
        with _compat.disable_torch_function():
            message = "\n".join(map(side_effects.problem, changes))
        grown = [change for change in changes if side_effects.is_append(change)]
        error = located(Appends if grown else StateError, message, peel=peel)
        if isinstance(error, Appends):
            error.lists = [(change.name, change.slot.holder) for change in grown if change.slot is not None]
        try:
            raise error
        finally:
            del error  # Its frames hold this one.


def _holds(items: Sequence[object], item: object) -> bool:
    return any(other is item for other in items)


def _position(items: Sequence[object], item: object) -> int:
    return next(position for position, other in enumerate(items) if other is item)
