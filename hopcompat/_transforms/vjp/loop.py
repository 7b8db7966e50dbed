"""A loop's backward. Each trip is recomputed from the carries that went into it, then differentiated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import guard_or_false

from hopcompat._backends import run
from hopcompat._ir.cotangents import absent
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.passes import carries_feeding, extract, reads, select
from hopcompat._ir.records import Count, Loop, counter_device, inputs, outputs, row, spec
from hopcompat._transforms import build
from hopcompat._transforms.build import Tensors
from hopcompat._transforms.vjp import schedule
from hopcompat._transforms.vjp.presence import without_cotangents
from hopcompat._transforms.vjp.residuals import Residuals, residuals

Gradients = list[Tensor | None]
Evaluate = Callable[[Graph, Gradients], list[Any]]

_evaluate: Evaluate = partial(evaluate, run=run)
_SEGMENTS = (64, 16)  # trips
_MOST_SEGMENT_BYTES = 2**22  # for all the states in one


class Pullback:
    """One trip backward, for the cotangents that were given. Its carry is their values, then the constants' sums."""

    def __init__(self, loop: Loop, vjp: Graph, cotangents: Sequence[Tensor | None], call: Evaluate = _evaluate) -> None:
        """`vjp` may take saved values between the step's inputs and the cotangents. `call` runs it."""
        self._loop, self._cotangents, self._call = loop, cotangents, call
        self._specs = [spec(node) for node in inputs(loop.step)]
        live = {i for i, cotangent in enumerate(cotangents) if cotangent is not None}
        while True:
            self._vjp = without_cotangents(vjp, len(inputs(vjp)) - len(cotangents), live)
            nonzero = [i for i, node in enumerate(outputs(self._vjp)) if node is not None]
            if live.issuperset(i for i in nonzero if i < loop.carries):
                break
            live.update(i for i in nonzero if i < loop.carries)
        self._carries = sorted(i for i in live if i < loop.carries)
        self._xs = [i for i in nonzero if loop.carries <= i < loop.carries + loop.xs]
        self._constants = [i for i in nonzero if i >= loop.carries + loop.xs]

    def start(self) -> Tensors:
        given = [(self._cotangents[i], self._specs[i]) for i in self._carries]
        sums = [absent(self._specs[i].zeros()) for i in self._constants]
        return [absent(like.zeros()) if cotangent is None else cotangent for cotangent, like in given] + sums

    def __call__(self, carry: Tensors, arguments: Sequence[Tensor | None], trip: Tensor) -> Tensors:
        """The next carry, then this trip's gradients for `xs`."""
        cotangents: Gradients = [None] * self._loop.carries
        for i, cotangent in zip(self._carries, carry):
            cotangents[i] = cotangent
        cotangents += [None if ys is None else row(ys, trip) for ys in self._cotangents[self._loop.carries :]]
        found = self._call(self._vjp, [*arguments, *cotangents])
        flowing = [absent(self._specs[i].zeros()) if found[i] is None else found[i] for i in self._carries]
        sums = [total + found[i] for i, total in zip(self._constants, carry[len(self._carries) :])]
        return flowing + sums + [found[i] for i in self._xs]

    def finish(self, results: Tensors) -> Gradients:
        gradients: Gradients = [None] * len(self._specs)
        for i, result in zip(self._carries + self._constants + self._xs, results, strict=True):
            gradients[i] = result.flip(0) if i in self._xs else result
        return gradients


def _arguments(loop: Loop, operands: Sequence[Any], state: dict[int, Tensor], trip: Tensor) -> list[Any]:
    """The step's inputs at `trip`, with None for those that were not kept."""
    end = loop.carries + loop.xs
    xs = [None if x is None else row(x, trip) for x in operands[loop.carries : end]]
    return [*map(state.get, range(loop.carries)), *xs, *operands[end:]]


def _countdown(loop: Loop, length: Count) -> Tensor:
    """On an `arange` that counts down from a symbol, `torch.compile` can recurse without end (2.11, 2.13)."""
    return torch.ops.aten.arange(length, device=counter_device([*map(spec, inputs(loop.step))])).flip(0)


def _bytes(loop: Loop, carries: list[int]) -> int:
    return sum(spec(inputs(loop.step)[i]).nbytes for i in carries)


class Stacked:
    """For a known length: keep, for every trip, the carries that backward reads, and with `products` what is costly."""

    def __init__(self, loop: Loop, vjp: Graph, products: bool) -> None:
        self._loop = loop
        chosen = residuals(loop, vjp) if products else Residuals(loop.step, [], [], vjp)
        self._step, self._values, self._following, self._vjp = chosen
        read = {i for i in reads(self._vjp) if i < len(inputs(loop.step))}
        self.kept = [i for i in range(loop.carries) if i in read or i in self._following]
        self.operands_read = {i for i in read if i >= loop.carries}

    def saved_bytes(self, length: int) -> int:
        each_trip = _bytes(self._loop, self.kept) + sum(spec(node).nbytes for node in self._values)
        return length * each_trip + _bytes(self._loop, self._following)

    def forward(self, operands: Sequence[Tensor]) -> tuple[Tensors, Tensors]:
        loop, arguments, results = self._loop, inputs(self._step), outputs(self._step)
        step = extract(self._step, arguments, results + [arguments[i] for i in self.kept] + self._values)
        values = run(Loop(step, loop.carries, loop.xs, loop.unroll), operands)
        return values[: len(results)], [values[i].clone() for i in self._following] + values[len(results) :]

    def backward(self, operands: Sequence[Any], saved: Tensors, cotangents: Gradients, length: Count) -> Gradients:
        pullback, count = Pullback(self._loop, self._vjp, cotangents), len(self._following)

        def step(carry: Tensors, x: Tensors) -> Tensors:
            rows = [row(stack, x[0]) for stack in saved[count:]]
            state = dict(zip(self.kept, rows))
            arguments = _arguments(self._loop, operands, state, x[0]) + rows[len(self.kept) :] + carry[:count]
            return [state[i] for i in self._following] + pullback(carry[count:], arguments, x[0])

        trips = _countdown(self._loop, length)
        results = build.scan(step, saved[:count] + pullback.start(), [trips], self._loop.unroll)
        return pullback.finish(results[count:])


class Checkpointed:
    """Keep at most `slots` states, and run the trips between them again."""

    def __init__(self, loop: Loop, vjp: Graph, slots: int, *, in_segments: bool = False) -> None:
        """With `in_segments`, a while loop whose state is small is reversed a segment of trips at a time."""
        self._loop, self._vjp, self.slots = loop, vjp, slots
        read = reads(vjp)
        self.kept = carries_feeding(loop, [i for i in read if i < loop.carries])
        self._advance = select(loop.step, range(len(inputs(loop.step))), self.kept)
        self.operands_read = {i for i in read | reads(self._advance) if i >= loop.carries}
        lengths = _SEGMENTS if in_segments and self.kept and not loop.xs else ()
        self._segment = next(
            (n for n in lengths if guard_or_false(n * _bytes(loop, self.kept) <= _MOST_SEGMENT_BYTES)), 1
        )

    def saved_bytes(self, length: int) -> int:
        return self.slots * _bytes(self._loop, self.kept)

    def forward(self, operands: Sequence[Tensor]) -> tuple[Tensors, Tensors]:
        loop, n = self._loop, self._loop.carries
        carry, xs, constants = list(operands[:n]), list(operands[n : n + loop.xs]), operands[n + loop.xs :]
        zero = torch.zeros((), dtype=torch.int64, device=counter_device(operands))
        length = zero.new_full((), xs[0].shape[0] if xs else 0)
        stacks = [carry[i].new_zeros((self.slots, *carry[i].shape)) for i in self.kept]
        books = [zero, zero.new_full((self.slots,), -1), zero.new_zeros(self.slots), zero]

        def step(state: Tensors, x: Tensors) -> Tensors:
            (trip, at, levels, pending), stacks = state[n : n + 4], state[n + 4 :]
            if xs:
                save, slot, pending = schedule.binomial_forward(trip, length, at, pending)
            else:
                save, slot, levels, pending = schedule.online_forward(trip, at, levels, pending)
            stacks = [schedule.put(stack, save, slot, state[i]) for i, stack in zip(self.kept, stacks)]
            results = evaluate(loop.step, [*state[:n], *x, *constants], run)
            return [*results[:n], trip + 1, schedule.put(at, save, slot, trip), levels, pending, *stacks, *results[n:]]

        start = carry + books + stacks
        if xs:
            values = build.scan(step, start, xs, checkpoints=self.slots)
        else:
            values = build.while_loop(lambda state: state[0], lambda state: step(state, []), start, self.slots)
        return values[:n] + values[len(start) :], values[n : n + 2] + values[n + 4 : len(start)]

    def backward(self, operands: Sequence[Any], saved: Tensors, cotangents: Gradients, length: Count) -> Gradients:
        pullback = Pullback(self._loop, self._vjp, cotangents)
        trips, books = saved[0], saved[1:]

        def step(carry: Tensors, x: Tensors) -> Tensors:
            state, kept = self._restore(operands, x[0], carry[: len(books)])
            arguments = _arguments(self._loop, operands, dict(zip(self.kept, state)), x[0])
            return kept + pullback(carry[len(books) :], arguments, x[0])

        def previous(state: Tensors) -> Tensors:
            if self._segment == 1:
                return [state[0] - 1, *step(state[1:], state[:1])]
            return self._reverse_segment(
                operands, pullback, state[0], state[1 : 1 + len(books)], state[1 + len(books) :]
            )

        start = books + pullback.start()
        if self._loop.xs:
            results = build.scan(step, start, [_countdown(self._loop, length)], checkpoints=self.slots)
        else:
            results = build.while_loop(lambda state: state[0] >= 0, previous, [trips - 1, *start], self.slots)[1:]
        return pullback.finish(results[len(books) :])

    def _reverse_segment(
        self, operands: Sequence[Any], pullback: Pullback, last: Tensor, books: Tensors, carry: Tensors
    ) -> Tensors:
        """Keeps all states of the segment that ends with trip `last`, and goes back through them.

        Neither loop has another in it, so a GPU can make their trips without asking the host. Returns the trip before
        the segment, the checkpoints and the pullback's carry.
        """
        first, count = (last + 1 - self._segment).clamp(min=0), len(self.kept)
        start, books = self._restore(operands, first, books)

        def keep(state: Tensors) -> Tensors:
            here, at = state[: count + 1], (state[0] - first).reshape(1)
            stacks = [
                stack.index_put((at.to(stack.device),), value[None])
                for stack, value in zip(state[count + 1 :], here[1:])
            ]
            return self._trip(operands, here) + stacks

        empty = [value.new_zeros((self._segment, *value.shape)) for value in start]
        stacks = build.while_loop(lambda state: state[0] <= last, keep, [first, *start, *empty])[count + 1 :]

        def back(state: Tensors) -> Tensors:
            kept = {i: row(stack, state[0] - first) for i, stack in zip(self.kept, stacks)}
            return [state[0] - 1, *pullback(state[1:], _arguments(self._loop, operands, kept, state[0]), state[0])]

        before, *carry = build.while_loop(lambda state: state[0] >= first, back, [last, *carry])
        return [before, *books, *carry]

    def _trip(self, operands: Sequence[Any], state: Tensors) -> Tensors:
        """From a trip's number and state to the next one's."""
        arguments = _arguments(self._loop, operands, dict(zip(self.kept, state[1:])), state[0])
        return [state[0] + 1, *evaluate(self._advance, arguments, run)]

    def _restore(self, operands: Sequence[Any], goal: Tensor, books: Tensors) -> tuple[Tensors, Tensors]:
        """The state that went into trip `goal`, and the checkpoints after saving some on the way there."""
        count = len(self.kept)
        if not count:
            return [], books

        def leg(state: Tensors) -> Tensors:
            here, at, stacks = state[: count + 1], state[count + 1], state[count + 2 :]
            left = goal - here[0] if self._segment == 1 else (goal - here[0] + self._segment - 1) // self._segment
            stop = goal - (left - schedule.binomial_advance(left + 1, (at < 0).sum() + 1)) * self._segment
            here = build.while_loop(lambda here: here[0] < stop, partial(self._trip, operands), here)
            save, slot = stop < goal, at.argmin()
            return here + [schedule.put(stack, save, slot, value) for stack, value in zip([at, *stacks], here)]

        books = [torch.where(books[0] > goal, -1, books[0]), *books[1:]]
        latest = books[0].argmax()
        state = build.while_loop(lambda state: state[0] < goal, leg, [row(stack, latest) for stack in books] + books)
        return state[1 : count + 1], state[count + 1 :]
