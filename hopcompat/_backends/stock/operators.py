"""Calls torch's `while_loop`, `scan` and `cond` for a record, in the forms that they and Inductor accept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat import _compat
from hopcompat._backends import copies
from hopcompat._backends.copies import fresh
from hopcompat._compat import export as export_compat
from hopcompat._compat.symbolic import assume
from hopcompat._ir import scans
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.records import (
    Branch,
    Loop,
    Record,
    Sized,
    Spec,
    counter_device,
    has_draws,
    outputs,
    result_specs,
    spec,
)
from hopcompat._ir.sizes import Symbols, is_unknown, require, resolve, resolved
from hopcompat._ir.unroll import run_unrolled, unrolls

# What an operator calls. It takes tensors, and then the dynamic sizes.
Function = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Operators:
    """`sizes` holds the dynamic sizes as the graph that is being traced knows them."""

    sizes: Symbols
    values: Symbols = field(default_factory=dict)  # as tensors, the local ones that this very graph has read

    def run(self, record: Record, operands: Sequence[Tensor]) -> list[Tensor]:
        if isinstance(record, Sized):
            return self.sized(record, operands[0], operands[1:])
        if isinstance(record, Branch):
            return self.branch(record.graphs, operands[0], _unaliased(operands[1:]))
        if unrolls(record, operands):
            return run_unrolled(record, operands, self.loop)
        return self.loop(record, operands)

    def sized(self, scope: Sized, values: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        """It needs no operator. A tracer makes a symbol of each `.item()`."""
        tensors = {symbol: values[position] for position, symbol in enumerate(scope.symbols)}
        sizes = {symbol: tensor.item() for symbol, tensor in tensors.items()}
        for size in sizes.values():
            assume(size >= 0, "A size is negative.")
        inner = replace(self, sizes=self.sizes | sizes, values=self.values | tensors)
        require(scope, inner.sizes)
        return evaluate(scope.graphs[0], operands, inner.run, apply=inner.apply, constant=partial(resolve, inner.sizes))

    def loop(self, loop: Loop, operands: Sequence[Tensor]) -> list[Tensor]:
        if scans.is_empty(loop, operands):
            return scans.run_empty(loop, operands)
        carry = [fresh(tensor) for tensor in operands[: loop.carries]]
        if _compat.is_compiling() and not _compat.inductor_loops_are_repaired():
            carry = [copies.opaque(tensor, position) for position, tensor in enumerate(carry)]
        operands = [*carry, *_unaliased(operands[loop.carries :])]
        if not loop.xs:
            return self.while_loop(loop, operands)
        # Inductor does not lower a scan that has complex tensors.
        is_complex = any(like.dtype.is_complex for like in (*map(Spec.of, operands), *result_specs(loop, operands)))
        would_draw_twice = _compat.eager_scan_repeats_a_trip() and _compat.runs_for_real() and has_draws(loop)
        if is_unknown(operands[loop.carries].shape[0]) or (is_complex and _compat.is_compiling()) or would_draw_twice:
            return self.counted_scan(loop, operands)
        return self.scan(loop, operands)

    def while_loop(self, loop: Loop, operands: Sequence[Tensor]) -> list[Tensor]:
        carry, rest = tuple(operands[: loop.carries]), (*operands[loop.carries :], *self.sizes.values())
        return list(_compat.while_loop_op(lambda go, *_: go.clone(), self.function(loop.step), carry, rest))

    def scan(self, loop: Loop, operands: Sequence[Tensor]) -> list[Tensor]:
        end = loop.carries + loop.xs
        carry, xs = list(operands[: loop.carries]), [*map(self.contiguous, operands[loop.carries : end])]
        rest = (*operands[end:], *self.sizes.values())
        _compat.allow_item_in_this_compilation()
        step = self.function(loop.step)
        if carry and len(result_specs(loop, operands)) > 1:
            return list(_compat.scan_op(lambda *args: list(step(*args)), carry, xs, rest))
        # The operator wants at least one carry, and Inductor 2.13 fails on a scan that has a single result.
        idle = xs[0].new_zeros((), dtype=torch.float32)
        return list(_compat.scan_op(lambda i, *args: [i + 1, *step(*args)], [idle, *carry], xs, rest)[1:])

    def contiguous(self, xs: Tensor) -> Tensor:
        """`scan` traces its step on a contiguous row, where a reshape is a view, and then runs it on the real rows."""
        return xs.contiguous() if _compat.is_tracing() else xs

    def counted_scan(self, loop: Loop, operands: Sequence[Tensor]) -> list[Tensor]:
        """A `while_loop` that carries the stacked outputs, and copies them on every trip."""
        counting, counter, stacks = scans.counted(loop, [*map(Spec.of, operands)])
        empty = [resolved(self.sizes, like).zeros() for like in stacks]
        start = self.first_carries([counter.zeros(), *empty, *operands[: loop.carries]], operands)

        def has_rows_left(*args: Tensor) -> Tensor:
            return args[0].squeeze(0) < args[counting.carries].shape[0]

        rest = (*operands[loop.carries :], *self.sizes.values())
        results = _compat.while_loop_op(has_rows_left, self.function(counting.step), tuple(start), rest)
        return [*results[1 + len(stacks) :], *results[1 : 1 + len(stacks)]]

    def first_carries(self, carries: Sequence[Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
        """What a counted scan of these operands starts from."""
        return list(carries)

    def branch(self, graphs: Sequence[Graph], index: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        """A balanced tree of two-way `cond`s, which every release has and ONNX can hold."""

        def choose(low: int, high: int, index: Tensor, *args: Any) -> Sequence[Tensor]:
            if high - low == 1:
                return self.function(graphs[low])(*args)
            middle = (low + high) // 2
            upper, lower = (lambda *args: choose(middle, high, *args)), (lambda *args: choose(low, middle, *args))
            specs = [resolved(self.inside(args).sizes, spec(node)) for node in outputs(graphs[0])]
            return cond(index >= middle, upper, lower, (index, *args), specs)

        return list(choose(0, len(graphs), index.clone(), *operands, *self.sizes.values()))

    def inside(self, args: Sequence[Any]) -> Operators:
        """These operators, inside a `Function` that was called with `args`."""
        return replace(self, sizes=dict(zip(self.sizes, self.split(args)[1])), values={})

    def split(self, args: Sequence[Any]) -> tuple[Sequence[Tensor], Sequence[Any]]:
        """A `Function`'s tensors and sizes."""
        count = len(args) - len(self.sizes)
        return args[:count], args[count:]

    def function(self, graph: Graph) -> Function:
        def function(*args: Any) -> tuple[Tensor, ...]:
            inner, tensors = self.inside(args), self.split(args)[0]
            results = evaluate(graph, tensors, inner.run, apply=inner.apply, constant=partial(resolve, inner.sizes))
            if not _compat.is_tracing():
                return tuple(map(fresh, results))
            # Inductor would overwrite a carry that a later result is a view of, and 2.9 refuses one buffer twice.
            firsts = _firsts([*tensors, *results])[len(tensors) :]
            return tuple(fresh(result) if first else copies.distinct(result) for result, first in zip(results, firsts))

        return function

    def apply(self, node: Node, target: Any, args: Any, kwargs: Any) -> Any:
        return copies.apply(node, target, args, kwargs)


def cond(predicate: Tensor, yes: Function, no: Function, args: Sequence[Any], specs: Sequence[Spec]) -> list[Tensor]:
    """Torch's `cond` for functions whose results have these `specs`."""
    device = counter_device(specs) if _compat.is_tracing() and export_compat.cond_needs_one_device() else None

    def packed(function: Function) -> Function:
        def pack(tensor: Tensor, like: Spec) -> Tensor:
            return _moved(fresh(tensor.flatten()) if _passes_flat(like) else tensor, device)

        return lambda *args: tuple(map(pack, function(*args), specs))

    results = _compat.cond_op(_moved(predicate, device), packed(yes), packed(no), tuple(args))
    results = [_moved(result, like.device) for result, like in zip(results, specs)] if device else results
    return [result.view(like.shape) if _passes_flat(like) else result for result, like in zip(results, specs)]


def _passes_flat(like: Spec) -> bool:
    """The operator refuses a stride such as `max(1, s - 1)`, which a result of this shape might have."""
    return any(not isinstance(size, int) for size in like.shape[1:])


def _moved(tensor: Tensor, device: torch.device | None) -> Tensor:
    return tensor if device in (None, tensor.device) else torch.ops.aten._to_copy(tensor, device=device)


def _unaliased(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The operators refuse inputs that share memory, even if nothing writes them."""
    return [tensor if first else tensor.clone() for tensor, first in zip(tensors, _firsts(tensors))]


def _firsts(tensors: Sequence[Tensor]) -> list[bool]:
    """For each tensor, whether none before it shares its memory."""
    seen: dict[int, int] = {}
    return [seen.setdefault(_compat.storage_of(tensor), i) == i for i, tensor in enumerate(tensors)]
