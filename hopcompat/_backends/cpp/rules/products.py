"""Matrix products. The kernel reads its left factor at any strides, and its right one in vectors."""

from __future__ import annotations

import contextlib
import enum
import math
from collections.abc import Sequence
from typing import cast

import torch
from torch.fx import Node

from hopcompat._backends.cpp.code import RAISED, Code, Scope, address
from hopcompat._backends.cpp.dims import Dim, text
from hopcompat._backends.cpp.frame import Frame
from hopcompat._backends.cpp.nests import SUM, store
from hopcompat._backends.cpp.rules.reductions import folded
from hopcompat._backends.cpp.rules.table import rule, working_dtype
from hopcompat._backends.cpp.schedule import FEWEST_LANES
from hopcompat._backends.cpp.values import (
    Value,
    View,
    constant,
    converted,
    formula,
    memory_type,
    permuted,
    position,
    selected,
    sliced,
    transposed,
    try_reshaped,
    views,
)

# The widest vector and the widest panel of any instruction set, in bytes.
_VECTOR, _PANEL = 64, 256
_TILE_ROWS = 6
# A right factor is read where it lies if few tiles walk it, or if it fits the first cache.
_FEW_ROWS, _FIRST_CACHE = 12, 2**14
# So is a matrix of this many bytes, if it meets no more rows than this. Its copy would double a model's memory.
_LARGE_MATRIX, _STREAMED_ROWS = 2**21, 32
# From this many multiplications on, bfloat16 is left to torch, which may have instructions for it.
_LARGE_BFLOAT16 = 2**22


class _Way(enum.Enum):
    SUM = "elementwise products and a sum"
    PLAIN = "the kernel"
    TRANSPOSED = "the kernel, on both factors transposed and swapped"


@rule("mm.default")
def _mm(frame: Frame, node: Node, a: Value, b: Value) -> Value | None:
    product = _bmm(frame, node, permuted(a, [None, 0, 1]), permuted(b, [None, 0, 1]))
    return product and selected(product, 0, 0)


@rule("matmul.default")
def _rows_of_all_steps(frame: Frame, node: Node, a: Value, b: Value) -> Value | None:
    if (len(a.shape), len(b.shape)) != (3, 2):
        return None
    product = _mm(frame, node, _flattened(frame, a), b)
    return product and frame.reshaped(product, frame.shape(node))


@rule("addbmm.default")
def _sum_over_all_steps(frame: Frame, node: Node, total: Value, a: Value, b: Value, *factors: float) -> Value | None:
    if factors != (1, 1) or total.dtype not in (torch.float32, torch.float64):
        return None
    left = permuted(frame.in_memory(_flattened(frame, transposed(a))), [None, 1, 0])
    right = permuted(frame.in_memory(_flattened(frame, b)), [None, 0, 1])
    if _can_add_into(frame, total, left, right) and (c := frame.take(total, [])):
        return selected(_multiply(frame, left, right, c, adds=True), 0, 0)
    return formula("{0} + {1}", total.dtype, total, selected(_product(frame, left, right, None), 0, 0))


def _can_add_into(frame: Frame, c: Value, a: View, b: View) -> bool:
    if not isinstance(c, View) or not c.is_contiguous or c.buffer in (a.buffer, b.buffer):
        return False
    return (
        c.shape == (a.shape[1], b.shape[2])
        and isinstance(c.shape[1], int)
        and _best_way(frame.code, a, b) is _Way.PLAIN
    )


def _flattened(frame: Frame, x: Value) -> Value:
    return frame.reshaped(x, (x.shape[0] * x.shape[1], x.shape[2]))


@rule("bmm.default")
def _bmm(frame: Frame, node: Node, a: Value, b: Value) -> Value | None:
    code, dtype = frame.code, a.dtype
    if b.dtype != dtype or dtype == torch.bool:
        return None
    if dtype == torch.bfloat16 and code.dims.hint(*a.shape, b.shape[2]) >= _LARGE_BFLOAT16:
        return None
    left, right = (_in_working_dtype(code, frame.in_memory(factor)) for factor in (a, b))
    return converted(_product(frame, left, right, frame.destinations.get(node)), dtype)


def _product(frame: Frame, a: View, b: View, destination: View | None) -> Value:
    if _is_streamed(frame.code, a, b):
        return _stream(frame, a, b)
    way = _best_way(frame.code, a, b)
    if way is _Way.SUM:
        terms = formula("{0} * {1}", a.dtype, permuted(a, [0, 1, 2, None]), permuted(b, [0, None, 1, 2]))
        return selected(folded(frame, terms, 2, SUM), 2, 0)
    if way is _Way.TRANSPOSED:
        return transposed(_multiply(frame, transposed(b), transposed(a), None))
    return _multiply(frame, a, b, destination)


def _is_streamed(code: Code, a: View, b: View) -> bool:
    """Whether a packed copy of `b` would not pay: it is large, or it is a cache that changes on every trip."""
    rows, depth, columns = (code.dims.hint(size) for size in (*a.shape[1:], b.shape[2]))
    if not a.dtype.is_floating_point or 1 not in b.strides[1:] or 0 in (*a.shape, columns) or rows > _STREAMED_ROWS:
        return False
    if code.dims.regions:
        return rows <= _FEW_ROWS or depth * columns * b.dtype.itemsize >= _LARGE_MATRIX
    return depth * columns * b.dtype.itemsize >= _LARGE_MATRIX and rows <= _TILE_ROWS


def _stream(frame: Frame, a: View, b: View) -> View:
    code, (batch, rows, depth), columns = frame.code, a.shape, b.shape[2]
    a, c = a if a.strides[2] == 1 else frame.copy(a), frame.new(a.dtype, (batch, rows, columns))
    fields = [*map(text, (batch, rows, columns, depth)), address(a), *map(text, a.strides), address(b)]
    fields += [*map(text, b.strides), address(c), *map(text, c.strides[:2]), "false"]
    kernel = f"stream<{memory_type(a.dtype)}, {0 if b.strides[2] == 1 else min(code.dims.hint(rows), 4)}>"
    code.add(f"if ({kernel}(call, threads, {{{', '.join(fields)}}})) return {RAISED};", [a, b], [c])
    return c


def _best_way(code: Code, a: View, b: View) -> _Way:
    rows, columns = a.shape[1], b.shape[2]
    costs = {
        _Way.SUM: _cost_as_sum(code, a, b) if a.dtype.is_floating_point else 0,
        _Way.PLAIN: _cost(code, a, b),
        _Way.TRANSPOSED: _cost(code, transposed(b), transposed(a)),
    }
    costs[_Way.TRANSPOSED] += 0 if 1 in (rows, columns) else code.dims.hint(rows, columns)
    return min(costs, key=costs.__getitem__)


def _in_working_dtype(code: Code, x: View) -> View:
    if working_dtype(x.dtype) == x.dtype:
        return x
    with code.as_early_as(x) as scope:
        if (x, "wider") not in scope.derived:
            scope.derived[x, "wider"] = Frame(code, ()).copy(converted(x, working_dtype(x.dtype)))
        return scope.derived[x, "wider"]


def _cost(code: Code, a: View, b: View) -> float:
    """Cycles for one product of the batch, roughly."""
    rows, depth, columns = (code.dims.hint(size) for size in (*a.shape[1:], b.shape[2]))
    vectors = math.ceil(columns / 8)
    packing = 0 if code.is_invariant(b) or _is_readable(code, a, b) else vectors * (2 if b.strides[2] == 1 else 10)
    # An addition takes four cycles, and two start in each.
    return depth * (max(rows * vectors / 2, 4) + packing) + 20


def _cost_as_sum(code: Code, a: View, b: View) -> float:
    rows, depth, columns = (code.dims.hint(size) for size in (*a.shape[1:], b.shape[2]))
    if a.shape[2] in (0, 1) or 0 in (rows, columns):
        return 0
    if 1 not in (a.shape[1], b.shape[2]):
        is_narrow = columns < FEWEST_LANES and a.strides[2] == 1 and (b.strides[1] == 1 or code.is_invariant(b))
        return rows * columns * (depth / 6 + 5) if is_narrow else math.inf
    matrix = b if a.shape[1] == 1 else transposed(a)
    return rows * columns * (depth / 6 + (5 if matrix.strides[1] == 1 else 0))


def _is_readable(code: Code, a: View, b: View) -> bool:
    columns, itemsize = b.shape[2], b.dtype.itemsize
    if b.strides[2] != 1 or not isinstance(columns, int) or columns * itemsize % _VECTOR:
        return False
    if b.strides[1] == columns and columns * itemsize <= _PANEL:
        return True
    span = abs(code.dims.hint(b.shape[1], b.strides[1])) * itemsize
    return span <= _FIRST_CACHE or (code.dims.hint(a.shape[1]) <= _FEW_ROWS and not code.is_invariant(b))


def _padded(code: Code, columns: Dim, dtype: torch.dtype) -> Dim:
    panel = _PANEL // dtype.itemsize
    if isinstance(columns, int):
        return -(-columns // panel) * panel
    return columns + panel


def _packed(code: Code, b: View) -> View:
    """Once for each value that `b` takes. The result has a row for each matrix."""
    b = b if b.strides[0] != 0 else sliced(b, 0, 0, 1)
    with code.as_early_as(b) as scope:
        if (b, "panels") not in scope.derived:
            batch, depth, columns = b.shape
            scope.derived[b, "panels"] = panels = code.new(b.dtype, (batch, depth * _padded(code, columns, b.dtype)))
            source = f"{address(b)} + m * {text(b.strides[0])}, {text(b.strides[1])}, {text(b.strides[2])}"
            call = f"pack({text(depth)}, {text(columns)}, {source}, {address(panels)} + m * {text(panels.shape[1])});"
            code.add(f"for (long m = 0; m < {text(batch)}; ++m) {call}", [b], [panels], math.prod(b.shape))
        return scope.derived[b, "panels"]


def _is_narrow(b: Value) -> bool:
    return isinstance(b.shape[-1], int) and b.shape[-1] * b.dtype.itemsize <= _PANEL


def _in_rows(code: Code, b: Value) -> View:
    """A copy whose rows fill whole vectors, made once for each value that `b` takes."""
    lanes, columns = _VECTOR // b.dtype.itemsize, b.shape[-1]
    with code.as_early_as(b) if isinstance(b, View) else contextlib.nullcontext(Scope("")) as scope:
        if (key := (views(b)[0] if views(b) else position(0), "rows")) not in scope.derived:
            whole = code.new(b.dtype, (*b.shape[:-1], -(-columns // lanes) * lanes if _is_narrow(b) else columns))
            if whole.shape != b.shape:
                store(code, whole, constant(0, b.dtype))
            scope.derived[key] = sliced(whole, len(b.shape) - 1, 0, columns)
            store(code, scope.derived[key], b)
        return scope.derived[key]


def _offsets(code: Code, x: View, dims: slice) -> View:
    """Where the elements of these dimensions lie."""
    places = position(0, x.shape[dims], x.strides[dims])
    with code.as_early_as(places) as scope:
        if (places, "offsets") not in scope.derived:
            scope.derived[places, "offsets"] = Frame(code, ()).copy(places)
        return scope.derived[places, "offsets"]


def gathered_product(frame: Frame, a: View, b: Value, rows: int) -> View:
    """A batch of products in which several dimensions make up the `rows`, and several the depth, at any strides."""
    code, batch, columns = frame.code, a.shape[0], b.shape[-1]
    shape = (batch, math.prod(a.shape[1 : rows + 1]), math.prod(b.shape[1:-1]))
    right = try_reshaped(b, (batch, shape[2], columns)) if isinstance(b, View) else None
    is_laid_out = right is not None and (not _is_narrow(right) or _is_readable(code, a, right))
    if right is None or not is_laid_out:
        right = cast(View, try_reshaped(_in_rows(code, b), (batch, shape[2], columns)))
    tables = [_offsets(code, a, slice(1, rows + 1)), _offsets(code, a, slice(rows + 1, None))]
    c = frame.new(a.dtype, (*a.shape[1 : rows + 1], batch, columns))
    c = permuted(c, [rows, *range(rows), rows + 1])
    left = View(a.buffer, a.dtype, shape, (a.strides[0], 0, 0), a.offset)
    _call_kernel(code, left, right, cast(View, try_reshaped(c, (*shape[:2], columns))), _is_narrow(b), tables=tables)
    return c


def _multiply(frame: Frame, a: View, b: View, destination: View | None, *, adds: bool = False) -> View:
    code = frame.code
    (batch, rows, _), columns = a.shape, b.shape[2]
    if not isinstance(columns, int):
        c = sliced(frame.new(a.dtype, (batch, rows, _padded(code, columns, a.dtype))), 2, 0, columns)
    elif destination is not None and destination.is_contiguous and destination.dtype == a.dtype:
        c = cast(View, try_reshaped(destination, (batch, rows, columns)))
    else:
        c = frame.new(a.dtype, (batch, rows, columns))
    is_readable = _is_readable(code, a, b)
    if not is_readable and _is_narrow(b):
        b, is_readable = _in_rows(code, b if b.strides[0] != 0 else sliced(b, 0, 0, 1)), True
    _call_kernel(code, a, b, c, is_readable, adds=adds)
    return c


def _call_kernel(
    code: Code, a: View, b: View, c: View, is_readable: bool, *, adds: bool = False, tables: Sequence[View] = ()
) -> None:
    """`tables` have the offsets of the rows of `a` and of its steps, where those are not evenly spaced."""
    kind, (batch, rows, depth), columns = memory_type(a.dtype), a.shape, b.shape[2]
    if is_readable:
        steps = [text(b.strides[1]), f"PANEL<{kind}>"]
    else:
        b, steps = _packed(code, b), [f"PANEL<{kind}>", f"PANEL<{kind}> * {text(depth)}"]
    fields = [*map(text, (batch, rows, columns, depth)), address(a), *map(text, a.strides)]
    fields += [address(b), text(b.strides[0]), *steps, address(c), *map(text, c.strides[:2]), str(adds).lower()]
    known_rows = "GATHERED" if tables else rows if isinstance(rows, int) and rows <= _TILE_ROWS else 0
    kernel = f"multiply<{kind}, {known_rows}, {columns if isinstance(columns, int) else 0}>"
    arguments = ", ".join([*fields, *map(address, tables)])
    code.add(f"if ({kernel}(call, threads, {{{arguments}}})) return {RAISED};", [a, b, *tables], [c])
