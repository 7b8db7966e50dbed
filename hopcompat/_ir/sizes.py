"""The dynamic sizes in a record. Whatever runs it apart from the surrounding trace must be passed them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence, Set
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_aggregate

from hopcompat import _compat
from hopcompat._compat.symbolic import assume
from hopcompat._errors import AssumptionError, TraceError, fail
from hopcompat._ir.records import Count, Loop, Record, Size, Sized, Spec, all_nodes
from hopcompat._state import local_sizes

# sympy symbol -> the number, real or symbolic, that stands for it
Symbols = dict[Any, Any]


def is_unknown(size: Any) -> bool:
    """Whether a size depends on the data, and is no local one."""
    return not isinstance(size, int) and bool(free_unbacked_symbols(size) - local_sizes.used_by(size))


def symbols(record: Record, operands: Sequence[Tensor]) -> Symbols:
    mode = _compat.fake_mode()
    if mode is None or mode.shape_env is None:
        return {}
    sizes = [size for operand in operands for size in (*operand.shape, *operand.stride())]
    nodes = all_nodes(record)
    for node in nodes:
        sizes.extend(node.meta["spec"].shape if "spec" in node.meta else ())
        map_aggregate((node.args, node.kwargs), lambda a: sizes.append(a.value) if isinstance(a, Size) else None)
    bound = set()
    for inner in (record, *(node.meta.get("record") for node in nodes)):
        if isinstance(inner, Loop) and isinstance(inner.most_trips, Size):
            sizes.append(inner.most_trips.value)
        elif isinstance(inner, Sized):
            bound.update(inner.symbols)
            sizes += [required.condition.value for required in inner.requires if isinstance(required.condition, Size)]
    return symbols_in(sizes, operands, bound)


def symbols_in(sizes: Sequence[Count], operands: Sequence[Tensor], without: Set[Hashable] = frozenset()) -> Symbols:
    """The symbols of `sizes`, as the surrounding trace knows them."""
    mode = _compat.fake_mode()
    given = [size for operand in operands for size in (*operand.shape, *operand.stride())]
    at_hand = {size.node.expr: size for size in given if isinstance(size, torch.SymInt) and not is_unknown(size)}
    free = {symbol for size in sizes if not isinstance(size, int) for symbol in size.node.expr.free_symbols} - without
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


def scopes_in(record: Record) -> list[Sized]:
    """The records that give values to local sizes, among `record` and those inside it."""
    records = [record, *(node.meta.get("record") for node in all_nodes(record))]
    return [found for found in records if isinstance(found, Sized)]


def require(scope: Sized, known: Symbols) -> None:
    """Raises unless the sizes are as the graph takes them to be."""
    for required in scope.requires:
        if isinstance(holds := resolve(known, required.condition), torch.SymBool):
            if required.is_guess or not _compat.is_exporting():  # An export has them all as assertions.
                assume(holds, required.message)
        elif not holds:
            raise AssumptionError(required.message)


def resolve(known: Symbols, value: Any) -> Any:
    """A node's argument, in terms of `known` if it is a `Size`. A local size that is not known stays."""
    if not isinstance(value, Size):
        return value
    expression = value.value.node.expr
    if not expression.free_symbols:
        return value.value.node.pytype(expression)
    if missing := expression.free_symbols - known.keys():
        table = local_sizes.table(value.value.node.shape_env)
        known = {**known, **{symbol: table[symbol].size for symbol in missing}}
    return _compat.sympy_interp(_compat.PythonReferenceAnalysis, known, expression)


def resolved_size(known: Symbols, size: Count) -> Any:
    return size if isinstance(size, int) else resolve(known, Size(size))


def resolved(known: Symbols, like: Spec) -> Spec:
    return like._replace(shape=tuple(resolved_size(known, size) for size in like.shape))


def example(size: Any) -> int:
    """A size's value in the trace. It may guide a choice that changes no result."""
    return size if isinstance(size, int) else size.node.hint or local_sizes.example(size) or 1


def example_bytes(like: Spec) -> int:
    return math.prod(map(example, like.shape)) * like.dtype.itemsize
