"""Follows the identity of tensors through a trace, and refuses a loop that could tell a copy from its tensor."""

from __future__ import annotations

import dataclasses
import itertools
import sys
import threading
from collections.abc import Collection, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hopcompat import _compat, _trees
from hopcompat._call import Call, Function, References, Tree, Use
from hopcompat._compat.layouts import estimates
from hopcompat._errors import Peel, StateError, fail, is_library, located
from hopcompat._ir.records import Spec, counter_device
from hopcompat._results import split
from hopcompat._staging import aliasing
from hopcompat._staging.capture import Captured
from hopcompat._staging.flow import TRIPS, Aliases, Flow, Origin
from hopcompat._trace import side_effects
from hopcompat._trace.session import Session, current_session, is_under_no_grad
from hopcompat._trace.variables import Role, Variable

# In `Call.met`, for each peeled trip that wrote to a place's tensor and then assigned the place
WROTE_START = "a write to a first value"
_AUTOGRAD = {getattr(Tensor, name).__get__: name for name in ("requires_grad", "grad_fn", "is_leaf")}


class Unsettled(StateError):
    """The first `trips` trips differ from the others in what their tensors are to Python."""

    trips = 1


class _Item(NamedTuple):
    """A tensor that a trip adds to a list."""

    name: str
    tensor: Tensor
    is_written_later: bool
    escapes: bool  # whether other code than the loop's function may get the list


@dataclasses.dataclass(eq=False)
class _Frame:
    """What one traced function has found out about its tensors. It holds them, so that their ids stay theirs."""

    session: Session
    starts: list[Tensor]
    # By id, each result of an inner operator with what it may be or be a view of. Other objects stand for new tensors.
    candidates: dict[int, tuple[Tensor, list[object]]] = dataclasses.field(default_factory=dict)
    taken: dict[int, object] = dataclasses.field(
        default_factory=dict
    )  # what such a result is if the trip is not skipped
    is_skipping: bool = False  # while the branch that may skip the whole trip is traced
    compared: list[tuple[object, object]] = dataclasses.field(default_factory=list)  # with `is`, and found to differ
    autograd: set[str] = dataclasses.field(default_factory=set)  # the attributes that the user's code has read
    outside: set[int] = dataclasses.field(default_factory=set)  # the ids of the tensors that are no stand-ins
    items: list[_Item] = dataclasses.field(default_factory=list)
    # The containers that inner operators have rebuilt, each with its place's name and what it held then
    rebuilt: list[tuple[str, object, list[object]]] = dataclasses.field(default_factory=list)
    writes_outside: bool = False  # whether it writes to a copy, where Python may write to a tensor from outside
    enables_grad: bool = False  # whether it is called under `no_grad`, and a result has a gradient all the same

    def alternatives(self, value: object) -> list[object]:
        """The objects that `value` may be."""
        others = self.candidates[id(value)][1] if id(value) in self.candidates else []
        return [value, *(inner for other in others for inner in self.alternatives(other))]

    def start_of(self, value: object) -> int | None:
        return next((position for position, start in enumerate(self.starts) if start is value), None)

    def is_outside(self, value: object) -> bool:
        return id(value) in self.outside


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[_Frame] = []


_stack = _Stack()


def _current() -> _Frame | None:
    return _stack.frames[-1] if _stack.frames and _stack.frames[-1].session is current_session() else None


def is_followed() -> bool:
    return _current() is not None


def note_candidates(result: Tensor, candidates: Sequence[object], if_taken: object = None) -> None:
    """`result` is a copy, where Python has one of `candidates` or a view of it."""
    if (frame := _current()) is not None:
        frame.candidates[id(result)] = result, [other for other in candidates if other is not result]
        if if_taken is not None:
            frame.taken[id(result)] = if_taken


def note_skipping(is_skipping: bool) -> None:
    """Whether the next branch has the whole trip on its first side, and nothing on its second."""
    if (frame := _current()) is not None:
        frame.is_skipping = is_skipping


def is_skipping() -> bool:
    return (frame := _current()) is not None and frame.is_skipping


def note_item(name: str, tensor: Tensor, is_written_later: bool, escapes: bool) -> None:
    if (frame := _current()) is not None:
        frame.items.append(_Item(name, tensor, is_written_later, escapes))


def note_rebuilt(name: str, value: object) -> None:
    """A place has got a new container, where Python may have left it the one that it had."""
    if (frame := _current()) is not None:
        frame.rebuilt += [(name, node, list(_trees.children(node) or ())) for node in _trees.containers(value)]


def note_comparison(a: Tensor, b: Tensor) -> None:
    """The body has been told that `a is not b`, which must then be so on every trip."""
    if (frame := _current()) is not None:
        frame.compared.append((a, b))


class _AutogradReads(TorchFunctionMode):
    """A carry requires grad in the trace if it does on any trip. Only the user's code can take that amiss."""

    def __init__(self, frame: _Frame) -> None:
        super().__init__()
        self._frame = frame

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _AUTOGRAD:
            reader: FrameType | None = sys._getframe(1)
            while reader is not None and reader.f_code.co_name == "__torch_function__":
                reader = reader.f_back
            if reader is not None and not is_library(reader.f_code.co_filename) and _compat.is_fake(args[0]):
                self._frame.autograd.add(_AUTOGRAD[func])
        return func(*args, **(kwargs or {}))


@dataclasses.dataclass
class _Followed:
    """The latest trace of one function."""

    frame: _Frame
    outputs: list[Tensor]
    flow: Flow
    written: set[int]
    items: list[frozenset[Origin]]
    through_copies: set[int]  # the carries that Python may write where the trace writes a copy


class Identities:
    """Follows the tensors of one call. `uses` has, for each carry, what Python does with it, or None for a copy."""

    def __init__(self, call: Call, restores: bool) -> None:
        self._call, self._restores = call, restores
        self._runs: dict[int, _Followed] = {}
        self._outside: list[Tensor] = []
        self._uses: list[Use | None] = []
        self._originals: set[int] = set()  # the ids of the carries for which the function gets the user's own tensor
        self._buffers: set[int] = set()
        self._device = counter_device(call.carry)
        self._counts = _compat.runs_for_real() and not _compat.is_transformed()

    def following(self, call: Call, places: Sequence[Use | None]) -> Call:
        """`call`, whose last carries are the `places`, with functions that note where their outputs come from."""
        own = [*(call.references.uses if call.references else ()), *[None] * len(call.carry)]
        self._call, self._uses = call, [*own[: len(call.carry) - len(places)], *places]
        return dataclasses.replace(call, functions=[*map(self._following, itertools.count(), call.functions)])

    def _following(self, number: int, function: Function) -> Function:
        return lambda carry, x: self._run(number, function, carry, x)

    def _run(self, number: int, function: Function, carry: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], Tree]:
        session = current_session()
        assert session is not None
        frame, call = _Frame(session, list(carry)), self._call
        given = [
            own if id(own) in self._originals and use else new for own, new, use in zip(call.carry, carry, self._uses)
        ]
        _stack.frames.append(frame)
        try:
            with _AutogradReads(frame):
                new, result = function(given, x)
        finally:
            _stack.frames.pop()
        for name, node, children in frame.rebuilt:
            if [*map(id, _trees.children(node) or ())] != [*map(id, children)]:
                fail(StateError, side_effects.changed_and_replaced(name))
        outputs = [*new, *([] if call.repeats else split(result)[0])]
        with session.bookkeeping():
            run = self._runs[number] = self._analysed(frame, outputs)
        if call.kind == "while" and number == 0 and self._needs_count(run):
            count = Spec((), torch.int64, self._device)
            session.stand_in(session.scope.hidden(Role.CONSTANT, TRIPS, count, 0)).add_(1)
        return new, result

    def _analysed(self, frame: _Frame, outputs: list[Tensor]) -> _Followed:
        session = frame.session
        carries = [session.variable_of(start) for start in frame.starts]
        copies = [result for result, _ in frame.candidates.values() if _compat.version(result) and session.owns(result)]
        tensors = [*outputs, *(item.tensor for item in frame.items), *copies]
        tensors += [other for _, others in frame.candidates.values() for other in others if isinstance(other, Tensor)]
        compared = [value for pair in frame.compared for value in pair if isinstance(value, Tensor)]
        frame.outside = {id(tensor) for tensor in (*tensors, *compared) if not session.owns(tensor)}
        storages = {id(tensor): _compat.storage_of(session.lift(tensor)) for tensor in tensors}
        owners = {_compat.storage_of(held.tensor): variable for variable, held in session.stand_ins.items()}
        links = {_compat.storage_of(result): others for result, others in frame.candidates.values()}
        fresh: dict[int, int] = {}

        def possible(value: object) -> frozenset[Origin]:
            """It does not call itself, since that cycle would keep the call's tensors alive."""
            found, pending = set(), [value]
            for other in pending:
                key = storages.get(id(other), id(other))
                if (owner := owners.get(key)) is not None and owner in carries:
                    found.add(Origin("start", carries.index(owner)))
                elif owner is not None and isinstance(owner.source, Tensor):
                    found.add(self._from_outside(owner.source))
                elif (origin := Origin("fresh", fresh.setdefault(key, len(fresh)))) not in found:
                    found.add(origin)
                    pending += links.get(key, ())
            return frozenset(found)

        values = [frame.taken.get(id(output), output) for output in outputs]

        def exact(value: object) -> Origin:
            if (start := frame.start_of(value)) is not None:
                return Origin("start", start)
            if isinstance(value, Tensor) and frame.is_outside(value):
                return self._from_outside(value)
            return Origin("fresh", next(position for position, other in enumerate(values) if other is value))

        flow = Flow(tuple(map(exact, values)), tuple(map(possible, outputs)), bool(frame.taken))
        held = [session.stand_ins[carry] for carry in carries if carry is not None]
        written = {i for i, start in enumerate(held) if session.unwrap(start.tensor) is not start.start}
        if self._call.repeats:
            flow = _with_whole_views(flow, written | flow.upstream(written), outputs, frame.starts)
        made = [tensor for tensor in (*outputs, *(item.tensor for item in frame.items)) if session.owns(tensor)]
        bases = [] if session.has_grad else [_compat.base_of(tensor) for tensor in made]
        frame.enables_grad |= any(not base.is_leaf and session.variable_of(base) is None for base in bases)
        missed = {origin for result in copies for origin in possible(result)}
        through = {origin.number for origin in missed if origin.kind == "start"}
        frame.writes_outside |= any(origin.kind == "outside" for origin in missed)
        return _Followed(frame, outputs, flow, written, [possible(item.tensor) for item in frame.items], through)

    def _from_outside(self, tensor: Tensor) -> Origin:
        if not any(other is tensor for other in self._outside):
            self._outside.append(tensor)
        return Origin("outside", next(i for i, other in enumerate(self._outside) if other is tensor))

    def _needs_count(self, run: _Followed) -> bool:
        flow = run.flow
        if flow.period > 1 and any(self._uses[carry] for carry in self._cyclic(run)):
            return True
        read = [carry for carry, use in enumerate(self._uses) if use and use.is_read_later]
        if not self._counts or self._device.type == "xla":
            return False
        origins = [flow.exact[carry] for carry in read if flow.exact[carry] != ("start", carry)]
        if self._call.references is not None and self._call.references.makes_a_trip:
            return any(origin.kind == "start" for origin in origins)
        return any(origin.kind != "fresh" or flow.exact.count(origin) > 1 for origin in origins)

    def _cyclic(self, run: _Followed) -> set[int]:
        """The carries whose first tensors may be written on any trip."""
        reached = run.written | run.flow.upstream(run.written)
        return {carry for carry in reached if carry in run.flow.upstream([carry])}

    # Once all functions are traced

    def must_retrace(self) -> bool:
        """A function that runs once, writes a place's tensor and then assigns the place must get the tensor itself."""
        if self._call.repeats:
            return False
        written = {carry for run in self._runs.values() for carry in run.written if self._is_visible(carry)}
        self._originals |= {id(self._call.carry[carry]) for carry in written}
        return bool(written)

    def check(self, captured: Captured) -> None:
        call, run = self._call, self._runs[0]
        for other in self._runs.values():
            self._check_comparisons(other, call.repeats and other is run)
            if (frame := _current()) is not None:
                frame.autograd |= other.frame.autograd
                frame.enables_grad |= other.frame.enables_grad
                frame.writes_outside |= other.frame.writes_outside
                frame.writes_outside |= not call.repeats and any(map(self._is_place, other.through_copies))
        if not call.repeats or (call.kind == "scan" and isinstance(call.trips, int) and call.trips == 0):
            return
        self._check_autograd(run)
        self._check_writes(run, captured)
        if call.references is not None:
            self._check_first_items(run, call.references.settled)
            self._check_gradients(run, call.references)
            self._check_later_writes(run, call.references.writes_others_later)

    def aliases(self, tensors: list[Tensor]) -> Aliases | None:
        """For the program whose arguments are `tensors`."""
        call, positions = self._call, {id(tensor): position for position, tensor in enumerate(tensors)}
        flows = tuple(run.flow for run in self._runs.values())
        shared = frozenset(carry for carry, use in enumerate(self._uses) if use)
        is_plain_test = call.kind != "while" or all(flows[1].exact[carry] == ("start", carry) for carry in shared)
        flows = flows[:1] if call.repeats else flows
        outputs = shared if call.repeats else range(len(flows[0].exact))
        wanted = [i for i in outputs if i >= len(self._uses) or (use := self._uses[i]) is None or use.is_read_later]
        has_names = any(
            flow.exact.count(flow.exact[i]) > 1 or (i in shared and flow.exact[i].kind != "fresh")
            for flow in flows
            for i in wanted
        )
        tracked = frozenset(() if call.repeats or torch.is_grad_enabled() else filter(self._may_be_tracked, wanted))
        restores = self._restores and is_plain_test and (has_names or bool(self._buffers or tracked))
        if not restores and not self._originals and current_session() is None:
            return None
        outside = tuple(positions.get(id(tensor)) for tensor in self._outside)
        length = next((positions[id(rows)] for rows in call.xs if id(rows) in positions), None)
        buffers, is_sure = frozenset(self._buffers), call.references is not None and call.references.makes_a_trip
        writes = bool(self._originals)
        return Aliases(flows, call.repeats, is_sure, shared, buffers, outside, length, restores, writes, tracked)

    def _may_be_tracked(self, output: int) -> bool:
        """Whether a side of a branch gives a tensor from outside that requires grad."""
        origins = [run.flow.exact[output] for run in self._runs.values()]
        with _compat.disable_torch_function():
            return any(o.kind == "outside" and _compat.requires_grad(self._outside[o.number]) for o in origins)

    def _is_visible(self, carry: int) -> bool:
        """Whether other code may hold the tensor that this carry starts from."""
        return (use := self._uses[carry]) is not None and not use.starts_private

    def _is_place(self, carry: int) -> bool:
        """Whether it is an attribute or an item whose first tensor other code may hold."""
        return carry >= len(self._call.carry) - self._call.rebound and self._is_visible(carry)

    def _peel(self, trips: int, message: str) -> NoReturn:
        peel = Peel.TRACED if self._call.references is None else None
        error = located(Unsettled, message, peel=peel)
        assert isinstance(error, Unsettled)
        error.trips = trips
        raise error

    def _check_comparisons(self, run: _Followed, repeats: bool) -> None:
        """No two tensors that `is` has told apart may be one, on this trip or on one that follows."""
        frame, call, seen = run.frame, self._call, set()
        pairs = list(frame.compared)
        while pairs:
            for a, b in itertools.product(*map(frame.alternatives, pairs.pop())):
                starts = frame.start_of(a), frame.start_of(b)
                are_old = all(start is not None or frame.is_outside(v) for start, v in zip(starts, (a, b)))
                if a is not b and (not are_old or (id(a), id(b)) in seen):
                    continue
                seen.add((id(a), id(b)))
                first = [v if start is None else call.carry[start] for start, v in zip(starts, (a, b))]
                is_copy = any(start is not None and self._uses[start] is None for start in starts)
                if a is b or (first[0] is first[1] and not is_copy):
                    names = [f"`{call.carry_names[start]}`" for start in starts if start is not None] or ["a tensor"]
                    self._peel(1, f"It tests {names[0]} with `is`, and the answer may change.\nKeep a flag instead.")
                if not is_copy and (outer := _current()) is not None:
                    outer.compared.append((first[0], first[1]))
                if repeats and starts != (None, None):
                    a, b = (v if start is None else run.outputs[start] for start, v in zip(starts, (a, b)))
                    pairs.append((a, b))

    def _check_autograd(self, run: _Followed) -> None:
        if not run.frame.autograd:
            return
        call, has_grad = self._call, torch.is_grad_enabled()
        with _compat.disable_torch_function():
            for carry, values in enumerate(zip(call.carry, run.frame.starts, run.outputs)):
                is_own = self._uses[carry] is not None
                flags = [_compat.requires_grad(value) and (has_grad or is_own) for value in values]
                leaves = [value.is_leaf for value in values if is_own and run.frame.autograd != {"requires_grad"}]
                if len(set(flags)) > 1 or len(set(leaves)) > 1:
                    self._peel(
                        1,
                        f"The body reads `.{min(run.frame.autograd)}`, and that of `{call.carry_names[carry]}` changes "
                        "from trip to trip.\nKeep a flag instead.",
                    )

    def _check_writes(self, run: _Followed, captured: Captured) -> None:
        """A write in place must reach every name of its tensor."""
        call, flow, names = self._call, run.flow, self._call.carry_names
        reached = {carry for carry in run.written | flow.upstream(run.written) if self._uses[carry]}
        cyclic = reached & self._cyclic(run)
        if run.frame.writes_outside and call.references is not None:
            message = "The loop writes in place to a result of an `if`, which may be a tensor with another name too."
            fail(StateError, f"{message}\nAssign a `.clone()` in the `if`, or write `x = x + y` for `x += y`.")
        for carry in sorted(run.through_copies) if call.references is not None else ():
            if self._is_place(carry):
                _refuse_write(names[carry])
        with _compat.disable_torch_function():
            state = {_compat.storage_of(v.source) for v in captured.traces[0].written if v.role is Role.CAPTURED}
            moving = {Origin("outside", i) for i, t in enumerate(self._outside) if _compat.storage_of(t) in state}
        for carry, use in enumerate(self._uses):
            if use and flow.exact[carry].kind == "fresh" and flow.possible[carry] & moving:
                _refuse_write(names[carry])
        for carry in sorted(reached):
            others = [i for i, use in enumerate(self._uses) if i != carry and (use or i in run.written)]
            holders = [*(flow.possible[i] for i in others if carry not in run.written), *run.items]
            is_foreign = any(origin.kind == "outside" for origin in flow.possible[carry])
            if is_foreign or any(flow.possible[carry] & held for held in holders):
                _refuse_write(names[carry])
        is_certain = all(flow.exact[carry].kind == "start" and not flow.may_skip for carry in cyclic)
        for carry in () if is_certain else cyclic:
            if carry < len(call.carry) - call.rebound or (call.references is not None and self._is_visible(carry)):
                _refuse_write(names[carry])
        chain = [carry for carry in sorted(reached - cyclic) if self._is_visible(carry)]
        trips = max((1 + len(flow.upstream([carry]) - cyclic) for carry in chain), default=0)
        self._buffers = cyclic if is_certain else set()
        done = call.met.count(WROTE_START) if call.references is None else call.references.settled
        if trips > done:
            self._peel(
                trips - done,
                f"The body writes to `{names[chain[0]]}` in place, and then assigns it.\nWrite to a `.clone()`.",
            )
        if self._buffers:
            buffers = [captured.carries[carry] for carry in self._buffers]
            for variable in buffers:  # Each is written on some trip, so backward and the guard must know.
                captured.traces[0].written.setdefault(variable, [])
            own = {variable: _as_state(variable) for variable, use in zip(captured.carries, self._uses) if use}
            inputs = [pair for trace in captured.traces for pair in trace.inputs.items()]
            read = {variable for variable, node in inputs if node.users and variable in captured.others}
            aliasing.check_inputs([*own.values(), *read], [own[variable] for variable in buffers])

    def _check_first_items(self, run: _Followed, settled: int) -> None:
        """Whoever gets a list may write to its items. Those that are the first values of carries come from Python."""
        flow = run.flow
        for item, origins in zip(run.frame.items, run.items) if self._counts else ():
            starts = {origin.number for origin in origins if origin.kind == "start"}
            passing = [carry for carry in starts | flow.upstream(starts) if carry not in flow.upstream([carry])]
            named = [carry for carry in passing if (use := self._uses[carry]) and use.has_other_names]
            if item.escapes and any(map(self._is_visible, named)) and len(passing) > settled:
                message = f"It adds the first value of `{self._call.carry_names[named[0]]}` to `{item.name}`."
                self._peel(len(passing) - settled, f"{message}\nAdd a `.clone()`.")

    def _check_gradients(self, run: _Followed, references: References) -> None:
        """Under `no_grad` a copy has no gradient, where Python hands on a tensor from before with its own."""
        call, flow = self._call, run.flow
        is_outermost = _compat.runs_for_real() and not torch.is_grad_enabled() and not _compat.in_function_forward()
        if not is_outermost and not is_under_no_grad():
            return

        if run.frame.enables_grad:
            fail(
                StateError,
                "It runs under `no_grad`, and keeps a tensor that it has made with grad.\n"
                "Give that tensor a `.detach()`, or move `no_grad` into the loop.",
            )

        def is_tracked(origin: Origin) -> bool:
            if origin.kind == "fresh":
                return False
            tensor = (call.carry if origin.kind == "start" else self._outside)[origin.number]
            if origin.kind == "outside" and any(tensor is rows for rows in call.xs):
                return references.has_tracked_items
            with _compat.disable_torch_function():
                return _compat.requires_grad(tensor)

        def is_restored(carry: int) -> bool:
            chain = [flow.possible[i] == {flow.exact[i]} for i in {carry, *flow.upstream([carry])}]
            is_counted = self._counts and self._device.type != "xla" and not flow.may_skip
            return flow.exact[carry] == ("start", carry) or (all(chain) and is_counted)

        is_sure = references.makes_a_trip or call.kind == "scan"
        results = [
            (call.carry_names[carry], flow.reach(carry) | (set() if is_sure else {Origin("start", carry)}))
            for carry, use in enumerate(self._uses)
            if use and use.is_read_later and not is_restored(carry)
        ]
        for item, origins in zip(run.frame.items, run.items):
            results.append((item.name, origins.union(*[flow.reach(o.number) for o in origins if o.kind == "start"])))
        for name, origins in results:
            if tracked := [origin for origin in origins if is_tracked(origin)]:
                message = (
                    f"Under `no_grad`, `{name}` may keep a tensor that requires grad, and a copy would lose its "
                    "gradient.\nGive it that tensor's `.detach()`."
                )
                if is_outermost and all(origin.kind == "start" for origin in tracked):
                    self._peel(1, message)
                fail(StateError, message)

    def _check_later_writes(self, run: _Followed, writes_others: bool) -> None:
        """A result that may be a view, or may have another name, is a copy. No write after the loop may show that."""
        flow, names = run.flow, self._call.carry_names
        uses = {carry: use for carry, use in enumerate(self._uses) if use and use.is_read_later}

        def is_copy(carry: int) -> bool:
            origins = flow.possible[carry]
            twins = [
                i for i, other in enumerate(flow.possible) if origins & other and flow.exact[i] != flow.exact[carry]
            ]
            if flow.may_skip and flow.exact[carry].kind == "start":  # Nothing counts the trips that are not skipped.
                return flow.exact[carry].number != carry
            return flow.exact[carry].kind == "fresh" and (bool(twins) or any(o.kind != "fresh" for o in origins))

        def shows(origins: Collection[Origin], own: int | None, is_written: bool) -> bool:
            starts = [self._uses[o.number] for o in origins if o.kind == "start" and self._is_visible(o.number)]
            is_foreign = any(origin.kind == "outside" for origin in origins)
            is_foreign |= any(use and use.has_other_names and use is not uses.get(own) for use in starts)  # type: ignore[arg-type]
            has_names = own is not None and Origin("start", own) in origins and uses[own].has_other_names
            return (is_foreign and (is_written or writes_others)) or (has_names and is_written)

        copies = {carry for carry in uses if any(map(is_copy, [carry, *flow.upstream([carry])]))}
        for carry, use in uses.items():
            partners = [
                other
                for other in uses
                if other != carry and flow.reach(carry) & flow.reach(other)
                if carry in copies or other in copies or (use.is_in_object and flow.exact[carry] == flow.exact[other])
            ]
            is_written = use.is_written_later or any(uses[other].is_written_later for other in partners)
            if (partners and is_written) or (carry in copies and shows(flow.reach(carry), carry, use.is_written_later)):
                _refuse_later_write(names[carry])
        for item, origins in zip(run.frame.items, run.items):
            earlier = [flow.reach(origin.number) for origin in origins if origin.kind == "start"]
            if shows(origins.union(*earlier), None, item.is_written_later):
                _refuse_later_write(item.name)


def _with_whole_views(flow: Flow, written: Collection[int], outputs: list[Tensor], starts: list[Tensor]) -> Flow:
    """To a write in place, `x.detach()` and `x[:]` are `x`."""

    def window(tensor: Tensor) -> tuple[object, ...]:
        return _compat.storage_of(tensor), tensor.dtype, estimates([*tensor.shape, *tensor.stride()])

    exact = list(flow.exact)
    for carry in written:
        for source in flow.sources(carry):
            if window(outputs[carry]) == window(starts[source]):
                exact[carry] = Origin("start", source)
    return dataclasses.replace(flow, exact=tuple(exact))


def _as_state(carry: Variable) -> Variable:
    return dataclasses.replace(carry, role=Role.REBOUND)


def _refuse_write(name: str) -> NoReturn:
    fail(
        StateError,
        f"`{name}` holds a tensor that has another name too, and that the loop writes in place.\n"
        "Give it a `.clone()`, or write `x = x + y` for `x += y`.",
    )


def _refuse_later_write(name: str) -> NoReturn:
    fail(
        StateError,
        f"`{name}` may end as a view or a second name of another tensor, and the code after the loop writes in place.\n"
        "Give it a `.clone()`, or write `x = x + y` for `x += y`.",
    )
