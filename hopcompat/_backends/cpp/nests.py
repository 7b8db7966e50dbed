"""Loop nests that compute a formula: into memory, or into a sum or the like."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from hopcompat._backends.cpp.code import Code, address
from hopcompat._backends.cpp.dims import Dim, text, variables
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
    views,
)

# A thread is worth waking for this many operations on elements.
_WORK_FOR_A_THREAD = 2**18
# Nests of up to this many elements are inlined.
_TINY = 4
# The terms of a fold are computed this many at a time, and then folded.
_TERMS = 256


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


def store(code: Code, target: Value, value: Value) -> None:
    """`target` is a view or a lookup. Where a lookup meets an element twice, the later value stays."""
    if 0 in target.shape:
        return
    nest = _Nest(code, target, expanded(value, target.shape), views(target)[0])
    nest.put(len(nest.axes), f"{nest.element(target)} = {_narrowed(nest.value, target.dtype)};")
    apart = [axis.strides[views(target)[0]] != 0 for axis in nest.axes]
    nest.finish(in_vectors=all(apart[-1:]), in_parallel=all(apart[:1]))


def fold(code: Code, target: View, value: Value, how: Fold) -> None:
    """`target` has one element along the dimensions that are folded, and the dtype of `value` or a wider one."""
    start = _start(how, target.dtype)
    if 0 in value.shape:
        return store(code, target, start)
    spread = expanded(target, value.shape)
    widest = max([*views(value), spread], key=lambda view: sum(stride != 0 for stride in view.strides))
    nest = _Nest(code, spread, value, widest)
    kept = [number for number, axis in enumerate(nest.axes, 1) if axis.strides[spread] != 0]
    depth, element = max(kept, default=0), nest.element(spread)
    resumes = len(kept) < depth
    if resumes:
        store(code, target, start)
    kind = memory_type(target.dtype)
    nest.put(depth, f"{kind} total = {element if resumes else nest.name(start)[0]};")
    nest.after[depth].append(f"{element} = total;")
    if depth == len(nest.axes):
        nest.put(depth, f"total = {how.function}<{kind}>(total, {nest.value});")
    else:
        terms = f"folded(terms, count, [](auto a, auto b) {{ return {how.function}(a, b); }})"
        nest.put(0, f"{memory_type(value.dtype)} terms[{_TERMS}];")
        nest.put(len(nest.axes), f"terms[lane] = {nest.value};")
        nest.after_terms = f"total = {how.function}<{kind}>(total, {terms});"
    nest.finish(in_vectors=True, in_parallel=1 in kept)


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


def _start(how: Fold, dtype: torch.dtype) -> Value:
    if math.isinf(how.start) and not dtype.is_floating_point:
        return constant(torch.iinfo(dtype).max if how.start > 0 else torch.iinfo(dtype).min, dtype)
    return constant(how.start, dtype)


def _narrowed(name: str, dtype: torch.dtype) -> str:
    return f"narrowed({name})" if dtype == torch.bfloat16 else name


class _Nest:
    """One function. Each part of a formula is computed in the outermost loop that it depends on."""

    def __init__(self, code: Code, target: Value, value: Value, leading: View | None) -> None:
        """The loops follow the memory of `leading`. Without it they are the dimensions as they stand."""
        self._code, self._written = code, views(target)[0]
        self._views = list(dict.fromkeys(views(target) + views(value)))
        self._elements = math.prod(target.shape)
        self._work = self._elements * sum(1 for _ in parts(value))
        self.axes = [_Axis(size, {v: v.strides[dim] for v in self._views}) for dim, size in enumerate(target.shape)]
        if leading is not None:
            self.axes = _merged(sorted(self.axes, key=lambda axis: -self._distance(axis, leading)))
        self._before: list[list[str]] = [[] for _ in range(len(self.axes) + 1)]
        self.after: list[list[str]] = [[] for _ in range(len(self.axes) + 1)]
        self.after_terms = ""  # If set, the innermost loop fills `terms` a part at a time, and this follows each.
        self._names: dict[Value, tuple[str, int]] = {}
        self.value = self.name(value)[0]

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
        shared = in_parallel and bool(self.axes) and not is_small
        body = self._loops(in_vectors, shared)
        if shared:
            # A local copy of the captures. A store might overwrite the shared one, which would rule out vectors.
            body = f"[=]() __attribute__((always_inline)) {{\n{body}\n}}();"
            shares = f"{text(self._work)} / {_WORK_FOR_A_THREAD}"
            body = f"parallel(threads, {text(self.axes[0].size)}, {shares}, [=](long begin, long end) {{\n{body}\n}});"
        sizes = variables([self._elements, *(stride for axis in self.axes for stride in axis.strides.values())])
        arguments = {"const Threads& threads": "threads"} if shared else {}
        for number, view in enumerate(self._views):
            kind = "long" if view.buffer is None else f"{memory_type(view.dtype)}*"
            arguments[f"{kind} p{number}"] = text(view.offset) if view.buffer is None else address(view)
        arguments.update({f"long {size}": str(size) for size in sizes})
        linkage = "INLINE" if isinstance(self._elements, int) and self._elements <= _TINY else "OUTLINE"
        name = self._code.function(f"{linkage} void NAME({', '.join(arguments)}) {{\n{body}\n}}")
        self._code.add(f"{name}({', '.join(arguments.values())});", self._views, [self._written], self._work)

    def _loops(self, in_vectors: bool, shared: bool) -> str:
        body: list[str] = []
        for i, axis in reversed(list(enumerate(self.axes))):
            begin, end = ("begin", "end") if shared and i == 0 else ("0", text(axis.size))
            is_innermost = i == len(self.axes) - 1
            pragma = ["#pragma omp simd"] if is_innermost and in_vectors else []
            body = [*self._before[i + 1], *body, *self.after[i + 1]]
            if is_innermost and self.after_terms:
                is_short = isinstance(axis.size, int) and axis.size <= _TERMS
                count = f"const long count = {end if is_short else f'lesser({_TERMS}L, {end} - first)'};"
                lanes = ["for (long lane = 0; lane < count; ++lane) {", f"const long i{i} = first + lane;", *body, "}"]
                body = [
                    f"for (long first = 0; first < {end}; first += {_TERMS}) {{",
                    count,
                    *pragma,
                    *lanes,
                    self.after_terms,
                    "}",
                ]
            else:
                body = [*pragma, f"for (long i{i} = {begin}; i{i} < {end}; ++i{i}) {{", *body, "}"]
        return "\n".join([*self._before[0], *body, *self.after[0]])

    def _distance(self, axis: _Axis, leading: View) -> float:
        return abs(self._code.dims.hint(axis.strides[leading])) or math.inf


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """Neighbours that every view walks as one become one."""
    merged: list[_Axis] = []
    for axis in (axis for axis in axes if axis.size != 1):
        if merged and all(merged[-1].strides[view] == stride * axis.size for view, stride in axis.strides.items()):
            merged[-1] = _Axis(merged[-1].size * axis.size, axis.strides)
        else:
            merged.append(axis)
    return merged
