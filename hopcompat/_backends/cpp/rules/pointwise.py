"""Operators on single elements. Each is a formula, which is computed inside the loop that uses it."""

from __future__ import annotations

import string
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Node

from hopcompat._backends.cpp.dims import Dim
from hopcompat._backends.cpp.frame import Frame
from hopcompat._backends.cpp.rules.reductions import fail_if_any
from hopcompat._backends.cpp.rules.table import rule, working_dtype
from hopcompat._backends.cpp.values import (
    Formula,
    Value,
    View,
    constant,
    converted,
    expanded,
    formula,
    position,
    selected,
)
from hopcompat._ir.records import Size, spec

Operand: TypeAlias = Value | Dim | float

_OF_ONE = "acos acosh asin asinh atan atanh cos cosh erf erfc exp exp2 expm1 log log10 log1p log2 sin sinh tan tanh"
FROM_LIBRARY = [*_OF_ONE.split(), "atan2", "fmod", "hypot", "pow"]

# These compute in the result's dtype.
_ARITHMETIC = {
    **{name: f"{name}({{0}})" for name in _OF_ONE.split()},
    "abs": "{0} <= 0 ? 0 - {0} : {0}",
    "add": "{0} + {2} * {1}",
    "atan2": "atan2({0}, {1})",
    "bitwise_and": "{0} & {1}",
    "bitwise_left_shift": "shifted_left({0}, {1})",
    "bitwise_or": "{0} | {1}",
    "bitwise_right_shift": "shifted_right({0}, {1})",
    "bitwise_xor": "{0} ^ {1}",
    "clamp_max": "minimum({0}, {1})",
    "clamp_min": "maximum({0}, {1})",
    "copysign": "copysign_({0}, {1})",
    "div": "{0} / {1}",
    "hardsigmoid_backward": "({1} > -3) & ({1} < 3) ? {0} * (1.f / 6) : 0",
    "hypot": "hypot({0}, {1})",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "reciprocal": "1 / {0}",
    "relu": "{0} < 0 ? 0 : {0}",
    "rsqrt": "1 / sqrt_({0})",
    "rsub": "{1} - {2} * {0}",
    "sgn": "{0} > 0 ? 1 : {0} < 0 ? -1 : 0",
    "sigmoid": "sigmoid({0})",
    "sigmoid_backward": "{0} * (1 - {1}) * {1}",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : 0",
    "silu": "{0} * sigmoid({0})",
    "sqrt": "sqrt_({0})",
    "sub": "{0} - {2} * {1}",
    "tanh_backward": "{0} * (1 - {1} * {1})",
    "threshold_backward": "{1} <= {2} ? 0 : {0}",
    "__lshift__": "shifted_left({0}, {1})",
    "__rshift__": "shifted_right({0}, {1})",
}
# These compute in the dtype that their operands promote to.
_TESTS = {
    "eq": "{0} == {1}",
    "ge": "{0} >= {1}",
    "gt": "{0} > {1}",
    "isinf": "({0} == __builtin_inf()) | ({0} == -__builtin_inf())",
    "isnan": "{0} != {0}",
    "isneginf": "{0} == -__builtin_inf()",
    "isposinf": "{0} == __builtin_inf()",
    "le": "{0} <= {1}",
    "logical_and": "({0} != 0) & ({1} != 0)",
    "logical_not": "{0} == 0",
    "logical_or": "({0} != 0) | ({1} != 0)",
    "logical_xor": "({0} != 0) != ({1} != 0)",
    "lt": "{0} < {1}",
    "ne": "{0} != {1}",
}
_ROUNDINGS = {"ceil": "ceil_({0})", "floor": "floor_({0})", "round": "rint_({0})", "trunc": "trunc_({0})"}
_DIVISIONS = {
    "floor": "floored_quotient({0}, {1})",
    "floor_divide": "floored_quotient({0}, {1})",
    "fmod": "truncated_rest({0}, {1})",
    "remainder": "floored_rest({0}, {1})",
    "trunc": "truncated_quotient({0}, {1})",
}
_POWERS = {
    -2: "1 / ({0} * {0})",
    -1: "1 / {0}",
    -0.5: "1 / sqrt_({0})",
    0: "1",
    0.5: "sqrt_({0})",
    1: "{0}",
    2: "{0} * {0}",
    3: "{0} * {0} * {0}",
}


def as_value(operand: Operand, dtype: torch.dtype) -> Value:
    if isinstance(operand, (bool, int, float)):
        return constant(operand, dtype)
    return converted(operand if isinstance(operand, (View, Formula)) else position(operand), dtype)


def _name(node: Node) -> str:
    return str(node.target).split(".")[1]


def _keeps_precision(node: Node, number: int, operand: Operand) -> bool:
    """Torch rounds each operand to the result's dtype, except a single factor, divisor or threshold."""
    is_single = not isinstance(operand, (View, Formula)) or all(size == 1 for size in operand.shape)
    return is_single and (_name(node), number) in (("mul", 1), ("div", 1), ("threshold_backward", 2))


def _apply(frame: Frame, node: Node, template: str, *operands: Operand, dtype: torch.dtype | None = None) -> Value:
    """What is broadcast is computed first, and only once."""
    shape, hint = frame.shape(node), frame.code.dims.hint
    values = []
    for number, operand in enumerate(operands):
        if isinstance(operand, Formula) and hint(*operand.shape) < hint(*shape):
            operand = frame.cheap(operand)
        if dtype is None and not _keeps_precision(node, number, operand):
            operand = as_value(operand, spec(node).dtype)
        values.append(as_value(operand, dtype or working_dtype(spec(node).dtype)))
    return expanded(formula(template, spec(node).dtype, *values), shape)


def _moved_range(node: Node, x: Operand, by: Operand | None = None, *alpha: Operand) -> View | None:
    """A range plus or times a size is a range, and a lookup by one is a view."""
    is_range = isinstance(x, View) and x.buffer is None and spec(node).dtype == torch.int64 and len(x.shape) == 1
    if (
        not is_range
        or not (isinstance(by, sympy.Expr) or (type(by) is int and abs(by) < 2**31))
        or alpha not in ((), (1,))
    ):
        return None
    assert isinstance(x, View)
    if _name(node) == "mul":
        return position(x.offset * by, x.shape, (x.strides[0] * by,))
    return position(x.offset + by, x.shape, x.strides) if _name(node) == "add" else None


@rule(" ".join(_ARITHMETIC))
def _arithmetic(frame: Frame, node: Node, *operands: Operand) -> Value | None:
    if (moved := _moved_range(node, *operands)) is not None:
        return moved
    template = _ARITHMETIC[_name(node)]
    fields = {field for _, field, _, _ in string.Formatter().parse(template) if field}
    if len(fields) != len(operands):
        return None
    if "{2} * " in template and isinstance(operands[2], (int, float)) and operands[2] == 1:
        template, operands = template.replace("{2} * ", ""), operands[:2]
    return _apply(frame, node, template, *operands)


@rule(" ".join(_TESTS))
def _test(frame: Frame, node: Node, *operands: Operand) -> Value:
    def example(argument: Any) -> torch.Tensor | float:
        if isinstance(argument, Node):
            return torch.empty([0] * bool(spec(argument).shape), dtype=spec(argument).dtype, device="cpu")
        return argument.value.node.pytype() if isinstance(argument, Size) else argument

    dtype = torch.result_type(example(node.args[0]), example(node.args[-1]))
    return _apply(frame, node, _TESTS[_name(node)], *operands, dtype=torch.bool if "logical" in _name(node) else dtype)


@rule("ceil floor round.default trunc")
def _round(frame: Frame, node: Node, x: Value) -> Value:
    return _apply(frame, node, _ROUNDINGS[_name(node)], x) if x.dtype.is_floating_point else x


@rule("bitwise_not")
def _bitwise_not(frame: Frame, node: Node, x: Value) -> Value:
    return _apply(frame, node, "!{0}" if x.dtype == torch.bool else "~{0}", x)


@rule("div.Tensor_mode div.Scalar_mode floor_divide fmod remainder")
def _divide(frame: Frame, node: Node, a: Operand, b: Operand, mode: str | None = None) -> Value | None:
    name, dtype = mode or _name(node), spec(node).dtype
    if name == "div":
        return _apply(frame, node, _ARITHMETIC[name], a, b)
    if dtype == torch.bool or (dtype.is_floating_point and name.startswith("floor")):
        return None
    if not dtype.is_floating_point and 0 not in frame.shape(node) and not (isinstance(b, int) and b % 256):
        b = frame.cheap(as_value(b, dtype))
        fail_if_any(frame, formula("{0} == 0", torch.bool, b), RuntimeError, "ZeroDivisionError")
    if name == "trunc" and dtype == torch.bfloat16 and not _keeps_precision(node, 1, b):
        return _apply(frame, node, _ROUNDINGS[name], _apply(frame, node, _ARITHMETIC["div"], a, b))
    return _apply(frame, node, _DIVISIONS[name], a, b)


@rule("pow")
def _pow(frame: Frame, node: Node, base: Operand, exponent: Operand) -> Value | None:
    is_float = spec(node).dtype.is_floating_point
    if isinstance(exponent, (int, float)) and exponent in _POWERS and (is_float or exponent >= 0):
        return _apply(frame, node, _POWERS[exponent], base)
    return _apply(frame, node, "pow({0}, {1})", base, exponent) if is_float else None


@rule("clamp")
def _clamp(frame: Frame, node: Node, x: Value, low: Operand | None, high: Operand | None) -> Value:
    for name, limit in (("clamp_min", low), ("clamp_max", high)):
        x = x if limit is None else _apply(frame, node, _ARITHMETIC[name], x, limit)
    return x


@rule("where.self")
def _where(frame: Frame, node: Node, condition: Value, a: Operand, b: Operand) -> Value:
    a, b = (_apply(frame, node, "{0}", operand) for operand in (a, b))
    is_broadcast = condition.shape != a.shape
    return formula("{0} ? {1} : {2}", a.dtype, frame.cheap(condition) if is_broadcast else condition, a, b)


@rule("masked_fill")
def _masked_fill(frame: Frame, node: Node, x: Value, mask: Value, value: Operand) -> Value:
    return _where(frame, node, mask, value, x)


@rule("_to_copy prims.convert_element_type")
def _convert(frame: Frame, node: Node, x: Value, *_: object) -> Value:
    return converted(x, spec(node).dtype)


@rule("copy.default fill.Tensor")
def _copy(frame: Frame, node: Node, old: Value, new: Operand, *_: object) -> Value:
    value, shape = as_value(new, old.dtype), frame.shape(node)
    while len(value.shape) > len(shape):
        value = selected(value, 0, 0)
    return value if value.shape == shape else expanded(frame.cheap(value), shape)


@rule("full.default")
def _full(frame: Frame, node: Node, shape: object, value: Operand, *_: object) -> Value:
    return expanded(as_value(value, spec(node).dtype), frame.shape(node))


@rule("scalar_tensor")
def _scalar_tensor(frame: Frame, node: Node, value: Operand, *_: object) -> Value:
    return _full(frame, node, (), value)


@rule("empty.memory_format empty_strided empty_permuted ones.default zeros.default")
def _filled(frame: Frame, node: Node, *_: object) -> Value:
    return _full(frame, node, (), int(_name(node) == "ones"))


@rule("arange.start_step")
def _arange(frame: Frame, node: Node, start: Operand, end: Operand, step: Operand, *_: object) -> Value:
    shape, dtype = frame.shape(node), spec(node).dtype
    if not isinstance(start, (float, Formula)) and not isinstance(step, (float, Formula)):
        return converted(position(start, shape, (step,)), dtype)
    wide = torch.float64 if dtype.is_floating_point else torch.int64
    return _apply(frame, node, "{0} + {1} * {2}", start, step, position(0, shape, (1,)), dtype=wide)


@rule("arange.start")
def _arange_from(frame: Frame, node: Node, start: Operand, end: Operand, *_: object) -> Value:
    return _arange(frame, node, start, end, 1)


@rule("arange.default")
def _arange_to(frame: Frame, node: Node, end: Operand, *_: object) -> Value:
    return _arange(frame, node, 0, end, 1)


@rule("prims.iota")
def _iota(frame: Frame, node: Node, length: Dim, start: Dim, step: Dim, *_: object) -> Value:
    return _arange(frame, node, start, length, step)
