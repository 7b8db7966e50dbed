"""Makes a branch of a function that asks for the truth of tensors. A side that only raises becomes a check."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CellType
from typing import NoReturn, TypeVar

import torch
from torch import Tensor

from hopcompat import _context
from hopcompat._assertions import Failure
from hopcompat._call import Call, Function, Tree
from hopcompat._errors import CarryError, HopCompatError, Peel, StateError, TraceError, fail
from hopcompat._program.execute import execute
from hopcompat._program.program import Arguments, Program
from hopcompat._results import sketch
from hopcompat._staging import join_aliases
from hopcompat._state.paths import MISSING, Slot
from hopcompat._state.snapshot import Change, Snapshot
from hopcompat._state.types import Type, Widening
from hopcompat._trace import data_branches, side_effects
from hopcompat._trace.data_branches import Answer, BranchPath, JoinAlias, Unanswered
from hopcompat._trace.numbers import named
from hopcompat._trace.outlining import Region
from hopcompat._trace.randomness.generator import Effect, first_seed
from hopcompat._trace.session import Session, current_session

T = TypeVar("T")
Stage = Callable[[Call, dict[int, str]], tuple[Program, Arguments]]

MOST_PATHS = 64


def joined(stage: Stage, function: Callable[[], T], region: Region | None) -> T:
    """`function()`, which is an outlined region or a whole body. Outside a trace it runs as it is."""
    is_traced = current_session() is not None and data_branches.current() is not None
    return _Join(function, region, stage).run() if is_traced else function()


@dataclass
class _Returns:
    answers: tuple[Answer, ...]
    value: Tree
    changes: list[Change]


@dataclass
class _Raises:
    error: Exception


@dataclass
class _Question:
    probe: tuple[Program, Arguments]  # gives the condition
    yes: _Outcome
    no: _Outcome


_Outcome = _Returns | _Question


class _Join:
    def __init__(self, function: Callable[[], Tree], region: Region | None, stage: Stage) -> None:
        session, outlines = current_session(), data_branches.current()
        assert session is not None and outlines is not None
        self._function, self._region, self._stage, self._session, self._outlines = (
            function,
            region,
            stage,
            session,
            outlines,
        )
        self._closure = Snapshot([function])
        self._grad_mode = torch.is_grad_enabled()
        self._line = ""  # of the first question
        self._paths = 0
        self._seed: Tensor | None = None  # Every run must draw the numbers that the conditions were computed from.
        self._random_device: torch.device | None = None  # of a condition that comes after a draw
        self._steers = False
        self._any_sizes = False  # whether the sides may leave tensors of different sizes

    def run(self) -> Tree:
        with self._closure.watching():
            return self._run()

    def _run(self) -> Tree:
        outcome = self._explore(())
        if isinstance(outcome, _Question) and self._random_device is not None:
            if self._steers:
                fail(TraceError, "A condition is random, and its `if` seeds the generator. Seed it before.", self._line)
            self._seed, self._paths = first_seed(Effect(advances=True), self._random_device), 0
            outcome = self._explore(())
        if isinstance(outcome, _Raises):
            raise outcome.error
        if isinstance(outcome, _Returns):
            return self._follow(outcome.answers)
        # Under `no_grad`, `a if c else b` is still `a` itself, with its gradient.
        with torch.set_grad_enabled(self._grad_mode or self._session.has_grad):
            return self._branch(outcome)

    def _follow(self, answers: Sequence[Answer]) -> Tree:
        session = current_session()
        assert session is not None
        before, session.path = session.path, BranchPath(id(sys._getframe()), iter(answers), self._region)
        try:
            with contextlib.nullcontext() if self._seed is None else _seeded(session, self._seed):
                return self._function()
        finally:
            session.path = before

    # Finding the paths

    def _explore(self, answers: tuple[Answer, ...]) -> _Outcome | _Raises:
        probe, found = self._try(answers)
        if not isinstance(found, Unanswered):
            return found
        self._line = self._line or found.line
        self._paths += 1
        if self._paths >= MOST_PATHS:
            fail(
                TraceError,
                f"The tensors that decide here and at {self._line} make more than {MOST_PATHS} paths that do not "
                "join.\nWrite a `while` on a tensor as `hopcompat.while_loop`. Let the sides of an `if` leave tensors "
                "of one type, or numbers, in the variables that are read later.",
                found.line,
            )
        yes, no = (self._explore((*answers, Answer(value))) for value in (True, False))
        if isinstance(yes, _Raises) and isinstance(no, _Raises):
            return yes if str(yes.error) == str(no.error) else _Raises(_either(yes.error, no.error))
        if isinstance(yes, _Raises):
            return _checked(no, len(answers), self._failure(yes.error))  # type: ignore[arg-type]
        if isinstance(no, _Raises):
            return _checked(yes, len(answers), self._failure(no.error))
        return _Question(probe, yes, no)

    def _try(self, answers: tuple[Answer, ...]) -> tuple[tuple[Program, Arguments], Unanswered | _Returns | _Raises]:
        found: list[Unanswered | _Returns | _Raises] = []

        def probe(carry: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], Tree]:
            session = current_session()
            assert session is not None
            try:
                with data_branches.doubting():
                    value = self._follow(answers)
                found.append(_Returns(answers, value, self._closure.restore()))
            except Unanswered as asked:
                found.append(asked.with_traceback(None))
                self._random_device = asked.condition.device if session.draws else self._random_device
                return carry, asked.condition.detach()
            except HopCompatError:
                raise
            except Exception as error:
                found.append(_Raises(error))
            finally:
                self._closure.restore()
                self._steers |= session.generator.is_steered
            return carry, None

        call = Call("probe", "if", [probe], index=torch.zeros((), dtype=torch.int64))
        try:
            with _context.setting(observers=()):
                return self._stage(call, self._closure.names), found[-1]
        finally:
            found.clear()  # An exception's frames lead back to this list, and on to the caller's tensors.

    def _failure(self, error: Exception) -> Failure:
        if self._region is not None and self._outlines.is_caught():
            self._outlines.give_up(self._region)
        error.__traceback__ = None  # Its frames hold it, and the caller's tensors.
        return Failure(str(error.args[0]) if len(error.args) == 1 else str(error), type(error))

    # Joining them

    def _branch(self, question: _Question) -> Tree:
        paths = list(_paths(question))
        slots = list({c.slot.place: c.slot for path in paths for c in path.changes if c.slot is not None}.values())
        if lost := [change for path in paths for change in path.changes if change.slot is None]:
            self._cannot_join(StateError, side_effects.problem(lost[0]))
        types = {slot: self._joined([_left_in(slot, path) for path in paths]) for slot in slots}
        needed = [joined for slot, joined in types.items() if not self._is_dead_after(slot)]
        if self._session.scope.varying.is_allowed and None in (*needed, self._joined([path.value for path in paths])):
            self._any_sizes = True
            live = [slot for slot in slots if not self._is_dead_after(slot)]
            types |= {slot: self._joined([_left_in(slot, path) for path in paths]) for slot in live}
        if (result := self._joined([path.value for path in paths])) is None:
            listing = "".join(f"  {text}\n" for text in dict.fromkeys(sketch(path.value) for path in paths))
            self._cannot_join(CarryError, f"The sides of an `if` on a tensor return different things.\n{listing}{_FIX}")
        for slot in [slot for slot, joined in types.items() if joined is None and not self._is_dead_after(slot)]:
            listing = "".join(f"  {text}\n" for text in dict.fromkeys(sketch(_left_in(slot, path)) for path in paths))
            self._cannot_join(StateError, f"The sides of an `if` on a tensor differ in `{slot.name}`.\n{listing}{_FIX}")
        kept = {slot: joined for slot, joined in types.items() if joined is not None}
        if self._region is not None and (len(kept) < len(types) or any(f.kinds for f in (result, *kept.values()))):
            self._outlines.doubts.append(self._region)

        with torch.set_grad_enabled(self._grad_mode):
            index = _index(question, paths, self._stage)
        shared: list[tuple[int, int | Tensor]] = []
        sides = [functools.partial(self._side, path, result, kept, index.device, shared) for path in paths]
        try:
            staged = self._stage(Call("branch", "if", sides, index=index, line=self._line), self._closure.names)
        except CarryError as error:
            if not self._any_sizes:
                raise
            self._cannot_join(CarryError, f"The sides of an `if` on a tensor give different sizes.\n{error}")
        _, tensors = execute(*staged)
        for position, other in shared:
            other = tensors[other] if isinstance(other, int) else self._session.lift(other)
            self._session.join_aliases.append(
                JoinAlias(tensors[position], other, self._region, self._session.history.clock)
            )
        rest = iter(tensors)
        value = result.form.build(rest, named("the result"))
        for slot, joined in types.items():
            slot.set(MISSING if joined is None else joined.form.build(rest, named(slot.name)))
        return value

    def _side(
        self,
        path: _Returns,
        result: Type,
        types: dict[Slot, Type],
        device: torch.device,
        shared: list[tuple[int, int | Tensor]],
        carry: list[Tensor],
        _: list[Tensor],
    ) -> tuple[list[Tensor], Tree]:
        """`shared` gains the position of each result that is no tensor of its own, with what it shares memory with."""
        try:
            with torch.set_grad_enabled(self._grad_mode):
                values = [self._follow(path.answers), *(slot.get() for slot in types)]
        finally:
            self._closure.restore()
        parts = [
            joined.tensors(value, device, Widening.FLOAT) for joined, value in zip([result, *types.values()], values)
        ]
        if any(part is None for part in parts):
            fail(TraceError, "The body does something else each time that it is traced.", self._line)
        tensors = [tensor for part in parts for tensor in part or ()]
        session = current_session()
        assert session is not None
        shared += join_aliases.shared(session, tensors)
        return carry, tensors

    def _joined(self, values: list[Tree]) -> Type | None:
        any_sizes = self._any_sizes
        joined: Type | None = Type.of(values[0], is_leaf=None if self._region is None else self._is_shared)
        for value in values[1:]:
            joined = None if joined is None else joined.admitting(value, widening=Widening.FLOAT, any_sizes=any_sizes)
        return joined

    def _is_shared(self, value: object) -> bool:
        """A copy of a container that was there before would not follow later changes to it."""
        return id(value) in self._closure.names and not isinstance(value, tuple)

    def _is_dead_after(self, slot: Slot) -> bool:
        """Most such variables are never read again. One that is raises, and the region then grows."""
        cells = getattr(self._function, "__closure__", None) or ()
        is_own = isinstance(slot.holder, CellType) and any(slot.holder is cell for cell in cells)
        return self._region is not None and is_own and slot.name in self._region.dead_after

    def _cannot_join(self, kind: type[HopCompatError], message: str) -> NoReturn:
        if self._region is not None:
            self._outlines.give_up(self._region)
        fail(kind, message, self._line, Peel.TRACED)


_FIX = "They must agree in structure, shape, dtype and device. Cast, pad or reshape one to match the other."


def _left_in(slot: Slot, path: _Returns) -> object:
    changes = (change for change in path.changes if change.slot is not None and change.slot.place == slot.place)
    return next((change.after for change in changes), slot.get())


def _paths(outcome: _Outcome) -> Iterator[_Returns]:
    if isinstance(outcome, _Returns):
        yield outcome
    else:
        yield from _paths(outcome.yes)
        yield from _paths(outcome.no)


def _checked(outcome: _Outcome, position: int, failure: Failure) -> _Outcome:
    """`outcome`, all of whose paths check that their answer at `position` is the true one."""
    for path in _paths(outcome):
        checked = path.answers[position]._replace(otherwise=failure)
        path.answers = (*path.answers[:position], checked, *path.answers[position + 1 :])
    return outcome


def _either(first: Exception, second: Exception) -> Exception:
    first.args = (f"{first}\nor: {second}",)
    return first


def _index(outcome: _Outcome, paths: list[_Returns], stage: Stage, device: torch.device | None = None) -> Tensor:
    """Of the path to take. A condition is computed only after the answers that lead to it."""
    if isinstance(outcome, _Returns):
        return torch.full((), next(i for i, path in enumerate(paths) if path is outcome), device=device)
    condition = execute(*outcome.probe)[1]
    device = device or condition.device

    def side(following: _Outcome) -> Function:
        return lambda carry, _: (carry, _index(following, paths, stage, device))

    if isinstance(outcome.yes, _Returns) and isinstance(outcome.no, _Returns):
        return _index(outcome.no, paths, stage, device) - condition.to(device, torch.int64)
    return execute(*stage(Call("probe", "if", [side(outcome.no), side(outcome.yes)], index=condition.long()), {}))[1]


@contextlib.contextmanager
def _seeded(session: Session, seed: Tensor) -> Iterator[None]:
    states = {stream: session.generator.get_state(stream) for stream in ("cpu", "cuda")}
    for stream in states:
        session.generator.manual_seed(stream, seed)
    try:
        yield
    finally:
        for stream, state in states.items():
            session.generator.set_state(stream, state)
