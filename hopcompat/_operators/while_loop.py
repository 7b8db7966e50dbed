"""Loops whose trip count depends on the data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast, overload

import torch
from torch import Tensor
from typing_extensions import TypeVarTuple, Unpack

from hopcompat import _compat, _context, _trees
from hopcompat._assertions import ensure
from hopcompat._call import Call, Paused, Peeled, References, Request, Tree
from hopcompat._errors import (
    ArgumentError,
    HopCompatError,
    Peel,
    StateError,
    StepLimitError,
    describe,
    fail,
)
from hopcompat._operators import values
from hopcompat._operators.branches import cond
from hopcompat._operators.carry import Carry
from hopcompat._operators.matching import matcher
from hopcompat._operators.mutation_check import Start, refuse_broadcast
from hopcompat._operators.peeling import Peeling
from hopcompat._operators.routing import device_of, differs_by_lane, lower, lowers, operator

Carries = TypeVarTuple("Carries")


@overload
def while_loop(
    cond_fn: Callable[[Unpack[Carries]], Tensor | bool],
    body_fn: Callable[[Unpack[Carries]], tuple[Unpack[Carries]]],
    carried_inputs: tuple[Unpack[Carries]],
    *,
    max_steps: int | None = None,
    checkpoints: int | None = None,
) -> tuple[Unpack[Carries]]: ...
@overload
def while_loop(
    cond_fn: Callable[..., Tensor | bool],
    body_fn: Callable[..., Tree],
    carried_inputs: Sequence[Tree],
    *,
    max_steps: int | None = None,
    checkpoints: int | None = None,
) -> tuple[Tree, ...]: ...
@operator
def while_loop(
    cond_fn: Callable[..., Tensor | bool],
    body_fn: Callable[..., Tree],
    carried_inputs: Sequence[Tree],
    *,
    max_steps: int | None = None,
    checkpoints: int | None = None,
) -> tuple[Tree, ...]:
    """Run `body_fn` while `cond_fn` holds::

        carry = carried_inputs
        while cond_fn(*carry):
            carry = body_fn(*carry)
        return tuple(carry)

    Both functions may close over modules and tensors, and write to them.

    Args:
        cond_fn: Returns one boolean.
        body_fn: Returns the carries, with their structure, dtypes and devices. A single one may be bare.
        carried_inputs: A tuple of pytrees of tensors and numbers. Numbers become 0-d tensors.
        max_steps: It is an error if `cond_fn` still holds after this many trips. It costs one host sync a loop.
        checkpoints: Keep at most this many states for backward, the initial one included, and recompute the others.
    """
    values.check_callable(cond_fn, "cond_fn")
    values.check_callable(body_fn, "body_fn")
    values.check_count(max_steps, "max_steps", 0)
    values.check_count(checkpoints, "checkpoints", 1)
    if not isinstance(carried_inputs, (tuple, list)):
        fail(
            ArgumentError,
            f"`carried_inputs` must be a tuple, but it is a {describe(carried_inputs)}. Write `(x,)` for one carry.",
        )
    device = device_of(carried_inputs, [cond_fn, body_fn])
    defaults = [f"carried_inputs[{position}]" for position in range(len(carried_inputs))]
    carry = Carry(carried_inputs, device, "body_fn", lambda: values.parameter_names(body_fn, defaults), None, True)
    return While("while_loop", cond_fn, body_fn, body_fn, carry, device, Peeling(), max_steps, checkpoints).run()


@dataclass
class While:
    label: str
    cond_fn: Callable[..., object]
    body_fn: Callable[..., Tree]
    users_fn: Callable[..., Tree]  # what `body_fn` is made from
    carry: Carry
    device: torch.device
    peeling: Peeling
    max_steps: int | None = None
    checkpoints: int | None = None
    done: int = 0  # the trips so far
    answer: Tensor | None = None  # that of the next test, if Python has made it and cannot branch on it
    references: Callable[[], References] | None = None  # if the carries are the variables of a Python loop
    paused: int = 0  # after how many trips the stretch before this one has
    most_trips: int | torch.SymInt | None = None  # a bound that the test itself enforces
    made: Tensor | None = None  # how many trips have followed those that are `done`, in stretches that paused
    holdings: tuple[object, ...] | None = None  # all that the functions hold, so that a guard need not look into them

    def run(self) -> tuple[Tree, ...]:
        loop = self
        while isinstance(outcome := loop.stretch(), While):
            loop = outcome
        return outcome

    def stretch(self) -> tuple[Tree, ...] | While:
        """The final carries. A loop whose carries grow may pause, and the result is then its rest."""
        if self.answer is None and not lowers(self.device, self.checkpoints):
            return self._in_python()
        if torch.compiler.is_dynamo_compiling():
            return self._finished(lower(self._request())[0])
        try:
            final, test = lower(self._request())
        except HopCompatError as error:
            if self.answer is not None or not self.peeling.may_run(error):
                raise
            return self._after_run()
        if isinstance(test, Paused):
            answer = None if test.may_test_again else torch.ones((), dtype=torch.bool, device=self.device)
            carry, made = self.carry.following(self.carry.pack(final[self._extra :])), final[self._extra - 1]
            return replace(self, carry=carry, answer=answer, paused=test.trips, made=made if self._extra > 1 else None)
        if not isinstance(test, Peeled):
            return self._finished(final)
        with self.peeling.after(test):
            return self._after_test(test)

    @property
    def _limit(self) -> int | None:
        cut = _context.switches.most_trips
        return self.max_steps if cut is None else cut

    @property
    def _extra(self) -> int:
        """How many carries are ours. The first says whether to go on. With a limit, the test's answer and the count."""
        return 1 if self._limit is None else 3

    def _request(self) -> Request:
        """The loop is rotated: a trip is the body and then the test, so that the test may write state too."""
        cond_fn, body_fn, carry, device = self.cond_fn, self.body_fn, self.carry, self.device
        limit, extra, done, answer = self._limit, self._extra, self.done, self.answer

        def is_allowed(count: Tensor) -> Tensor:
            return count < cast(int, limit) - done

        def test(tensors: list[Tensor], trips: int) -> Tensor:
            wanted = cond_fn(*carry.pack(tensors)) if trips or answer is None else answer
            return _predicate(wanted, device).reshape(()).to(device)

        def decide(control: list[Tensor], tensors: list[Tensor], trips: int) -> tuple[list[Tensor], None]:
            wanted = test(tensors, trips)
            if limit is None:
                return [wanted, *tensors], None
            count = control[2] + trips
            return [wanted & is_allowed(count), wanted.clone(), count, *tensors], None

        def first(state: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], None]:
            return decide(state[:extra], state[extra:], 0)

        def trip(state: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], None]:
            return decide(state[:extra], carry.unpack(_as_tuple(body_fn(*carry.pack(state[extra:])), carry)), 1)

        def first_alone(state: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], Tree]:
            return state, (test(state[extra:], 0), state[extra:])

        dtypes = (torch.bool, torch.bool, torch.int64)[:extra]
        control = [torch.zeros((), dtype=dtype, device=device) for dtype in dtypes]
        control[2:] = control[2:] if self.made is None else [self.made]

        def build() -> Call:
            references = None if self.references is None else self.references()
            return Call(
                "while",
                self.label,
                [trip, first],
                control + carry.tensors,
                checkpoints=self.checkpoints,
                carry_names=["(predicate)", "(wanted)", "(trips)"][:extra] + carry.names(),
                first_trip=first_alone if self.peeling.allow_another else None,
                met=self.peeling.met,
                most_trips=self.most_trips if limit is None else limit - done,
                references=references and references._replace(uses=(*[None] * extra, *references.uses)),
            )

        given = (self.label, cond_fn, body_fn, tuple(control), carry.given, is_allowed, self.checkpoints, answer)
        if self.holdings is not None and limit is None:
            return Request(self.users_fn, (*self.holdings, *control, *carry.tensors), build)
        return Request(self.users_fn, given, build)

    def _finished(self, final: list[Tensor]) -> tuple[Tree, ...]:
        if self.max_steps is not None and _context.switches.most_trips is None:
            ensure(~final[1], _step_limit(self.max_steps), StepLimitError)
        return self.carry.pack(final[self._extra :])

    def _in_python(self) -> tuple[Tree, ...]:
        cond_fn, body_fn, carry, device = self.cond_fn, self.body_fn, self.carry, self.device
        cut, start = _context.switches.most_trips, Start(carry.tensors, self._request)
        parts = carry.pack(start.copies)
        trips, matches = self.done, matcher(parts)
        while not differs_by_lane(wanted := _predicate(cond_fn(*parts), device)):
            if not wanted or trips == cut:
                return parts
            if trips == self.max_steps and cut is None:
                fail(StepLimitError, _step_limit(trips))
            parts, trips = _as_tuple(body_fn(*parts), carry), trips + 1
            if trips == 1:
                start.check()
            if not matches(parts, []):
                if carry.is_widened_by(parts):
                    refuse_broadcast(replace(self, carry=carry)._request())
                carry = carry.following(parts)
                parts, matches = carry.pack(carry.tensors), matcher(carry.initial)
        return replace(self, carry=carry.following(parts), done=trips, answer=wanted).run()

    # A first trip that changes a type

    def _goes_on(self, wanted: Tensor) -> Tensor | bool:
        if self.done != self._limit:
            return wanted
        if _context.switches.most_trips is None:
            ensure(~wanted, _step_limit(self.done), StepLimitError)
        return False

    def _after_run(self) -> tuple[Tree, ...]:
        parts = self.carry.pack([tensor.clone() for tensor in self.carry.tensors])
        if not self._goes_on(_predicate(self.cond_fn(*parts), self.device)):
            return parts
        return self._rest(_as_tuple(self.body_fn(*parts), self.carry), self.peeling.after_run())

    def _rest(self, parts: tuple[Tree, ...], peeling: Peeling) -> tuple[Tree, ...]:
        carry = self.carry.following(parts)
        with _context.setting(trips_before=self.done + 1):
            return replace(self, carry=carry, peeling=peeling, done=self.done + 1, answer=None).run()

    def _after_test(self, test: Peeled) -> tuple[Tree, ...]:
        """Only the first test has run. Where its answer is not known yet, both outcomes must have one type."""
        wanted, tensors = self._goes_on(test.result[0]), list(test.result[1])
        if wanted is False or _compat.runs_for_real():
            return self._from_first_trip(tensors, test.cause) if wanted else self.carry.pack(tensors)
        outcome, carry = replace(self), self.carry

        def taken(*_: object) -> tuple[Tree, ...]:
            final = self._from_first_trip(tensors, test.cause)
            outcome.carry = Carry(final, self.device, "body_fn", list)
            return final

        def promoted(*_: object) -> tuple[Tree, ...]:
            return carry.pack([t.to(like.dtype).expand(like.shape) for t, like in zip(tensors, outcome.carry.tensors)])

        try:
            # As operands, the functions are searched for what they change.
            return cond(wanted, taken, promoted, (self.cond_fn, self.body_fn))
        except StateError as error:
            if error.peel is not Peel.TRACED:
                raise
        ensure(cast(Tensor, wanted), f"{self.label} made no trip, but its state needs one. {test.cause}")
        return self._from_first_trip(tensors, test.cause)

    def _from_first_trip(self, tensors: list[Tensor], cause: str) -> tuple[Tree, ...]:
        body_fn, carry = self.body_fn, self.carry

        def trip(state: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], Tree]:
            return state, carry.returned(_as_tuple(body_fn(*carry.pack(state)), carry))

        def build() -> Call:
            met = self.peeling.met
            return Call("trip", self.label, [trip], tensors, carry_names=carry.names(), met=met, cause=cause)

        try:
            _, first = lower(Request(self.users_fn, ("trip", body_fn, carry.given[0], tuple(tensors)), build))
        except HopCompatError as error:
            if not self.peeling.may_run(error):
                raise
            return self._rest(trip([tensor.clone() for tensor in tensors], [])[1], self.peeling.after_run())
        with self.peeling.after(first) as peeling:
            return self._rest(first.result, peeling)


def _predicate(answer: object, device: torch.device) -> Tensor:
    return values.predicate(answer, device, "The result of cond_fn")


def _as_tuple(result: Tree, carry: Carry) -> tuple[Tree, ...]:
    if not isinstance(result, (tuple, list)):
        return () if result is None and not carry.initial else (result,)
    if len(carry.initial) == 1 and isinstance(carry.initial[0], (tuple, list)):
        # The one carry is itself a sequence: bare, or wrapped in a tuple?
        wrapped = len(result) == 1 and _trees.flatten(result[0])[1] == _trees.flatten(carry.initial[0])[1]
        return tuple(result) if wrapped else (result,)
    return tuple(result)


def _step_limit(max_steps: int) -> str:
    fix = "Raise max_steps, or make the loop end sooner."
    return f"while_loop reached max_steps={max_steps} and cond_fn is still true. {fix}"
