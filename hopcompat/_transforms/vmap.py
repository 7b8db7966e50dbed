"""Runs a graph for many lanes at once.

Lanes may stop at different trips, or take different sides. One that has nothing to compute repeats work that some lane
really does, and its result is dropped. So it never meets a NaN, an index out of range or an endless inner loop that the
Python loop over the lanes would not, also in backward.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat._compat.transforms import vmap_fallback_off
from hopcompat._errors import FIXED_SIZES, GROWS, TraceError, fail
from hopcompat._ir.marks import STOP, Custom, Refused, Rule
from hopcompat._ir.optimize import with_sums_afterwards
from hopcompat._ir.records import Branch, Count, Loop, Record, Sized, Spec, is_inexact, operand_specs, outputs, spec
from hopcompat._ir.tracer import call_in_trace, mark_in_trace, trace_pure
from hopcompat._transforms import build
from hopcompat._transforms.build import Tensors
from hopcompat._transforms.dependence import Flags, through
from hopcompat._transforms.lane_blocks import block_of_lanes
from hopcompat._transforms.norms import expanded_backward
from hopcompat._transforms.walk import Functional, Operator, Walk, called, plain, transformable

aten = torch.ops.aten

# Their derivatives expect arguments of one shape, and torch's rules would leave a shared one without lanes.
_LOSSES = {
    *(aten.mse_loss, aten.huber_loss, aten.smooth_l1_loss),
    *(aten.mse_loss_backward, aten.huber_loss_backward, aten.smooth_l1_loss_backward),
}


class Lanes(NamedTuple):
    tensor: Tensor
    dim: int | None = None  # None if all lanes have the same value


class Vmap(Walk[Lanes]):
    def __init__(self, size: Count, in_blocks: bool = False) -> None:
        """`in_blocks` suits compiled code on the CPU, for which a trip costs nothing but its arithmetic."""
        self._size, self._is_empty, self._in_blocks = size, isinstance(size, int) and size == 0, in_blocks

    def spread(self, value: Lanes, dim: int = 0) -> Tensor:
        """With a value for each lane, along `dim`."""
        tensor = value.tensor.expand(self._size, *value.tensor.shape) if value.dim is None else value.tensor
        return tensor if dim == (value.dim or 0) else tensor.movedim(value.dim or 0, dim)

    def flatten(self, values: Sequence[Lanes], flags: Flags) -> Tensors:
        return [self.spread(value) if flag else value.tensor for value, flag in zip(values, flags, strict=True)]

    def call(self, node: Node, arguments: list[Lanes]) -> Sequence[Lanes | None]:
        tensors, dims = [value.tensor for value in arguments], tuple(value.dim for value in arguments)
        if all(dim is None for dim in dims):
            return [result if result is None else Lanes(result) for result in called(node, tensors)]
        if self._is_empty:  # Some of torch's rules look at the first lane.
            made = called(
                node, [tensor if dim is None else tensor.sum(dim).to(tensor.dtype) for tensor, dim in arguments]
            )
            return [result if result is None else Lanes(self.spread(Lanes(result)), 0) for result in made]
        if node.target is aten.index_select.default and dims[1] is None and spec(node).shape:
            return [_selected(arguments[0], cast(int, node.args[1]), tensors[1])]
        if (graph := expanded_backward(node)) is not None:
            return self(graph, arguments)
        if getattr(node.target, "overloadpacket", None) in _LOSSES:
            tensors, dims = [*map(self.spread, arguments)], (0,) * len(arguments)
        present: list[bool] = []

        def one_lane(*given: Tensor) -> Tensors:
            results = called(node, given, _by_rows(node) or transformable(node))
            present[:] = [result is not None for result in results]
            return [result for result in results if result is not None]

        try:
            with vmap_fallback_off(), Functional().of(tensors) as functional:
                results = iter(plain(torch.vmap(one_lane, dims)(*functional)))
        except RuntimeError:  # Torch has no rule for this operator, or none for these arguments.
            if not all(isinstance(size, int) for tensor in tensors for size in tensor.shape):
                raise  # It may have one for fixed sizes.
            results = iter(self._lane_by_lane(one_lane, arguments))
        return [Lanes(next(results), 0) if flag else None for flag in present]

    def _lane_by_lane(self, function: Callable[..., Tensors], arguments: list[Lanes]) -> Tensors:
        def step(_: Tensors, rows: Tensors) -> Tensors:
            rest = iter(rows)
            return function(*[value.tensor if value.dim is None else next(rest) for value in arguments])

        return build.scan(step, [], [self.spread(value) for value in arguments if value.dim is not None])

    def mark(self, rule: Rule, arguments: list[Lanes]) -> Sequence[Lanes]:
        tensors = [value.tensor for value in arguments]
        if isinstance(rule, Refused) or len(arguments) == 1 or all(value.dim is None for value in arguments):
            return [Lanes(result, arguments[0].dim) for result in mark_in_trace(rule, tensors)]
        count = rule.results if isinstance(rule, Custom) else len(arguments)
        arguments = [Lanes(self.spread(value), 0) for value in arguments[:count]] + arguments[count:]
        if isinstance(rule, Custom):
            rule = self._custom(rule, [(Spec.of(value.tensor), value.dim) for value in arguments])
        return [Lanes(result, 0) for result in mark_in_trace(rule, [value.tensor for value in arguments])]

    def _custom(self, rule: Custom, types: list[tuple[Spec, int | None]]) -> Custom:
        results, given = types[: rule.results], types[rule.results : rule.results + rule.inputs]

        def method(
            graph: Callable[[], Graph], takes: list[tuple[Spec, int | None]], gives: list[tuple[Spec, int | None]]
        ) -> Graph:
            def batched(tensors: Tensors) -> list[Tensor | None]:
                found = self(graph(), [Lanes(tensor, dim) for tensor, (_, dim) in zip(tensors, types + takes)])
                return [value and self._gathered(value, dim) for value, (_, dim) in zip(found, gives)]

            return trace_pure([batched], [like for like, _ in types + takes])[0][0]

        backward = rule.backward and cache(partial(method, rule.backward, results, given))
        return dataclasses.replace(rule, backward=backward, jvp=cache(partial(method, rule.jvp, given, results)))

    def _gathered(self, gradient: Lanes, dim: int | None) -> Tensor:
        return self.spread(gradient).sum(0) if dim is None else self.spread(gradient, dim)

    def record(self, node: Node, record: Record, operands: list[Lanes]) -> Sequence[Lanes]:
        given, made = through(record, [value.dim is not None for value in operands], "lanes")
        if not any(given):
            return [Lanes(result) for result in call_in_trace(record, [value.tensor for value in operands])]
        if isinstance(record, Loop) and record.xs and record.checkpoints is None and not node.meta.get("batched"):
            graph = with_sums_afterwards(record, operand_specs(node))
            if graph is not None:
                return self(graph, operands)
        if isinstance(record, Loop) and given[0] and not record.xs:
            return self._block_by_block(record, operands, operand_specs(node))
        if isinstance(record, Loop):
            return self._loop(record, operands, given, made)
        if isinstance(record, Sized):  # Torch's rules for `vmap` want numbers.
            fail(TraceError, f"A size varies in a loop or a branch. {FIXED_SIZES}\n{GROWS}")
        if given[0]:
            return self._every_side(record, operands[0].tensor, operands[1:])
        arms = [partial(self._arm, graph, operands[1:], made) for graph in record.graphs]
        return _unflatten(build.switch(operands[0].tensor, arms, record), made)

    def _arm(self, graph: Graph, operands: list[Lanes], made: Flags, _: Tensors) -> Tensors:
        return self.flatten(self(graph, operands), made)

    def _loop(self, loop: Loop, operands: list[Lanes], given: Flags, made: Flags) -> list[Lanes]:
        n, end = loop.carries, loop.carries + loop.xs

        def step(carry: Tensors, x: Tensors) -> Tensors:
            return self.flatten(self(loop.step, _unflatten(carry + x, given[:end]) + operands[end:]), made)

        xs = [x.tensor if x.dim is None else self.spread(x, 1) for x in operands[n:end]]
        results = build.like(loop, step, self.flatten(operands[:n], given[:n]), xs)
        return _unflatten(results[:n], made[:n]) + _unflatten(results[n:], made[n:], 1)

    def _block_by_block(self, loop: Loop, operands: list[Lanes], specs: Sequence[Spec]) -> list[Lanes]:
        """A block stays in the cache from trip to trip, and waits only for its own lanes."""
        is_shared = [value.dim is None and i >= loop.carries for i, value in enumerate(operands)]
        block = block_of_lanes(self._size, specs, is_shared) if self._in_blocks else None
        if block is None:
            return self._until_all_stop(loop, operands)

        def step(_: Tensors, rows: Tensors) -> Tensors:
            rest = iter(rows)
            given = [value if value.dim is None else Lanes(next(rest), 0) for value in operands]
            return [value.tensor for value in Vmap(block)._until_all_stop(loop, given)]

        blocks = [self.spread(value).unflatten(0, (-1, block)) for value in operands if value.dim is not None]
        return [Lanes(result.flatten(0, 1), 0) for result in build.scan(step, [], blocks)]

    def _until_all_stop(self, loop: Loop, operands: list[Lanes]) -> list[Lanes]:
        """A lane that has stopped makes its last trip again and again, so the last trip of all gives every result."""
        n, everything = loop.carries, (True,) * loop.carries
        first = self.flatten(operands[:n], everything)
        stand_ins = self._borrowed(first[0], [*_unflatten(first, everything), *operands[n:]])

        def step(state: Tensors) -> Tensors:
            before = state[1:n]
            after = self.flatten(
                self(loop.step, stand_ins[:1] + _unflatten(before, everything[1:]) + stand_ins[n:]), everything
            )
            following = [_where(after[0], new, old) for new, old in zip(after[1:], before)]
            return [after[0].any(), *following, *after]

        start = [first[0].any(), *(value.tensor for value in stand_ins[1:n]), *first]
        last = build.repeat(step, start, loop.checkpoints)[n:]
        return [Lanes(_where(first[0], new, old), 0) for new, old in zip(last, first)]

    def _every_side(self, branch: Branch, index: Tensor, operands: list[Lanes]) -> list[Lanes]:
        """A side that no lane takes does not run."""
        specs = [spec(node).stacked(self._size) for node in outputs(branch.graphs[0])]

        def untaken(_: Tensors) -> Tensors:
            return [like.zeros() for like in specs]

        def taken(graph: Graph, lanes: Tensor, _: Tensors) -> Tensors:
            return [*map(self.spread, self(graph, self._borrowed(lanes, operands)))]

        results: Tensors = []
        for number, graph in enumerate(branch.graphs):
            lanes = index == number
            found = build.switch(lanes.any().to(torch.int64), [untaken, partial(taken, graph, lanes)])
            results = [_where(lanes, new, old) for new, old in zip(found, results)] if number else found
        return [Lanes(result, 0) for result in results]

    def _borrowed(self, lanes: Tensor, values: list[Lanes]) -> list[Lanes]:
        """The other lanes get the values of the first of `lanes`, as constants."""
        if self._is_empty:
            return [value if value.dim is None else Lanes(self.spread(value), 0) for value in values]
        lender = lanes.to(torch.int32).argmax().reshape(1)

        def borrowed(tensor: Tensor) -> Lanes:
            lent = tensor.index_select(0, lender.to(tensor.device))
            return Lanes(_where(lanes, tensor, mark_in_trace(STOP, [lent])[0] if is_inexact(lent) else lent), 0)

        return [value if value.dim is None else borrowed(self.spread(value)) for value in values]


def _by_rows(node: Node) -> Operator | None:
    """With torch's own rules the lanes would become columns, or each would be a product of its own."""
    if node.target is aten.mv.default:
        return lambda matrix, vector: (vector.unsqueeze(0) @ matrix.t()).squeeze(0)
    if node.target is aten.dot.default and spec(node).dtype in (torch.float32, torch.float64):
        return lambda a, b: (a * b).sum()
    return None


def _selected(value: Lanes, dim: int, index: Tensor) -> Lanes:
    """The same rows of every lane. Torch would gather them element by element."""
    assert value.dim is not None
    dim %= value.tensor.dim() - 1
    return Lanes(value.tensor.index_select(dim + (dim >= value.dim), index), value.dim)


def _unflatten(tensors: Tensors, flags: Flags, dim: int = 0) -> list[Lanes]:
    return [Lanes(tensor, dim if flag else None) for tensor, flag in zip(tensors, flags, strict=True)]


def _where(lanes: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    return torch.where(lanes.to(yes.device).reshape(lanes.shape[0], *[1] * (yes.dim() - 1)), yes, no)
