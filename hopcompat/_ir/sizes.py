"""The dynamic sizes in a record. Whatever runs it apart from the surrounding trace must be passed them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_aggregate

from hopcompat import _compat
from hopcompat._errors import TraceError, fail
from hopcompat._ir.records import Count, Record, Size, Spec, all_nodes

# sympy symbol -> the number, real or symbolic, that stands for it
Symbols = dict[Any, Any]


def is_unknown(size: Any) -> bool:
    """Whether a size depends on the data."""
    return not isinstance(size, int) and has_free_unbacked_symbols(size)


def symbols(record: Record, operands: Sequence[Tensor]) -> Symbols:
    mode = _compat.fake_mode()
    if mode is None or mode.shape_env is None:
        return {}
    sizes = [size for operand in operands for size in (*operand.shape, *operand.stride())]
    at_hand = {size.node.expr: size for size in sizes if isinstance(size, torch.SymInt) and not is_unknown(size)}
    for node in all_nodes(record):
        sizes.extend(node.meta["spec"].shape if "spec" in node.meta else ())
        map_aggregate((node.args, node.kwargs), lambda a: sizes.append(a.value) if isinstance(a, Size) else None)
    free = {symbol for size in sizes if not isinstance(size, int) for symbol in size.node.expr.free_symbols}
    if not all(symbol.is_integer for symbol in free):
        fail(
            TraceError,
            "A body uses a Python float that comes from `.item()`, which cannot pass into a loop or a branch.\n"
            "Close over the 0-d tensor instead.",
        )
    return {
        symbol: at_hand[symbol] if symbol in at_hand else _compat.symint(mode.shape_env, symbol)
        for symbol in sorted(free, key=str)
    }


def resolve(known: Symbols, value: Any) -> Any:
    """A node's argument, in terms of `known` if it is a `Size`."""
    if not isinstance(value, Size):
        return value
    expression = value.value.node.expr
    if not expression.free_symbols:
        return value.value.node.pytype(expression)
    return _compat.sympy_interp(_compat.PythonReferenceAnalysis, known, expression)


def resolved_size(known: Symbols, size: Count) -> Any:
    return size if isinstance(size, int) else resolve(known, Size(size))


def resolved(known: Symbols, like: Spec) -> Spec:
    return like._replace(shape=tuple(resolved_size(known, size) for size in like.shape))


def example(size: Any) -> int:
    """A size's value in the trace. It may guide a choice that changes no result."""
    return size if isinstance(size, int) else size.node.hint or 1


def example_bytes(like: Spec) -> int:
    return math.prod(map(example, like.shape)) * like.dtype.itemsize
