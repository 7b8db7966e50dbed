"""Under `torch.autograd.detect_anomaly`, finds the line and the trip at which a loop's NaN begins.

Compiled code cannot tell, so once a NaN has come out, the graphs run again a call at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat import _compat
from hopcompat._errors import AnomalyError, fail, warn
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.host_calls import is_host_call, may_repeat
from hopcompat._ir.records import Branch, Loop, Record, Sized, all_nodes, result_specs
from hopcompat._ir.sizes import Symbols
from hopcompat._ir.specialize import specialized, specialized_record, specialized_scope
from hopcompat._program.program import Part
from hopcompat._transforms.vjp.loop import Pullback

Optionals = Sequence[Tensor | None]


class _Origin(NamedTuple):
    operator: str
    line: str | None
    trips: tuple[int, ...]  # of the loops around it, from the outermost

    def __str__(self) -> str:
        trips = ", and in the loop inside it ".join(f"on trip {trip}" for trip in self.trips)
        return f"`{self.operator}` at {self.line or 'an unknown line'} {trips}".rstrip()


def is_on() -> bool:
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled() and _compat.runs_for_real()


def check_forward(part: Part, symbols: Symbols, operands: Sequence[Tensor], results: Optionals, first: int) -> None:
    """Torch would go on to blame the first backward that meets this NaN, which may lie after the loop."""
    if _has_nan(results) and _can_search(part):
        search = _Search(first)
        search.forward(specialized_record(part.record, symbols), operands)
        if search.origin is not None:
            warn(f"In the forward pass of {part.title}, a NaN was first computed by {search.origin}.")


def check_backward(
    part: Part,
    symbols: Symbols,
    operands: Callable[[], Sequence[Tensor]],
    given: Optionals,
    found: Optionals,
    first: int,
) -> None:
    """`given` are the cotangents, and `found` the gradients. The loop's `first` trip has that number."""
    if not _has_nan(found) or not _can_search(part):
        return
    record, tensors, search = specialized_record(part.record, symbols), operands(), _Search(first)
    arguments: list[list[Tensor]] = []
    search.forward(record, tensors, arguments.append)
    earlier, search.origin = search.origin, None
    search.backward(record, [specialized(vjp, symbols) for vjp in part.vjps], tensors, arguments, given)
    causes = [f"In backward it begins in the derivative, with {search.origin}."] * bool(search.origin)
    causes += [f"The forward pass has computed one already, by {earlier}."] * bool(earlier)
    if causes:
        message = "\n".join([f"The backward of {part.title} returned nan values.", *causes, "Trips count from 0."])
        fail(AnomalyError, message, (search.origin or earlier).line)  # type: ignore[union-attr]


def _has_nan(values: object) -> bool:
    tensors = values if isinstance(values, (list, tuple)) else [values]
    return any(isinstance(x, Tensor) and x.layout == torch.strided and bool((x != x).any()) for x in tensors)


def _can_search(part: Part) -> bool:
    return part.padding is None and all(may_repeat(node.target) for node in all_nodes(part.record))


class _Search:
    """Notes the first call that gives a NaN and was given none."""

    def __init__(self, first: int) -> None:
        self._first, self._trips = first, list[int]()
        self.origin: _Origin | None = None

    def forward(
        self, record: Record, operands: Sequence[Tensor], keep: Callable[[list[Tensor]], None] = lambda _: None
    ) -> list[Tensor]:
        """`keep` is handed the arguments of each trip."""
        if isinstance(record, Branch):
            graph = specialized_scope(record, operands[0]) if isinstance(record, Sized) else None
            return self._evaluate(graph or record.graphs[int(operands[0])], operands[1:])
        end = record.carries + record.xs
        carry, xs, rows = list(operands[: record.carries]), operands[record.carries : end], list[list[Tensor]]()
        self._trips.append(0 if self._trips else self._first)
        while len(rows) < len(xs[0]) if xs else carry[0]:
            keep(arguments := [*carry, *(x[len(rows)] for x in xs), *operands[end:]])
            results = self._evaluate(record.step, arguments)
            carry = results[: record.carries]
            rows.append(results[record.carries :])
            self._trips[-1] += 1
        self._trips.pop()
        empty = [like.zeros() for like in result_specs(record, operands)[record.carries :]] if not rows else []
        return carry + empty + [torch.stack(column) for column in zip(*rows)]

    def backward(
        self, record: Record, vjps: list[Graph], operands: Sequence[Tensor], trips: list[list[Tensor]], given: Optionals
    ) -> None:
        if not isinstance(record, Loop):
            cotangents = [like.zeros() if g is None else g for g, like in zip(given, result_specs(record, operands))]
            self._evaluate(vjps[int(operands[0])], [*operands[1:], *cotangents])
            return
        pullback = Pullback(record, vjps[0], given, self._evaluate)
        count = len(carry := pullback.start())
        while trips and self.origin is None:
            self._trips = [self._first + len(trips) - 1]
            carry = pullback(carry, trips.pop(), torch.tensor(len(trips)))[:count]

    def _evaluate(self, graph: Graph, arguments: Optionals) -> list[Tensor]:
        with torch.no_grad(), _compat.disable_autocast():
            return evaluate(graph, arguments, self.forward, apply=self._call)

    def _call(self, node: Node, target: Any, args: Any, kwargs: Any) -> object:
        if is_host_call(target):
            return args[0]
        result = target(*args, **kwargs)
        if self.origin is None and _has_nan(result) and not any(map(_has_nan, (*args, *kwargs.values()))):
            self.origin = _Origin(str(target), node.meta.get("line"), tuple(self._trips))
        return result
