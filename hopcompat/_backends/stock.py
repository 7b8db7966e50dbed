"""Records as torch's own higher-order operators: for eager mode, `torch.compile` and `torch.export`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.node import map_aggregate

from hopcompat import _torch
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.records import Branch, Loop, Record, Size, all_nodes, result_specs
from hopcompat._ir.unroll import run_unrolled, unrolls

# sympy symbol -> the SymInt that stands for it in the graph now being built
Symbols = dict[Any, Any]


def run(record: Record, operands: Sequence[Tensor]) -> list[Tensor]:
    return _run(_symbols(record, operands), record, operands)


def _run(symbols: Symbols, record: Record, operands: Sequence[Tensor]) -> list[Tensor]:
    if isinstance(record, Branch):
        return _branch(symbols, record.graphs, operands[0], _unaliased(operands[1:]))
    if unrolls(record, operands):
        return run_unrolled(record, operands, partial(_run, symbols))
    carry = [_fresh(tensor) for tensor in operands[: record.carries]]
    rest = _unaliased(operands[record.carries :])
    if record.xs:
        return _scan(symbols, record, carry, rest[: record.xs], rest[record.xs :])
    step = _function(record.step, list(symbols))
    return list(_torch.while_loop_op(_first, step, tuple(carry), (*rest, *symbols.values())))


def _scan(symbols: Symbols, loop: Loop, carry: list[Tensor], xs: list[Tensor], constants: list[Tensor]) -> list[Tensor]:
    if isinstance(xs[0].shape[0], int) and xs[0].shape[0] == 0:
        return carry + [y.zeros() for y in result_specs(loop, carry + xs)[loop.carries :]]
    step = _function(loop.step, list(symbols))
    if carry:
        return list(_torch.scan_op(lambda *args: list(step(*args)), carry, xs, (*constants, *symbols.values())))
    # The operator wants at least one carry.
    idle = [xs[0].new_zeros((), dtype=torch.int64)]
    results = _torch.scan_op(lambda i, *args: [i + 1, *step(*args)], idle, xs, (*constants, *symbols.values()))
    return list(results[1:])


def _branch(symbols: Symbols, graphs: Sequence[Graph], index: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
    """A balanced tree of two-way `cond`s, which every release has and ONNX can hold."""
    names = list(symbols)

    def choose(low: int, high: int, index: Tensor, *args: Any) -> tuple[Tensor, ...]:
        if high - low == 1:
            return _function(graphs[low], names)(*args)
        middle = (low + high) // 2
        upper, lower = (lambda *args: choose(middle, high, *args)), (lambda *args: choose(low, middle, *args))
        return tuple(_torch.cond_op(index >= middle, upper, lower, (index, *args)))

    return list(choose(0, len(graphs), index.clone(), *operands, *symbols.values()))


def _function(graph: Graph, names: list[Any]) -> Callable[..., tuple[Tensor, ...]]:
    """`graph` as a function of its inputs and then of one size for each of `names`."""

    def function(*args: Any) -> tuple[Tensor, ...]:
        split = len(args) - len(names)
        symbols = dict(zip(names, args[split:]))
        results = evaluate(graph, args[:split], partial(_run, symbols), constant=partial(_resolve, symbols))
        return tuple(_fresh(result) for result in results)

    return function


def _first(go: Tensor, *_: Any) -> Tensor:
    return go.clone()


def _fresh(tensor: Tensor) -> Tensor:
    """The operators refuse results that alias anything, and Inductor wants a carry's strides never to change."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _unaliased(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The operators refuse inputs that share memory, even if nothing writes them."""
    seen: dict[int, int] = {}
    first = [seen.setdefault(_torch.storage_of(tensor), i) for i, tensor in enumerate(tensors)]
    return [tensor if first[i] == i else tensor.clone() for i, tensor in enumerate(tensors)]


def _symbols(record: Record, operands: Sequence[Tensor]) -> Symbols:
    """Every dynamic size in the record. A subgraph may use only the sizes that it is passed."""
    mode = _torch.fake_mode()
    if mode is None or mode.shape_env is None:
        return {}
    sizes = [size for operand in operands for size in (*operand.shape, *operand.stride())]
    at_hand = {size.node.expr: size for size in sizes if isinstance(size, torch.SymInt)}
    for node in all_nodes(record):
        sizes.extend(node.meta["spec"].shape if "spec" in node.meta else ())
        map_aggregate((node.args, node.kwargs), lambda a: sizes.append(a.value) if isinstance(a, Size) else None)
    free = {symbol for size in sizes if not isinstance(size, int) for symbol in size.node.expr.free_symbols}
    return {
        symbol: at_hand[symbol] if symbol in at_hand else mode.shape_env.create_symintnode(symbol, hint=None)
        for symbol in sorted(free, key=str)
    }


def _resolve(symbols: Symbols, value: Any) -> Any:
    if not isinstance(value, Size):
        return value
    expression = value.value.node.expr
    if not expression.free_symbols:
        return value.value.node.pytype(expression)
    return _torch.sympy_interp(_torch.PythonReferenceAnalysis, symbols, expression)
