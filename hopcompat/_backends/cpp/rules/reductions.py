"""Sums, extremes and running totals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from hopcompat._backends.cpp.code import address
from hopcompat._backends.cpp.frame import Frame
from hopcompat._backends.cpp.nests import MAXIMUM, MINIMUM, PRODUCT, SUM, Fold, accumulate, fold
from hopcompat._backends.cpp.rules.table import rule, working_dtype
from hopcompat._backends.cpp.schedule import order_for
from hopcompat._backends.cpp.values import Value, View, converted, formula, permuted, position
from hopcompat._ir.records import spec

Which = Sequence[int] | int | None

# Longer sums of floats are taken in double precision.
_LONGEST_IN_FLOAT = 1024
_KEYS = {torch.float32: torch.int32, torch.float64: torch.int64}


def folded(frame: Frame, x: Value, which: Which, how: Fold) -> Value:
    """The dimensions stay, with one element each."""
    dims = _dims(x, which)
    if how in (MAXIMUM, MINIMUM) and x.dtype.is_floating_point:
        # As integers that are in the same order. Each comparison of floats would wait long for the one before.
        wide = converted(x, working_dtype(x.dtype))
        keys = formula(f"as_key<{int(how is MAXIMUM)}>({{0}})", _KEYS[wide.dtype], wide)
        return converted(formula("from_key({0})", wide.dtype, folded(frame, keys, dims, how)), x.dtype)
    count = math.prod(x.shape[dim] for dim in dims)
    terms = dtype = torch.uint8 if x.dtype == torch.bool else working_dtype(x.dtype)
    if dtype == torch.float32 and how is SUM and not (isinstance(count, int) and count <= _LONGEST_IN_FLOAT):
        dtype = torch.float64
    if x.dtype == torch.bool:
        how = {SUM: MAXIMUM, PRODUCT: MINIMUM}.get(how, how)
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(x.shape))
    total = frame.new(dtype, shape, order_for(frame.code, shape, x, dims))
    fold(frame.code, total, converted(x, terms), how)
    return converted(total, x.dtype)


def fail_if_any(frame: Frame, wrong: Value, error: type[Exception], message: str) -> None:
    flag = frame.new(torch.uint8, (1,) * len(wrong.shape))
    fold(frame.code, flag, converted(wrong, torch.uint8), MAXIMUM)
    frame.code.fail_if(f"*({address(flag)})", error, message, [flag])


def _dims(x: Value, which: Which) -> list[int]:
    chosen = [which] if isinstance(which, int) else which or range(len(x.shape))
    return [dim % len(x.shape) for dim in chosen] if x.shape else []


def _results(frame: Frame, node: Node, *values: Value) -> list[Value]:
    shape = frame.shape(node if "spec" in node.meta else next(iter(node.users)))
    return [frame.reshaped(value, shape) for value in values]


def _name(node: Node) -> str:
    return str(node.target).split(".")[1]


@rule("sum.dim_IntList prod.dim_int prims.sum")
def _sum(frame: Frame, node: Node, x: Value, dims: Which, *_: object) -> Value:
    how = SUM if _name(node) == "sum" else PRODUCT
    return _results(frame, node, folded(frame, converted(x, spec(node).dtype), dims, how))[0]


@rule("sum.default prod.default")
def _sum_all(frame: Frame, node: Node, x: Value, *_: object) -> Value:
    return _sum(frame, node, x, None)


def _average(frame: Frame, x: Value, dims: Which, correction: float = 0) -> Value:
    count = position(math.prod(x.shape[dim] for dim in _dims(x, dims)))
    divisor = formula(f"greater({{0}} - {float(correction).hex()}, 0.0)", x.dtype, count)
    return formula("{0} / {1}", x.dtype, folded(frame, x, dims, SUM), divisor)


@rule("mean.dim")
def _mean(frame: Frame, node: Node, x: Value, dims: Which, *_: object) -> Value:
    dtype = spec(node).dtype
    return _results(frame, node, converted(_average(frame, converted(x, working_dtype(dtype)), dims), dtype))[0]


@rule("mean.default")
def _mean_all(frame: Frame, node: Node, x: Value, *_: object) -> Value:
    return _mean(frame, node, x, None)


@rule("var.correction var_mean.correction")
def _variance(frame: Frame, node: Node, x: Value, dims: Which, correction: float | None, keep: bool) -> Any:
    if not isinstance(correction, (int, float, type(None))):
        return None
    wide = frame.cheap(converted(x, working_dtype(x.dtype)))
    mean = frame.copy(_average(frame, wide, dims))
    squares = formula("({0} - {1}) * ({0} - {1})", wide.dtype, wide, mean)
    variance = _average(frame, squares, dims, 1 if correction is None else correction)
    results = _results(frame, node, converted(variance, x.dtype), converted(mean, x.dtype))
    return results if _name(node) == "var_mean" else results[0]


@rule("amax amin max.default min.default")
def _extreme(frame: Frame, node: Node, x: Value, dims: Which = None, *_: object) -> Value:
    return _results(frame, node, folded(frame, x, dims, MAXIMUM if "max" in _name(node) else MINIMUM))[0]


@rule("all.default all.dim all.dims any.default any.dim any.dims")
def _truth(frame: Frame, node: Node, x: Value, dims: Which = None, *_: object) -> Value:
    x = converted(x, torch.bool)
    if dims != []:
        x = folded(frame, x, dims, MAXIMUM if _name(node) == "any" else MINIMUM)
    return _results(frame, node, converted(x, spec(node).dtype))[0]


@rule("argmax argmin max.dim min.dim")
def _where_extreme(frame: Frame, node: Node, x: Value, dim: int | None, keep: bool) -> Value | list[Value]:
    """The first position, and a NaN beats every number."""
    if dim is None or not x.shape:
        x, dim = frame.reshaped(x, (math.prod(x.shape),)), 0
    x = frame.cheap(x)
    best = frame.cheap(folded(frame, x, dim, MAXIMUM if "max" in _name(node) else MINIMUM))
    positions = position(0, x.shape, tuple(int(other == dim % len(x.shape)) for other in range(len(x.shape))))
    candidates = formula("({0} == {1}) | ({0} != {0}) ? {2} : __LONG_MAX__", torch.int64, x, best, positions)
    results = _results(frame, node, best, folded(frame, candidates, dim, MINIMUM))
    return results[1] if "arg" in _name(node) else results


@rule("cumsum.default cumprod.default")
def _running(frame: Frame, node: Node, x: Value, dim: int, *_: object) -> Value:
    x = converted(x, spec(node).dtype)
    if not x.shape:
        return x
    result: View = frame.room_for(node)
    order = [other for other in range(len(x.shape)) if other != dim % len(x.shape)] + [dim]
    terms = converted(x, torch.float64) if x.dtype.is_floating_point else x
    accumulate(frame.code, permuted(result, order), permuted(terms, order), SUM if "sum" in _name(node) else PRODUCT)
    return result
