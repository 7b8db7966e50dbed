"""Traces the `backward` and `jvp` of each custom `Function` in a body on their own, for its marked graph."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._compat.transforms import raises_in_backward
from hopcompat._errors import GradientError, located, user_line
from hopcompat._ir.marks import Refused
from hopcompat._ir.notes import Applied, Mark, Method, Pin
from hopcompat._ir.records import Spec, is_inexact
from hopcompat._trace.gradients.backward_state import Writes
from hopcompat._trace.session import Session
from hopcompat._trace.variables import Role, Variable

# A method may apply its own `Function` again, so each order needs the next one's methods.
_MOST_ORDERS = 4


def applied(session: Session, function: Any, args: Sequence[Any], apply: Callable[[Any], Any]) -> Any:
    """`apply(function)`, which runs it on `args`."""
    marks = session.marks
    if marks.is_paused or session.internal or marks.functions or _compat.in_func_transform():
        return apply(function)
    given = [i for i, arg in enumerate(args) if isinstance(arg, Tensor) and is_inexact(arg)]
    pins = [marks.pin(args[i]) for i in given]
    contexts: list[tuple[Any, Any]] = []
    has_jvp = function.jvp is not torch.autograd.Function.jvp and (marks.is_transformed or marks.order > 0)
    marks.functions += 1
    try:
        result = apply(_showing_context(function, contexts.append) if has_jvp else function)
    finally:
        marks.functions -= 1
    results = list(result) if isinstance(result, tuple) else [result]
    made = [i for i, value in enumerate(results) if isinstance(value, Tensor) and is_inexact(value)]
    made = [i for i in made if results[i].grad_fn is not None] or made
    if not given or not made:
        return result
    for i in made:
        marks.settle(results[i])
    call = _Call(
        session, function.__name__, _Side.of(args, given), _Side.of(results, made), pins, marks.order + 1, user_line()
    )
    event = Applied([marks.node(results[i]) for i in made], pins, call.refusal("has no `jvp`. Give it one"))
    marks.notes.add(event)
    if has_jvp:
        event.jvp = call.jvp(*contexts[0])
    if (context := results[made[0]].grad_fn) is not None:
        marks.pending.append(lambda: setattr(event, "backward", call.backward(context)))
    return result


def trace_backwards(session: Session, state: Sequence[Variable]) -> None:
    """Once the body has returned, since a `backward` may write to what it saved.

    `state` is what the body's backward is known to write. Any method may read it, and marks cannot hold it.
    """
    if not session.marks.pending:
        return
    writes = Writes(session)
    while session.marks.pending:
        session.marks.pending.pop(0)()
    if written := [*state, *writes.take()]:
        refusal = located(
            GradientError,
            f"A `Function` writes to `{written[0].name}` in its backward. A lowered body does that in a plain "
            "`backward()`, and not with `create_graph` or under a transform.\nUse plain eager mode for those.",
        )
        for event in [event for events in session.marks.notes.events.values() for event in events]:
            if isinstance(event, Applied) and event.backward is not None:
                event.backward = refusal


def _showing_context(function: Any, show: Callable[[tuple[Any, Any]], None]) -> Any:
    """A subclass that shows its `ctx`, and what that saved for `jvp`. Torch forgets both unless there is a tangent."""
    name = "forward" if function.setup_context is torch.autograd.Function.setup_context else "setup_context"

    def method(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        result = getattr(function, name)(ctx, *args, **kwargs)
        show((ctx, ctx.saved_for_forward))
        return result

    return type(function)(function.__name__, (function,), {name: staticmethod(method)})


@dataclass
class _Side:
    """A call's arguments or its results."""

    specs: list[Spec | None]
    differentiable: dict[int, Spec]

    @classmethod
    def of(cls, values: Sequence[object], differentiable: list[int]) -> _Side:
        specs = {i: Spec.of(value) for i, value in enumerate(values) if isinstance(value, Tensor)}
        return cls([specs.get(i) for i in range(len(values))], {i: specs[i] for i in differentiable})


@dataclass
class _Call:
    session: Session
    name: str
    arguments: _Side
    results: _Side
    inputs: list[Pin]
    order: int
    line: str

    def refusal(self, why: str) -> Exception:
        return located(GradientError, f"The `Function` `{self.name}` {why}.", self.line)

    def backward(self, ctx: Any) -> Method | Exception:
        if self.session.marks.is_disturbed:
            return self.refusal("is in a body whose backward writes to what forward made. Write to a `.clone()`")
        return self._trace(ctx.apply, self.results, self.arguments)

    def jvp(self, ctx: Any, saved: tuple[Tensor, ...] | None) -> Method | Exception:
        ctx.saved_for_forward = saved or ()
        try:
            return self._trace(ctx.apply_jvp, self.arguments, self.results)
        finally:
            ctx.saved_for_forward = None

    def _trace(self, method: Callable[..., Any], takes: _Side, gives: _Side) -> Method | Exception:
        if self.order > _MOST_ORDERS:
            return self.refusal(f"can be differentiated {_MOST_ORDERS} times in a lowered body. Use plain eager mode")
        session = self.session
        seeds = {i: Variable(Role.CARRY, "seed", like, requires_grad=True) for i, like in takes.differentiable.items()}
        given = [
            session.stand_in(seeds[i]) if i in seeds else like and like.zeros() for i, like in enumerate(takes.specs)
        ]
        nodes = [session.stand_ins.pop(seed).node for seed in seeds.values()]
        try:
            with self._apart():
                found = method(*given)
                found = found if isinstance(found, tuple) else (found,)
                return Method(nodes, [self._result(found[i], like, given) for i, like in gives.differentiable.items()])
        except Exception as error:  # As in a Python loop, only the derivative that needs the method raises this.
            return copy.copy(error)  # Its traceback would keep this call's objects in the program.

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        session = self.session
        before = session.refusal, session.marks.order
        session.marks.order = self.order
        try:
            with torch.enable_grad(), session.marks.every_mode():
                yield
        finally:
            session.refusal, session.marks.order = before

    def _result(self, value: Tensor | None, like: Spec, given: list[Tensor | None]) -> Pin | None:
        if value is None:
            return None
        marks = self.session.marks
        if raises_in_backward(value):
            message = f"The backward of `{self.name}` is `once_differentiable`, and so has no derivative of its own."
            sources = [marks.node(seed) for seed in given if seed is not None]
            marks.notes.add(Mark(Refused(message, self.line), marks.node(value), [*sources, *self.inputs]))
        value = value.real if value.is_complex() and not like.dtype.is_complex else value
        return marks.pin(value.sum_to_size(like.shape).to(like.device, like.dtype))
