"""`associative_scan`: in a logarithmic number of rounds, or as one rolled loop where that is faster."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeVar, cast

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from hopcompat import _compat, _context
from hopcompat._call import Call, Request, Tree
from hopcompat._errors import ArgumentError, fail
from hopcompat._operators import values
from hopcompat._operators.routing import device_of, lower, lowers, operator
from hopcompat._operators.steps import Rows
from hopcompat._results import conform, split

if TYPE_CHECKING:
    from hopcompat._program.guard import Guard

X = TypeVar("X")
Tensors = list[Tensor]

_LABEL = "associative_scan"
# For the last functions that turned out to write nothing
_pure: collections.deque[Guard] = collections.deque(maxlen=16)


@operator
def associative_scan(
    combine_fn: Callable[[X, X], X],
    xs: X,
    dim: int,
    reverse: bool = False,
    combine_mode: Literal["pointwise", "generic"] = "pointwise",
) -> X:
    """Every prefix of `xs`, combined::

        ys = [xs[0]]
        for x in xs[1:]:
            ys.append(combine_fn(ys[-1], x))
        return torch.stack(ys)

    The calls may be grouped in any way, so `combine_fn` must be associative, and must not write state or draw numbers.

    Args:
        combine_fn: Takes two slices of `xs`, the earlier one first, and returns one like them.
        xs: A pytree of tensors of one length.
        dim: The dimension of `xs` to scan.
        reverse: Go from the last slice to the first. Each output stays at its slice's position.
        combine_mode: Either mode takes any function, on any device.
    """
    values.check_callable(combine_fn, "combine_fn")
    if combine_mode not in ("pointwise", "generic"):
        fail(ArgumentError, f'`combine_mode` must be "pointwise" or "generic", but it is {combine_mode!r}.')
    device = device_of([xs], [combine_fn])
    sequence = Rows(xs, dim, None, device)
    if not sequence.tensors:
        fail(ArgumentError, "`xs` holds no tensor to scan.")
    rows = [tensor.flip(0) for tensor in sequence.tensors] if reverse else sequence.tensors
    ys = _Prefixes(combine_fn, sequence, device).of(rows)
    return cast("X", sequence.pack([(y.flip(0) if reverse else y).movedim(0, sequence.dim) for y in ys]))


@dataclass
class _Prefixes:
    combine_fn: Callable[[Tree, Tree], Tree]
    sequence: Rows
    device: torch.device

    def of(self, rows: Tensors) -> Tensors:
        length = rows[0].shape[0]
        if not has_static_value(length):
            return self._in_turn(rows)
        if length < 2:
            return [row.clone() for row in rows]
        if _context.switches.programs is not None and self.device.type == "cpu":
            return self._in_turn(rows)  # In C++ one pass over the memory beats several.
        if not torch.compiler.is_dynamo_compiling():
            self._refuse_state(rows)
        if not lowers(self.device):
            return _in_rounds(self._combine(), rows)
        return self._lowered_rounds(rows)

    def _combine(self) -> Callable[[Tensors, Tensors], Tensors]:
        combine_fn, sequence = self.combine_fn, self.sequence

        def combine(earlier: Tensors, later: Tensors) -> Tensors:
            first = sequence.pack(earlier)
            return split(conform(first, combine_fn(first, sequence.pack(later)), ("a slice of `xs`", "combine_fn")))[0]

        return combine

    def _request(self, given: tuple[object, ...], build: Callable[[], Call]) -> Request:
        return Request(self.combine_fn, (self.combine_fn, self.sequence.given, *given), build)

    def _names(self) -> list[str]:
        count = len(self.sequence.tensors)
        return ["xs"] * count if torch.compiler.is_dynamo_compiling() else self.sequence.names()

    def _in_turn(self, rows: Tensors) -> Tensors:
        """The first step hands on the first slice. It combines the first two, which cannot go wrong, and drops that."""
        combine, positions = self._combine(), torch.arange(rows[0].shape[0], device=self.device)
        second = positions.clamp(max=1).amax().reshape(1)
        seconds, is_first = [row.index_select(0, second)[0] for row in rows], positions == 0

        def step(carry: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
            later = [torch.where(x[0], a, b) for a, b in zip(seconds, x[1:])]
            new = [torch.where(x[0], a, b) for a, b in zip(carry, combine([c.clone() for c in carry], later))]
            return new, [tensor.clone() for tensor in new]

        start, xs, names = [row[0] for row in rows], [is_first, *rows], self._names()

        def build() -> Call:
            return Call("scan", _LABEL, [step], start, xs, carry_names=names, xs_names=["xs", *names])

        return list(lower(self._request((tuple(start), tuple(xs), tuple(seconds)), build))[1])

    def _lowered_rounds(self, rows: Tensors) -> Tensors:
        """As one record, so that what surrounds the call meets plain operators and no `vmap`."""
        combine, index = self._combine(), torch.zeros((), dtype=torch.int64, device=self.device)

        def build() -> Call:
            return Call("branch", _LABEL, [lambda carry, _: (carry, _in_rounds(combine, rows))], index=index)

        return list(lower(self._request((tuple(rows), index), build))[1])

    def _refuse_state(self, rows: Tensors) -> None:
        """By a trace of one call, before anything has run. A guard spares later calls that trace."""
        from hopcompat._program.execute import refuse_effects
        from hopcompat._program.guard import Unguardable, footprint, make_guard
        from hopcompat._program.sizes import Sizes
        from hopcompat._program.stage import stage

        combine, count = self._combine(), len(rows)
        pair = [row[:1] for row in rows] + [row[1:2] for row in rows]
        given, is_kept = (self.combine_fn, self.sequence.given, tuple(pair)), _compat.runs_for_real()
        if is_kept and any(not isinstance(guard(given), str) for guard in list(_pure)):
            return

        def step(carry: Tensors, x: Tensors) -> tuple[Tensors, Tensors]:
            return carry, combine(x[:count], x[count:])

        with _context.setting(observers=()), footprint.recording() as ran:
            staged = stage(Call("scan", _LABEL, [step], xs=pair, xs_names=self._names() * 2))
        refuse_effects(staged.program)
        if is_kept:
            with contextlib.suppress(Unguardable):
                _pure.append(make_guard(given, staged, ran, Sizes(), None)[0])


def _in_rounds(combine: Callable[[Tensors, Tensors], Tensors], rows: Tensors) -> Tensors:
    """Neighbours are combined, and the prefixes of those pairs are every other prefix. That is under twice the work."""
    length = rows[0].shape[0]
    if length < 2:
        return rows
    half = length // 2
    odd = _in_rounds(combine, torch.vmap(combine)([row[: length - 1 : 2] for row in rows], [row[1::2] for row in rows]))
    even = [row[:1] for row in rows]
    if length > 2:
        rest = torch.vmap(combine)([y[: (length - 1) // 2] for y in odd], [row[2::2] for row in rows])
        even = [torch.cat(parts) for parts in zip(even, rest)]
    woven = [torch.stack([a[:half], b], 1).flatten(0, 1) for a, b in zip(even, odd)]
    return [torch.cat([y, a[half:]]) for y, a in zip(woven, even)] if length % 2 else woven
