"""Symbolic sizes outside `torch.compile`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv


class Environment:
    """Symbols of at least 2, and what tracing has assumed about them."""

    def __init__(self, shapes: ShapeEnv | None = None) -> None:
        self.shapes = shapes or ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self.shapes)
        self.symbols: dict[Any, torch.SymInt] = {}  # by sympy's symbol

    def symbol(self, example: int) -> torch.SymInt:
        source = ConstantSource(f"size{len(self.symbols)}")
        symbol = self.shapes.create_symbol(example, source, DimDynamic.DYNAMIC)
        number: Any = self.shapes.create_symintnode(symbol, hint=example, source=source)
        self.symbols[symbol] = number
        return number

    def empty(self, shape: Sequence[Any], strides: Sequence[Any], like: Tensor) -> Tensor:
        with self.mode:
            return torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)

    def assumptions(self) -> str:
        """An expression for `holds`."""
        return self.shapes.produce_guards_expression(list(self.symbols.values())) or "True"

    def test(self) -> Callable[[Sequence[int]], bool]:
        """Whether what has been assumed so far holds for these values of the symbols."""
        return functools.partial(self.holds, self.assumptions())

    def holds(self, assumptions: str, values: Sequence[int]) -> bool:
        return bool(self.shapes.evaluate_guards_expression(assumptions, values))
