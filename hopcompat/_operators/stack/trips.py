"""The trips of a stack, one after another. A trip is traced unless an earlier one is alike in all that it used."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hopcompat import _compat, _context, _trees
from hopcompat._call import Call, Function, Tree
from hopcompat._errors import CarryError, StateError, describe, fail
from hopcompat._ir.records import Spec
from hopcompat._ir.tracer import Tracer
from hopcompat._operators import rebinding
from hopcompat._operators.carry import Carry
from hopcompat._operators.layer_call import Apply, Layer, modules_of
from hopcompat._operators.stack.effects import Effects, Reader, Writer
from hopcompat._operators.stack.listing import Listing
from hopcompat._operators.stack.reach import Reach
from hopcompat._operators.stack.reads import Reads
from hopcompat._operators.structural_equality import Comparison
from hopcompat._staging.fixed_point import Setting, settle
from hopcompat._state.paths import Slot
from hopcompat._state.snapshot import Change, Snapshot
from hopcompat._trace import side_effects
from hopcompat._trace.variables import Role, Variable

Place = tuple[int, Hashable]  # a slot, by its holder's id and its key


@dataclass
class Stack:
    """What is left of a stack, and how it is to be traced."""

    layers: Sequence[Layer]
    apply: Apply
    carry: Carry
    device: torch.device
    setting: Setting
    carried: set[Place] = field(default_factory=set)  # the slots that one layer after another reads and assigns

    @cached_property
    def reach(self) -> Reach:
        return Reach(self.layers, self.apply)

    def stand_in(self, like: Spec, requires_grad: bool) -> Tensor:
        """A tensor without values, to trace with."""
        with self.setting.tracing(), contextlib.closing(Tracer()) as tracer, tracer.active():
            return tracer.recorder.placeholder(like).requires_grad_(requires_grad)


class FoundCarry(Exception):
    """The stack has more `carried` slots than its trips were traced with."""


class LayerTrace:
    """One trace of some layers in turn."""

    effects: Effects
    objects: list[object]
    outputs: list[tuple[Spec, bool] | torch.SymInt]  # a tensor's type, and whether it requires grad

    def __init__(self, stack: Stack, layers: Sequence[Layer], carry: Carry) -> None:
        self._stack, self.layers, self.carry = stack, layers, carry
        self.reads = Reads(module for layer in layers for module in modules_of(layer))
        self.carriable: dict[Place, bool] = {}  # for each slot that it assigns and other layers may reach
        self.is_private = True  # whether it changes nothing that another layer can see
        self.lowerings: list[object] = []  # of the loops and branches inside
        self._versions: set[str] = set()
        self._keeps_symbols = _compat.fake_mode() is not None
        with _context.setting(observers=(self.lowerings.append,)):
            self.outcome = settle(self._call(), stack.setting._replace(names=None))
        self.listing = Listing(self.outcome.captured)

    @property
    def variables(self) -> list[Variable]:
        """Those that stand for a tensor of the user's."""
        return [v for v in self.outcome.captured.others if v.role in (Role.CAPTURED, Role.LAYER, Role.COLLECTOR)]

    @property
    def places(self) -> list[Place]:
        return [_place(slot) for slot in self.outcome.places]

    def _call(self) -> Call:
        stack = self._stack
        count = len(stack.layers) // len(self.layers)
        trips = stack.stand_in(Spec((count,), torch.int64, stack.device), requires_grad=False)
        with _compat.disable_torch_function():
            own = [t for t in stack.reach.private_tensors(self.layers) if _is_dense(t)] if count > 1 else []
        run = functools.partial(LayerTrace._run, weakref.proxy(self))  # A cycle would keep the call's tensors alive.
        return Call(
            "scan",
            "scan_layers",
            [_step(self.layers, stack.apply, run)],
            self.carry.tensors,
            [trips],
            [[tensor] for tensor in own],
            carry_names=self.carry.names(),
            xs_names=["(layer)"],
        )

    def _run(self, through: Callable[[Tree], Tree], state: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        closure = Snapshot([through])
        try:
            has_more = len(self._stack.layers) > len(self.layers)
            with closure.watching(), self.reads.watching() if has_more else contextlib.nullcontext():
                x = through(self.carry.pack(state)[0])
        finally:
            changes = closure.restore()
        writer = Writer(closure, self._keeps_symbols)
        recipes = tuple(writer.change(change) for change in changes if not self._leaves_to_the_loop(change))
        try:
            state, result = self.carry.unpack((x,)), None
        except CarryError:
            result = writer.value(x, "its result")
        self.effects, self.objects = Effects(recipes, result), writer.objects
        self._refuse_two_versions()
        self.outputs = [(Spec.of(y), y.requires_grad) if isinstance(y, Tensor) else y for y in writer.outputs]
        number = functools.partial(torch.full, (), dtype=torch.int64)
        return state, [y if isinstance(y, Tensor) else number(y) for y in writer.outputs]

    def _leaves_to_the_loop(self, change: Change) -> bool:
        """If so, the change is made again, for the loop to find and carry."""
        slot = change.slot
        if slot is None:
            return False
        if _place(slot) in self._stack.carried or side_effects.is_memo(change):
            slot.set(change.after)
            return True
        if not self._stack.reach.is_private(id(slot.holder), self.layers):
            self.is_private = False
            is_state = not slot.is_contents and any(isinstance(leaf, Tensor) for leaf in _trees.leaves(change.before))
            self.carriable[_place(slot)] = is_state and rebinding.can_carry(change.before, change.after)
        return False

    def _refuse_two_versions(self) -> None:
        self._versions.add(repr(self.effects))
        if len(self._versions) > 1:
            fail(
                StateError,
                "What a layer changes in Python is not the same on each side of an `if` on a tensor, or each time that "
                "it is traced.\nKeep that state in a buffer, and write it in place.",
            )


def _step(layers: Sequence[Layer], apply: Apply, run: Callable[..., tuple[list[Tensor], list[Tensor]]]) -> Function:
    """The closed-over variables give the tensors their names."""
    layer = layers[0]

    def one(x: Tree) -> Tree:
        return apply(layer, x)

    def several(x: Tree) -> Tree:
        for layer in layers:
            x = apply(layer, x)
        return x

    through = one if len(layers) == 1 else several
    return lambda state, _: run(through, state)


def _place(slot: Slot) -> Place:
    return id(slot.holder), slot.key


def _is_dense(tensor: Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and not tensor.is_nested


def source_of(variable: Variable) -> Tensor:
    """Of a variable that is as it was traced."""
    return variable.source[0] if variable.role is Role.LAYER else variable.source


@dataclass
class Trip:
    layers: Sequence[Layer]
    traced: LayerTrace
    pairs: dict[int, Any] = field(default_factory=dict)  # if another was traced: by the id of its parts, this one's
    is_dependent: bool = False  # whether it uses what an earlier trip made, other than through a carry

    def own(self, value: Any) -> Any:
        return self.pairs.get(id(value), value)

    @property
    def touched(self) -> list[Tensor]:
        return [self.own(source_of(variable)) for variable in self.traced.variables]


class Trips(contextlib.AbstractContextManager["Trips"]):
    """Each sees the changes of those before it, with stand-ins for their tensors. Leaving undoes them."""

    def __init__(self, stack: Stack, period: int) -> None:
        self._stack, self.period = stack, period
        self._trips: list[Trip] = []
        self._models: list[LayerTrace] = []  # the traces that may stand for later trips
        self._carry = stack.carry
        self._made: dict[int, object] = {}
        self._carriable: dict[Place, bool] = {}
        self._before: Snapshot | None = None

    def __len__(self) -> int:
        return len(self._stack.layers) // self.period

    def __getitem__(self, number: int) -> Trip:
        while len(self._trips) <= number:
            if self._trips:
                self._go_past(self._trips[-1])
            start = len(self._trips) * self.period
            layers = tuple(self._stack.layers[start : start + self.period])
            self._trips.append(self._borrowed(layers) or self._traced(layers))
        return self._trips[number]

    def __exit__(self, *_: object) -> None:
        if self._before is not None:
            self._before.restore()

    def _borrowed(self, layers: Sequence[Layer]) -> Trip | None:
        for model in reversed(self._models):
            comparison = Comparison(model.reads.may_use, self._stands_for)
            if comparison.difference(model.layers, layers) is None and self._is_complete(model, comparison.pairs):
                return Trip(layers, model, comparison.pairs)
        return None

    def _stands_for(self, ours: Tensor, theirs: Tensor) -> bool:
        if not _is_dense(ours) or not _is_dense(theirs) or ours.requires_grad < theirs.requires_grad:
            return False
        offsets = [repr(tensor.storage_offset()) != "0" for tensor in (ours, theirs)]
        example = self._stack.setting.example
        return offsets[0] >= offsets[1] and describe(example(ours)) == describe(example(theirs))

    def _is_complete(self, model: LayerTrace, pairs: dict[int, Any]) -> bool:
        """Whether the pairs say what the trip has in the place of each thing that the trace used."""
        reach = self._stack.reach

        def is_placed(value: object) -> bool:
            is_outside = reach.knows(id(value)) and not reach.is_private(id(value), model.layers)
            return id(value) in pairs or is_outside or any(value is tensor for tensor in model.carry.tensors)

        used = [*map(source_of, model.variables), *model.objects]
        tables = [variable.source for variable in model.variables if variable.role is Role.COLLECTOR]
        return reach.separates(pairs) and all(map(is_placed, used)) and all(pairs.get(id(t), t) is t for t in tables)

    def _traced(self, layers: Sequence[Layer]) -> Trip:
        traced = LayerTrace(self._stack, layers, self._carry)
        used = [*map(source_of, traced.variables), *traced.objects]
        trip = Trip(layers, traced, is_dependent=any(id(value) in self._made for value in used))
        again = {place for place, can in traced.carriable.items() if can and self._carriable.get(place)}
        if again:
            self._stack.carried |= again
            raise FoundCarry
        self._carriable = {**traced.carriable, **self._carriable}
        self._models.append(traced)
        return trip

    def _go_past(self, trip: Trip) -> None:
        traced, result = trip.traced, trip.traced.effects.result
        if traced.is_private and result is None:
            return
        self._models = []
        outputs = [y if isinstance(y, torch.SymInt) else self._stack.stand_in(*y) for y in traced.outputs]
        reader = Reader(outputs, [*map(trip.own, traced.objects)])
        if not traced.is_private:
            self._before = self._before or Snapshot([self._stack.layers, self._stack.apply])
            for change in traced.effects.changes:
                reader.apply(change, exporting=False)
        if result is not None:
            self._carry = Carry([reader.value(result)], self._stack.device, "The layer", lambda: ["x"])
        self._made.update({id(value): value for value in (*outputs, *reader.made.values())})
