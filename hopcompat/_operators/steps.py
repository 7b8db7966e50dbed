"""What `scan`, `map` and `fori_loop` share: a step for each row, in Python or lowered."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hopcompat import _compat, _context, _trees
from hopcompat._assertions import ensure
from hopcompat._call import Call, Function, Peeled, Request, Tree
from hopcompat._errors import WRITES_XS, ArgumentError, HopCompatError, Peel, StateError, describe, fail
from hopcompat._ir.records import Spec
from hopcompat._operators import values
from hopcompat._operators.branches import cond
from hopcompat._operators.carry import Carry
from hopcompat._operators.matching import matcher
from hopcompat._operators.mutation_check import Start, explain_write_to_xs
from hopcompat._operators.outputs import Outputs
from hopcompat._operators.peeling import MOST, Peeling
from hopcompat._operators.routing import lower, lowers
from hopcompat._operators.rows import Rows
from hopcompat._results import conform, join, split
from hopcompat._trees import leaf_names


@dataclass
class Steps:
    label: str
    users_fn: Callable[..., Tree]
    function: Callable[[Tree, Tree], Tree]  # (carry, x) -> (carry, y)
    carry: Carry
    sequence: Rows
    device: torch.device
    peeling: Peeling
    unroll: int = 1
    checkpoints: int | None = None

    def over(self, rows: list[Tensor]) -> tuple[Tree, Tree]:
        """The final carry, and the stacked outputs."""
        if (cut := _context.switches.most_trips) is not None and cut < (length := rows[0].shape[0]):
            final, ys = self.over([row[:cut] for row in rows])
            tensors, layout = split(ys)
            return final, join(layout, [torch.cat([y, y.new_zeros(length - cut, *y.shape[1:])]) for y in tensors])
        # Without a step, only a trace can tell the outputs' shapes.
        if not lowers(self.device, self.checkpoints) and (rows[0].shape[0] or self.label == "fori_loop"):
            return self._in_python(rows)
        if torch.compiler.is_dynamo_compiling():
            final, ys = lower(self._request(rows))
            return self.carry.pack(final)[0], ys
        return self._lowered(rows)

    def _lowered(self, rows: list[Tensor]) -> tuple[Tree, Tree]:
        try:
            final, ys = lower(self._request(rows))
        except HopCompatError as error:
            if _is_empty(rows) and error.peel is Peel.TRACED and self.peeling.allow_another:
                return self._without_steps(rows)
            if _is_empty(rows) or not self.peeling.may_run(error):
                raise
            _, first = self._first()([tensor.clone() for tensor in self.carry.tensors], [row[0] for row in rows])
            return self._rest(rows, _trees.map_tensors(torch.clone, first), self.peeling.after_run())
        if not isinstance(ys, Peeled):
            return self.carry.pack(final)[0], ys
        with self.peeling.after(ys) as peeling:
            return self._rest(rows, ys.result, peeling)

    def _first(self) -> Function:
        """A step whose carry may come back with other types, and so is a result."""
        function, carry, sequence, device = self.function, self.carry, self.sequence, self.device

        def first(state: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], Tree]:
            new, y = _pair(function(carry.pack(state)[0], sequence.pack(x)))
            return state, (carry.returned((new,)), values.tensors_only(y, device, "y"))

        return first

    def _rest(self, rows: list[Tensor], first: tuple[Tree, Tree], peeling: Peeling) -> tuple[Tree, Tree]:
        rest = replace(self, carry=self.carry.following(first[0]), peeling=peeling)
        if _compat.is_exporting() and not isinstance(rows[0].shape[0], int):
            return rest.of_any_length(rows, [first[1]])
        with _context.setting(trips_before=peeling.count):
            final, ys = rest.over([row[1:] for row in rows])
        return final, _joined(first[1], ys, _prepended)

    def of_any_length(self, rows: list[Tensor], heads: list[Tree]) -> tuple[Tree, Tree]:
        """Export would assume that a rest has several steps. So this loop has them all, and skips those of `heads`."""
        from hopcompat._program.stage import stage

        steps = torch.arange(rows[0].shape[0], device=self.device)
        position = steps.clamp(max=len(heads)).amax(0, keepdim=True)
        request = self._request([row.index_select(0, position.to(row.device)) for row in rows])
        with _context.setting(observers=()):
            has_settled = stage(request.build()).program.cause is None
        if not has_settled:
            ensure(position == len(heads), f"The exported loop needs at least {len(heads) + 1} steps.")
            trip = lower(request)[1]
            with self.peeling.after(trip) as peeling:
                rest = replace(self, carry=self.carry.following(trip.result[0]), peeling=peeling)
                return rest.of_any_length(rows, [*heads, trip.result[1]])
        function, sequence, count, outcome = self.function, self.sequence, len(heads), replace(self)

        def taken(carry: Tree, x: list[Tensor]) -> tuple[Tree, Tree]:
            new, y = _pair(function(carry, sequence.pack(x)))
            outcome.carry = Carry([y], self.device, "", lambda: ["y"])
            return self.carry.conformed((new,))[0], outcome.carry.initial[0]

        def skipped(carry: Tree, _: list[Tensor]) -> tuple[Tree, Tree]:
            likes = outcome.carry.tensors
            return carry, outcome.carry.pack([Spec.of(like).zeros() for like in likes])[0]

        def skipping(carry: Tree, x: tuple[Tensor, list[Tensor]]) -> tuple[Tree, Tree]:
            return cond(x[0] >= count, taken, skipped, (carry, x[1]))

        numbered = Rows((steps, rows), 0, None, self.device)
        final, ys = replace(self, function=skipping, sequence=numbered).over(numbered.tensors)
        for step, head in enumerate(heads):
            ys = _joined(head, ys, functools.partial(_replaced, steps == step))
        return final, ys

    def _without_steps(self, rows: list[Tensor]) -> tuple[Tree, Tree]:
        """A trace of a longer loop tells whether the types settle, and those of the outputs. Nothing runs."""
        from hopcompat._program.stage import result_types

        function = self.function  # What it changes is looked for in the closure of `longer`.

        def longer() -> Tree:
            return replace(self, function=function).over([row.new_zeros(MOST + 1, *row.shape[1:]) for row in rows])[1]

        specs, layout = result_types(longer, self.label, self.device)
        (final,) = self.carry.pack([tensor.clone() for tensor in self.carry.tensors])
        return final, join(layout, [like._replace(shape=(0, *like.shape[1:])).zeros() for like in specs])

    def _request(self, rows: list[Tensor]) -> Request:
        function, carry, sequence, device = self.function, self.carry, self.sequence, self.device

        def step(state: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], Tree]:
            new, y = _pair(function(carry.pack(state)[0], sequence.pack(x)))
            return carry.unpack((new,)), values.tensors_only(y, device, "y")

        def build() -> Call:
            compiling = torch.compiler.is_dynamo_compiling()
            names = ["xs"] * len(rows) if compiling or sequence.is_count else sequence.names()
            may_part = not compiling and not _is_empty(rows) and self.peeling.allow_another
            return Call(
                "scan",
                self.label,
                [step],
                carry.tensors,
                rows,
                checkpoints=self.checkpoints,
                carry_names=carry.names(),
                xs_names=names,
                unroll=self.unroll,
                first_trip=self._first() if may_part else None,
                met=self.peeling.met,
            )

        options = self.label, self.unroll, self.checkpoints, self.peeling.count, len(rows)
        given = (function, *carry.given, *rows, *sequence.given, *options)
        return Request(self.users_fn, given, build)

    def _in_python(self, rows: list[Tensor]) -> tuple[Tree, Tree]:
        function, carry = self.function, self.carry
        start, is_first = Start(carry.tensors, lambda: self._request(rows)), True
        (state,) = carry.pack(start.copies)
        versions = [_compat.version(row) for row in rows]
        outputs, matches = Outputs(self.device), matcher(state)
        try:
            for x in self.sequence.slices(rows):
                result = function(state, x)
                state, y = result if type(result) is tuple and len(result) == 2 else _pair(result)
                if is_first:
                    is_first = False
                    start.check()
                if not matches(state, []):
                    carry = carry.following((state,))
                    (state,), matches = carry.pack(carry.tensors), matcher(carry.initial[0])
                outputs.append(y)
        except RuntimeError:
            if torch.is_grad_enabled() and any([row.requires_grad for row in rows]):
                explain_write_to_xs(self._request(rows))
            raise
        for position, row in enumerate(rows):
            if _compat.version(row) != versions[position]:
                fail(StateError, WRITES_XS.format(self.sequence.names()[position]))
        return state, outputs.stacked()


def _is_empty(rows: list[Tensor]) -> bool:
    return isinstance(rows[0].shape[0], int) and rows[0].shape[0] == 0


def _joined(y: Tree, ys: Tree, join_one: Callable[[Tensor, Tensor], Tensor]) -> Tree:
    """A first trip's output together with those of the rest."""
    heads, tails = (dict(zip(leaf_names(tree, "y"), _trees.leaves(tree))) for tree in (y, ys))
    rows = {name: None if tail is None else tail.new_empty(tail.shape[1:]) for name, tail in tails.items()}
    conform(heads, rows, ("step 0", "step 1"), any_dtype=True)
    return join(split(ys)[1], [join_one(heads[name], tail) for name, tail in tails.items() if tail is not None])


def _prepended(head: Tensor, tail: Tensor) -> Tensor:
    return head.unsqueeze(0) if _is_empty([tail]) else torch.cat([head.unsqueeze(0), tail])


def _replaced(is_its_row: Tensor, head: Tensor, stack: Tensor) -> Tensor:
    return torch.where(is_its_row.to(stack.device).reshape(-1, *[1] * head.dim()), head.unsqueeze(0), stack)


def _pair(result: Tree) -> Tree:
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        got = f"{len(result)} values" if isinstance(result, (tuple, list)) else describe(result)
        fail(ArgumentError, f"combine_fn must return `(carry, y)`, but it returned {got}. Use None for no output.")
    return result
