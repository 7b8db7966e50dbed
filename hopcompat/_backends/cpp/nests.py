"""Writes the loop nests that compute a formula: into memory, or into a sum or the like."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from hopcompat._backends.cpp.code import Code, address
from hopcompat._backends.cpp.dims import Dim, text, variables
from hopcompat._backends.cpp.schedule import FEWEST_LANES, Schedule, schedule, width
from hopcompat._backends.cpp.values import (
    ARITHMETIC,
    Formula,
    Lookup,
    Value,
    View,
    constant,
    expanded,
    memory_type,
    parts,
    reads,
    restrided,
    substituted,
    views,
)
from hopcompat._ir.layouts import Order

# A thread is worth waking for this many operations on elements.
_WORK_FOR_A_THREAD = 2**18
# A nest of up to this many elements is inlined, so that its values can stay in registers.
_TINY = 16
# The terms of a long fold are computed this many at a time, and then folded.
_TERMS = 256
_MOST_IN_LANES = 4096  # terms that are added up in their own precision
# Totals stay in registers for rows of up to this length, or if the terms are this few.
_SHORT_ROW, _FEW_TERMS = 64, 2**14


class Fold(NamedTuple):
    function: str
    start: float


SUM = Fold("sum", 0)
PRODUCT = Fold("product", 1)
MAXIMUM = Fold("maximum", -math.inf)
MINIMUM = Fold("minimum", math.inf)


class _Axis(NamedTuple):
    size: Dim
    strides: dict[View, Dim]


def store(code: Code, target: Value, value: Value, *, overlaps: bool = False) -> None:
    """`target` is a view or a lookup. Where it meets an element twice, the later value stays.

    With `overlaps` a view may do so although none of its strides is zero, as windows do.
    """
    if 0 in target.shape:
        return
    value, written = expanded(value, target.shape), views(target)[0]
    if isinstance(value, View) and isinstance(target, View) and _transposed(code, target, value):
        return
    is_plain = isinstance(target, View) and not target.repeats_elements and not isinstance(value, View)
    plan = schedule(code, written, value) if is_plain else Schedule(_in_memory_order(code, written), 1)
    if written in plan.copied and not (overlaps or reads(value, written.buffer)):
        store(code, temporary := _like(code, written, plan), value)
        return store(code, target, temporary)
    nest = _Nest(code, target, _with_copies(code, value, plan, written), plan.order)
    nest.put(len(nest.axes), f"{nest.element(target)} = {_narrowed(nest.value, target.dtype)};")
    apart = [axis.strides[written] != 0 for axis in nest.axes]
    if isinstance(target, View) and all(apart) and not reads(value, written.buffer) and nest.has_odd_rows:
        nest.in_blocks(len(nest.axes) - 1)
    nest.finish(in_vectors=all(apart[-1:]), in_parallel=all(apart[:1]) and not overlaps)


def fold(code: Code, target: View, value: Value, how: Fold) -> None:
    """`target` has one element along the dimensions that are folded, and the dtype of `value` or a wider one."""
    start = _start(how, target.dtype)
    if 0 in value.shape:
        return store(code, target, start)
    spread = expanded(target, value.shape)
    folded = [dim for dim, size in enumerate(value.shape) if size != target.shape[dim]]
    plan = schedule(code, spread, value, folded)
    value, order = _with_copies(code, value, plan, spread), plan.order
    outer, inner = order[: len(order) - plan.inner], order[len(order) - plan.inner :]
    row, is_across = math.prod(value.shape[dim] for dim in inner), any(dim in folded for dim in inner)
    in_lanes = bool(folded) and isinstance(row, int) and row >= FEWEST_LANES
    terms = row * math.prod(value.shape[dim] for dim in outer if dim in folded)
    if is_across:
        in_lanes = in_lanes and row <= _MOST_IN_LANES
    else:
        in_lanes = in_lanes and (row <= _SHORT_ROW or code.dims.hint(terms) <= _FEW_TERMS)
    if in_lanes or is_across:
        order = (*sorted(outer, key=folded.__contains__), *inner)
    nest = _Nest(code, spread, value, order)
    kept = [number for number, axis in enumerate(nest.axes, 1) if axis.strides[spread] != 0]
    is_known = bool(nest.axes) and isinstance(nest.axes[-1].size, int)
    if not (in_lanes and is_known):
        if len(kept) < max(kept, default=0):
            store(code, target, start)
        _fold_by_terms(nest, spread, value, how, kept)
    elif is_across and nest.axes[-1].size <= _MOST_IN_LANES:
        _fold_across_lanes(nest, spread, value, how, len(kept))
    elif is_across:
        _fold_by_terms(nest, spread, value, how, kept)
    else:
        _fold_in_lanes(nest, spread, how, len(kept) - 1)
    nest.finish(in_vectors=True, in_parallel=1 in kept)


def _fold_by_terms(nest: _Nest, target: View, value: Value, how: Fold, kept: Sequence[int]) -> None:
    """For any sizes. Where a folded loop is outside a kept one, the totals are in memory."""
    depth, element, kind = max(kept, default=0), nest.element(target), memory_type(target.dtype)
    nest.put(depth, f"{kind} total = {element if len(kept) < depth else nest.name(_start(how, target.dtype))[0]};")
    nest.after[depth].append(f"{element} = total;")
    if depth == len(nest.axes) or (isinstance(size := nest.axes[-1].size, int) and size < FEWEST_LANES):
        nest.put(len(nest.axes), f"total = {how.function}<{kind}>({nest.value}, total);")
        return
    nest.put(0, f"{memory_type(value.dtype)} terms[{_TERMS}];")
    nest.put(len(nest.axes), f"terms[lane] = {nest.value};")
    nest.after_terms = f"total = {how.function}<{kind}>(folded(terms, count, {_as_lambda(how)}), total);"


def _fold_across_lanes(nest: _Nest, target: View, value: Value, how: Fold, depth: int) -> None:
    """The innermost loop is folded. Each lane has a total of its own, and those are folded last."""
    kind, own, inner = memory_type(target.dtype), memory_type(value.dtype), len(nest.axes) - 1
    while inner > depth and isinstance(count := math.prod(a.size for a in nest.axes[inner - 1 :]), int):
        if count > _MOST_IN_LANES:
            break
        inner -= 1
    start, lanes = nest.name(_start(how, value.dtype))[0], nest.in_blocks(len(nest.axes) - 1)
    nest.put(depth, f"{kind} total = {start};")
    nest.put(inner, f"Totals<{own}, {lanes}> totals({start});")
    term = f"lane >= repeated ? {nest.value} : {start}" if nest.has_odd_rows and how in (SUM, PRODUCT) else nest.value
    nest.put(len(nest.axes), f"totals.of[lane] = {how.function}<{own}>({term}, totals.of[lane]);")
    nest.after[inner].append(f"total = {how.function}<{kind}>(totals.folded({_as_lambda(how)}), total);")
    nest.after[depth].append(f"{nest.element(target)} = total;")


def _fold_in_lanes(nest: _Nest, target: View, how: Fold, depth: int) -> None:
    """The innermost loop is kept. A block of its totals stays in registers while the folded loops run."""
    kind, start, lanes = memory_type(target.dtype), nest.name(_start(how, target.dtype))[0], nest.in_blocks(depth)
    nest.put(len(nest.axes), f"totals.of[lane] = {how.function}<{kind}>({nest.value}, totals.of[lane]);")
    nest.around_block = (
        [f"Totals<{kind}, {lanes}> totals({start});"],
        nest.lanes([f"{nest.element(target)} = totals.of[lane];"]),
    )


def accumulate(code: Code, target: View, value: Value, how: Fold) -> None:
    """Running totals along the last dimension, in the dtype of `value`."""
    if 0 in value.shape:
        return
    nest = _Nest(code, target, value, None)
    depth = len(nest.axes)
    nest.put(depth - 1, f"{ARITHMETIC[value.dtype]} total = {nest.name(_start(how, value.dtype))[0]};")
    nest.put(depth, f"total = {how.function}(total, {nest.value});")
    nest.put(depth, f"{nest.element(target)} = {_narrowed('total', target.dtype)};")
    nest.finish(in_vectors=False, in_parallel=depth > 1)


def _as_lambda(how: Fold) -> str:
    return f"[](auto a, auto b) {{ return {how.function}(a, b); }}"


def _start(how: Fold, dtype: torch.dtype) -> Value:
    if math.isinf(how.start) and not dtype.is_floating_point:
        return constant(torch.iinfo(dtype).max if how.start > 0 else torch.iinfo(dtype).min, dtype)
    return constant(how.start, dtype)


def _narrowed(name: str, dtype: torch.dtype) -> str:
    return f"narrowed({name})" if dtype == torch.bfloat16 else name


def _in_memory_order(code: Code, view: View) -> Order:
    dims = [dim for dim, size in enumerate(view.shape) if size != 1]
    return tuple(sorted(dims, key=lambda dim: -(abs(code.dims.hint(view.strides[dim])) or math.inf)))


def _like(code: Code, view: View, plan: Schedule) -> View:
    """New memory, in the order of the loops. It repeats what `view` repeats, except along the vectors."""
    inner = plan.order[len(plan.order) - plan.inner :]
    shape = tuple(
        size if stride != 0 or dim in inner else 1 for dim, (size, stride) in enumerate(zip(view.shape, view.strides))
    )
    return code.new(view.dtype, shape, (*(dim for dim in range(len(shape)) if dim not in plan.order), *plan.order))


def _with_copies(code: Code, value: Value, plan: Schedule, written: View) -> Value:
    """Each copy is made once for each value that its source takes."""
    copies: dict[View, View] = {}
    for view in (view for view in plan.copied if view.buffer is not written.buffer):
        copy = _like(code, view, plan)
        source = restrided(view, copy.shape, lambda strides: (strides, 0))
        with code.as_early_as(source, if_small=True) as scope:
            if (source, copy.strides) not in scope.derived:
                store(code, copy, source)
                scope.derived[source, copy.strides] = copy
            copies[view] = expanded(scope.derived[source, copy.strides], view.shape)
    return substituted(value, copies) if copies else value


def _transposed(code: Code, target: View, source: View) -> bool:
    """Copies a block at a time, if the two have different dimensions side by side. Returns whether they have."""
    if source.buffer in (None, target.buffer) or source.dtype != target.dtype or target.dtype.itemsize not in (4, 8):
        return False
    if 1 not in target.strides or 1 not in source.strides or target.strides.index(1) == source.strides.index(1):
        return False
    nest = _Nest(code, target, None, _in_memory_order(code, target), [source])
    columns, rows = (next((a for a in nest.axes if a.strides[view] == 1), None) for view in (target, source))
    if columns is None or rows is None or rows is columns or target.repeats_elements:
        return False
    side = min(code.dims.hint(rows.size), code.dims.hint(columns.size))
    if side < FEWEST_LANES:
        return False
    nest.axes = [axis for axis in nest.axes if axis is not rows and axis is not columns]
    ends = ", ".join(f"&{nest.element(v)}, {text(axis.strides[v])}" for v, axis in ((source, columns), (target, rows)))
    nest.put(len(nest.axes), f"transpose<{min(width(side), 8)}>({text(columns.size)}, {text(rows.size)}, {ends});")
    nest.finish(in_vectors=False, in_parallel=True)
    return True


class _Nest:
    """One function. Each part of a formula is computed in the outermost loop that it depends on."""

    def __init__(
        self, code: Code, target: Value, value: Value | None, order: Order | None, others: Sequence[View] = ()
    ) -> None:
        """Without an `order`, the loops are the dimensions as they stand."""
        self._code, self._written = code, views(target)[0]
        self._views = list(dict.fromkeys([*views(target), *(views(value) if value else ()), *others]))
        self._elements = math.prod(target.shape)
        self._work = self._elements * (sum(1 for _ in parts(value)) if value else 1)
        self.axes = [_Axis(size, {v: v.strides[dim] for v in self._views}) for dim, size in enumerate(target.shape)]
        if order is not None:
            self.axes = _merged([self.axes[dim] for dim in order])
        self._sizes = variables(size for axis in self.axes for size in (axis.size, *axis.strides.values()))
        self._before: list[list[str]] = [[] for _ in range(len(self.axes) + 1)]
        self.after: list[list[str]] = [[] for _ in range(len(self.axes) + 1)]
        self.after_terms = ""  # If set, the innermost loop fills `terms` a part at a time, and this follows each.
        self._blocks: int | None = None  # inside how many loops the innermost one is cut into blocks of lanes
        self.around_block: tuple[list[str], list[str]] = [], []
        self._names: dict[Value, tuple[str, int]] = {}
        self.value = self.name(value)[0] if value else ""

    @property
    def has_odd_rows(self) -> bool:
        """Whether the innermost loop is known to leave elements over that fill no vector."""
        size = self.axes[-1].size if self.axes else 1
        return isinstance(size, int) and size % width(size) != 0

    def in_blocks(self, depth: int) -> str:
        """Cuts the innermost loop into blocks, of which the last starts early so that it is whole. Returns their width.

        In the last block, the first `repeated` lanes have been met before.
        """
        self._blocks = depth
        return self._width

    @property
    def _width(self) -> str:
        return f"block_width({width(int(self.axes[-1].size))})"

    def lanes(self, body: list[str]) -> list[str]:
        index = f"const long i{len(self.axes) - 1} = first + lane;"
        return ["#pragma omp simd", f"for (int lane = 0; lane < {self._width}; ++lane) {{", index, *body, "}"]

    def put(self, depth: int, line: str) -> None:
        self._before[depth].append(line)

    def name(self, value: Value) -> tuple[str, int]:
        """The variable that holds `value`, and inside how many loops it is set."""
        if value not in self._names:
            operands = value.operands[isinstance(value, Lookup) :] if isinstance(value, Formula) else ()
            named = [self.name(operand) for operand in operands]
            depths = [depth for _, depth in named]
            if isinstance(value, Formula) and not isinstance(value, Lookup):
                expression = _narrowed(value.template.format(*(name for name, _ in named)), value.dtype)
            else:
                expression, view = self.element(value), views(value)[0]
                depths += [depth for depth, axis in enumerate(self.axes, 1) if axis.strides[view] != 0]
                depths += [len(self.axes)] if view.buffer is self._written.buffer else []
            self._names[value] = name, depth = f"t{len(self._names)}", max(depths, default=0)
            expression = f"widened({expression})" if value.dtype == torch.bfloat16 else expression
            self.put(depth, f"const {ARITHMETIC.get(value.dtype, 'auto')} {name} = {expression};")
        return self._names[value]

    def element(self, value: Value) -> str:
        view = views(value)[0]
        terms = [f"i{i} * {text(axis.strides[view])}" for i, axis in enumerate(self.axes) if axis.strides[view] != 0]
        terms += [self.name(value.operands[1])[0]] if isinstance(value, Lookup) else []
        name, index = f"p{self._views.index(view)}", " + ".join(terms) or "0"
        return f"{name} + {index}" if view.buffer is None else f"{name}[{index}]"

    def finish(self, *, in_vectors: bool, in_parallel: bool) -> None:
        """The flags say whether the trips of the innermost loop, and of the outermost, are independent."""
        is_small = isinstance(self._work, int) and self._work < 2 * _WORK_FOR_A_THREAD
        shared = in_parallel and bool(self.axes) and not is_small and self._blocks != 0
        body = self._loops(in_vectors, shared)
        if shared:
            # A local copy of the captures. A store might overwrite the shared one, which would rule out vectors.
            body = f"[=]() __attribute__((always_inline)) {{\n{body}\n}}();"
            shares = f"{text(self._work)} / {_WORK_FOR_A_THREAD}"
            body = f"parallel(threads, {text(self.axes[0].size)}, {shares}, [=](long begin, long end) {{\n{body}\n}});"
        arguments = {"const Threads& threads": "threads"} if shared else {}
        for number, view in enumerate(self._views):
            kind = "long" if view.buffer is None else f"{memory_type(view.dtype)}*"
            arguments[f"{kind} p{number}"] = text(view.offset) if view.buffer is None else address(view)
        arguments.update({f"long {size}": str(size) for size in self._sizes})
        linkage = "INLINE" if self._is_tiny else "OUTLINE"
        name = self._code.function(f"{linkage} void NAME({', '.join(arguments)}) {{\n{body}\n}}")
        self._code.add(f"{name}({', '.join(arguments.values())});", self._views, [self._written], self._work)

    def _loops(self, in_vectors: bool, shared: bool) -> str:
        body: list[str] = []
        for i, axis in reversed(list(enumerate(self.axes))):
            begin, end = ("begin", "end") if shared and i == 0 else ("0", text(axis.size))
            is_innermost = i == len(self.axes) - 1
            body = [*self._before[i + 1], *body, *self.after[i + 1]]
            if is_innermost and self._blocks is not None:
                body = self.lanes(body)
            elif is_innermost and self.after_terms:
                count = f"const long count = lesser({_TERMS}L, {end} - first);"
                lanes = ["for (long lane = 0; lane < count; ++lane) {", f"const long i{i} = first + lane;", *body, "}"]
                header = f"for (long first = 0; first < {end}; first += {_TERMS}) {{"
                body = [header, count, "#pragma omp simd", *lanes, self.after_terms, "}"]
            else:
                pragma = ["#pragma omp simd"] if is_innermost and in_vectors else []
                if isinstance(axis.size, int) and axis.size < FEWEST_LANES and (is_innermost or self._is_tiny):
                    pragma = [f"#pragma GCC unroll {FEWEST_LANES}"]
                body = [*pragma, f"for (long i{i} = {begin}; i{i} < {end}; ++i{i}) {{", *body, "}"]
            if i == self._blocks:
                body = self._block_loop([*self.around_block[0], *body, *self.around_block[1]])
        return "\n".join([*self._before[0], *body, *self.after[0]])

    @property
    def _is_tiny(self) -> bool:
        return isinstance(self._elements, int) and self._elements <= _TINY

    def _block_loop(self, body: list[str]) -> list[str]:
        size, lanes = text(self.axes[-1].size), self._width
        first = f"lesser(block, {size} - {lanes})" if self.has_odd_rows else "block"
        start = f"const long first = {first}; const int repeated = block - first;"
        return [f"for (long block = 0; block < {size}; block += {lanes}) {{", start, *body, "}"]


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """Neighbours that every view walks as one become one."""
    merged: list[_Axis] = []
    for axis in (axis for axis in axes if axis.size != 1):
        if merged and all(merged[-1].strides[view] == stride * axis.size for view, stride in axis.strides.items()):
            merged[-1] = _Axis(merged[-1].size * axis.size, axis.strides)
        else:
            merged.append(axis)
    return merged
