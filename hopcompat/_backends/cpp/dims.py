"""Sizes, strides and offsets: integers, or polynomials in the variables of the C++ text."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import sympy
import torch

from hopcompat import _compat
from hopcompat._backends.cpp.expressions import written
from hopcompat._ir.records import Size, Spec

Dim: TypeAlias = int | sympy.Expr
Shape = tuple[Dim, ...]


def variables(dims: Iterable[Dim]) -> list[sympy.Symbol]:
    return sorted({symbol for dim in dims if not isinstance(dim, int) for symbol in dim.free_symbols}, key=str)


def text(dim: Dim) -> str:
    if isinstance(dim, int) or dim.is_Integer:
        return f"{dim}L"
    if dim.is_Symbol:
        return str(dim)
    if dim.is_Pow:
        return f"({' * '.join([text(dim.base)] * int(dim.exp))})"
    return f"({(' + ' if dim.is_Add else ' * ').join(map(text, dim.args))})"


@dataclass(eq=False)
class Region:
    """The code of a `Sized` record. What follows from its sizes is computed where it starts."""

    settled: set[Any]  # of its scope
    variables: dict[sympy.Basic, sympy.Symbol] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)


class Dims:
    """Each expression of the trace that is more than a product gets a variable, whose value Python computes.

    If it has a local size in it, the C++ does.

    Two shapes are thus equal when they look equal, and the C++ needs no more than sums and products.
    """

    def __init__(self) -> None:
        self.given: dict[sympy.Basic, sympy.Symbol] = {}
        self._hints: dict[sympy.Basic, sympy.Basic] = {}
        self.regions: list[Region] = []  # the open ones
        self.owners: dict[sympy.Basic, tuple[int, Region]] = {}  # for each of their variables, with its depth

    def of(self, size: Any) -> Dim:
        """For an integer, a `SymInt`, a `Size` or a `Dim`."""
        size = size.value if isinstance(size, Size) else size
        if isinstance(size, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            expression = size.node.expr
            for symbol in expression.free_symbols - self._hints.keys():
                self._hints[symbol] = sympy.Integer(_compat.symint(size.node.shape_env, symbol).node.hint or 2)
            if isinstance(size, torch.SymInt):
                return self._product(expression)
            return self.computed(sympy.Tuple(expression) if isinstance(size, torch.SymFloat) else expression)
        return size

    def shape(self, like: Spec) -> Shape:
        return tuple(map(self.of, like.shape))

    def computed(self, expression: Any) -> Dim:
        """A variable for any expression. A float is wrapped in a tuple, and its variable holds the bits."""
        if isinstance(expression, int) or expression.is_Integer:
            return int(expression)
        if (region := self._region_of(expression)) is not None:
            if expression not in region.variables:
                value = written(expression, self._text_if_known)
                self.define(region, expression, value, int(_word(expression, self._hints)))
            return region.variables[expression]
        if expression not in self.given:
            self.given[expression] = symbol = sympy.Symbol(f"n{len(self.given)}", integer=True)
            self._hints[symbol] = _word(expression, self._hints)
        return self.given[expression]

    def define(self, region: Region, expression: sympy.Basic, value: str, hint: int) -> None:
        region.variables[expression] = symbol = self.local(f"m{len(self.owners)}", hint)
        region.variables[symbol], self.owners[symbol] = symbol, (self.regions.index(region), region)
        region.settled.add(symbol)
        region.lines.append(f"const long {symbol} = {value};")
        if expression.is_Symbol:
            self._hints[expression] = sympy.Integer(hint)

    def _region_of(self, expression: sympy.Basic) -> Region | None:
        symbols = expression.free_symbols if self.regions else set()
        return next((region for region in reversed(self.regions) if not symbols.isdisjoint(region.variables)), None)

    def _text_if_known(self, part: sympy.Basic) -> str | None:
        if part.is_Number:
            return text(part) if part.is_Integer else float(part).hex()
        if (region := self._region_of(part)) is not None:
            return str(region.variables[part]) if part.is_Symbol else None
        if part in (sympy.true, sympy.false):
            return str(part).lower()
        is_float = isinstance(part, sympy.Expr) and not part.is_integer
        return f"bits<double>({self.computed(sympy.Tuple(part))})" if is_float else text(self.computed(part))

    def local(self, name: str, hint: int = 0) -> sympy.Symbol:
        """A variable that the C++ assigns."""
        symbol = sympy.Symbol(name, integer=True)
        self._hints[symbol] = sympy.Integer(hint)
        return symbol

    def hint(self, *factors: Dim) -> int:
        """The product's example value."""
        return math.prod(dim if isinstance(dim, int) else int(dim.xreplace(self._hints)) for dim in factors)

    def values(self, symbols: Sequence[sympy.Symbol], sizes: Sequence[int]) -> dict[sympy.Basic, sympy.Basic]:
        known = {symbol: sympy.Integer(size) for symbol, size in zip(symbols, sizes, strict=True)}
        for expression, symbol in self.given.items():
            known[symbol] = _word(expression, known)
        return known

    def _product(self, expression: sympy.Expr) -> Dim:
        if expression.is_Mul:
            return math.prod(map(self._product, expression.args))
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return self._product(expression.base) ** expression.exp
        return self.computed(expression)


def _word(expression: sympy.Basic, known: dict[sympy.Basic, sympy.Basic]) -> sympy.Integer:
    value = expression.xreplace(known)
    if isinstance(value, sympy.Tuple):
        return sympy.Integer(struct.unpack("q", struct.pack("d", float(value[0])))[0])
    return sympy.Integer(int(bool(value)) if value in (sympy.true, sympy.false) else int(value))
