"""Complex numbers as pairs of real ones, for the arithmetic that stands between a loop's Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.fx import Node

from hopcompat._backends.cpp.frame import Frame
from hopcompat._backends.cpp.nests import store
from hopcompat._backends.cpp.rules.pointwise import Operand, as_value
from hopcompat._backends.cpp.rules.table import COMPLEX_RULES, R, rule
from hopcompat._backends.cpp.values import ARITHMETIC, Formula, Value, View, constant, formula, selected
from hopcompat._ir.records import spec

_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def _complex_rule(names: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        COMPLEX_RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def takes(dtypes: set[torch.dtype]) -> bool:
    return not dtypes.isdisjoint(_REAL) and dtypes <= {*_REAL, *ARITHMETIC} - {torch.bfloat16}


def _as_real(x: View) -> View:
    return View(x.buffer, _REAL[x.dtype], (*x.shape, 2), (*(2 * stride for stride in x.strides), 1), 2 * x.offset)


def _parts(frame: Frame, x: Operand | complex, dtype: torch.dtype) -> list[Value]:
    if isinstance(x, complex):
        return [constant(x.real, dtype), constant(x.imag, dtype)]
    if not isinstance(x, (View, Formula)) or x.dtype not in _REAL:
        return [frame.cheap(as_value(x, dtype)), constant(0, dtype)]
    pairs = _as_real(frame.in_memory(x))
    return [as_value(selected(pairs, len(x.shape), part), dtype) for part in (0, 1)]


def _computed(frame: Frame, node: Node, real: str, imaginary: str, *operands: Operand | complex) -> View:
    """The two templates have a field for each part of each operand."""
    dtype, result = _REAL[spec(node).dtype], frame.room_for(node)
    parts = [part for operand in operands for part in _parts(frame, operand, dtype)]
    for position, template in enumerate((real, imaginary)):
        store(frame.code, selected(_as_real(result), len(result.shape), position), formula(template, dtype, *parts))
    return result


@rule("view_as_real.default", moves=True)
def _view_as_real(frame: Frame, node: Node, x: Value) -> Value | None:
    return _as_real(frame.in_memory(x)) if x.dtype in _REAL else None


@rule("view_as_complex.default", moves=True)
def _view_as_complex(frame: Frame, node: Node, x: Value) -> Value | None:
    if spec(node).dtype not in _REAL:
        return None
    store(frame.code, _as_real(result := frame.room_for(node)), x)
    return result


@_complex_rule("aten.complex.default")
def _from_parts(frame: Frame, node: Node, real: Value, imaginary: Value) -> Value:
    return _computed(frame, node, "{0}", "{2}", real, imaginary)


@_complex_rule("aten.add.Tensor aten.sub.Tensor")
def _sum(frame: Frame, node: Node, a: Operand, b: Operand, alpha: Operand) -> Value | None:
    sign = "+" if "add" in str(node.target) else "-"
    return _computed(frame, node, f"{{0}} {sign} {{2}}", f"{{1}} {sign} {{3}}", a, b) if alpha == 1 else None


@_complex_rule("aten.mul.Tensor aten.mul.Scalar")
def _product(frame: Frame, node: Node, a: Operand, b: Operand) -> Value:
    return _computed(frame, node, "{0} * {2} - {1} * {3}", "{0} * {3} + {1} * {2}", a, b)


@_complex_rule("aten.div.Tensor aten.div.Scalar")
def _quotient(frame: Frame, node: Node, a: Operand, b: Operand) -> Value | None:
    return _computed(frame, node, "{0} / {2}", "{1} / {2}", a, b) if type(b) in (int, float) and b else None


@_complex_rule("aten.neg.default")
def _negative(frame: Frame, node: Node, x: Value) -> Value:
    return _computed(frame, node, "-{0}", "-{1}", x)


@_complex_rule("aten._conj.default aten._conj_copy.default aten._conj_physical.default aten.conj_physical.default")
def _conjugate(frame: Frame, node: Node, x: Value) -> Value:
    return _computed(frame, node, "{0}", "-{1}", x)
