"""What stands for a tensor while code is written: a view of memory, or a formula that is not computed yet."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

import torch

from hopcompat._backends.cpp.dims import Dim, Shape

# The dtypes that C++ computes with, and as what. Others are only moved.
ARITHMETIC = {
    torch.bool: "bool",
    torch.uint8: "byte",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "long",
    torch.bfloat16: "float",
    torch.float32: "float",
    torch.float64: "double",
}
_BY_SIZE = {1: "byte", 2: "unsigned short", 4: "unsigned", 8: "unsigned long", 16: "Bytes16"}


def memory_type(dtype: torch.dtype) -> str:
    is_plain = dtype in ARITHMETIC and dtype not in (torch.bool, torch.bfloat16)
    return ARITHMETIC[dtype] if is_plain else _BY_SIZE[dtype.itemsize]


def is_local(count: Dim, dtype: torch.dtype) -> bool:
    """Whether a buffer is a local array, which the compiler can keep in registers."""
    return isinstance(count, int) and 0 < count * dtype.itemsize <= 64


@dataclass(eq=False)
class Buffer:
    name: str
    dtype: torch.dtype
    count: Dim


@dataclass(frozen=True)
class View:
    """Without a buffer, each element is its own position: that is a range, or a number that C++ holds."""

    buffer: Buffer | None
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: Dim = 0

    def __post_init__(self) -> None:
        strides = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", strides)

    @property
    def is_contiguous(self) -> bool:
        return self.buffer is not None and self.strides == contiguous(self.shape)

    @property
    def repeats_elements(self) -> bool:
        return any(stride == 0 and size != 1 for size, stride in zip(self.shape, self.strides))


@dataclass(frozen=True, eq=False)
class Formula:
    """`template` is C++ with a field for each operand. They all have the formula's shape."""

    template: str
    dtype: torch.dtype
    shape: Shape
    operands: tuple[Value, ...] = ()


class Lookup(Formula):
    """The operands are a view, and by how many elements to move on from each of its own."""


Value = View | Formula
V = TypeVar("V", bound=Value)
# Strides -> the new strides and what is added to the offset, or None if there are none that will do
Change = Callable[[Shape], tuple[Sequence[Dim], Dim] | None]


def contiguous(shape: Shape) -> Shape:
    return tuple(0 if size == 1 else math.prod(shape[dim + 1 :]) for dim, size in enumerate(shape))


def position(offset: Dim, shape: Shape = (), strides: Shape = ()) -> View:
    return View(None, torch.int64, shape, strides, offset)


def parts(value: Value) -> Iterator[Value]:
    yield value
    for operand in value.operands if isinstance(value, Formula) else ():
        yield from parts(operand)


def views(value: Value) -> list[View]:
    return [part for part in parts(value) if isinstance(part, View)]


def is_cheap(value: Value) -> bool:
    """Whether it is a view or a constant."""
    return isinstance(value, View) or (not views(value) and len(list(parts(value))) <= 2)


def substituted(value: Value, others: Mapping[View, View]) -> Value:
    """`value`, with `others` in the places of some of its views. What it computes once, it still does."""
    made: dict[Value, Value] = dict(others.items())

    def visit(part: Value) -> Value:
        if part not in made and isinstance(part, Formula):
            made[part] = dataclasses.replace(part, operands=tuple(map(visit, part.operands)))
        return made.get(part, part)

    return visit(value)


def reads(value: Value, buffer: Buffer | None) -> bool:
    return any(view.buffer is buffer for view in views(value))


def disturbs(target: View, value: Value) -> bool:
    """Whether writing `value` into `target`, an element at a time, could change what is still to be read."""
    looked_up = any(isinstance(part, Lookup) and reads(part.operands[0], target.buffer) for part in parts(value))
    return looked_up or any(view.buffer is target.buffer and view != target for view in views(value))


def try_restrided(value: Value, shape: Shape, change: Change) -> Value | None:
    if isinstance(value, View):
        changed = change(value.strides)
        return changed and View(value.buffer, value.dtype, shape, tuple(changed[0]), value.offset + changed[1])
    operands = [try_restrided(operand, shape, change) for operand in value.operands]
    if None in operands:
        return None
    return dataclasses.replace(value, shape=shape, operands=tuple(filter(None, operands)))


def restrided(value: V, shape: Sequence[Dim], change: Change) -> V:
    return cast(V, try_restrided(value, tuple(shape), change))


def permuted(value: V, order: Sequence[int | None]) -> V:
    """None makes a new dimension of one. Of a dimension that is left out, the first element is taken."""
    shape = [1 if dim is None else value.shape[dim] for dim in order]
    return restrided(value, shape, lambda strides: ([0 if dim is None else strides[dim] for dim in order], 0))


def transposed(value: V) -> V:
    *batch, rows, columns = range(len(value.shape))
    return permuted(value, [*batch, columns, rows])


def expanded(value: V, shape: Shape) -> V:
    new = len(shape) - len(value.shape)
    return value if value.shape == shape else restrided(value, shape, lambda strides: ((0,) * new + strides, 0))


def sliced(value: V, dim: int, start: Dim, size: Dim, step: Dim = 1) -> V:
    def change(strides: Shape) -> tuple[Shape, Dim]:
        return replaced(strides, dim, strides[dim] * step), strides[dim] * start

    return restrided(value, replaced(value.shape, dim, size), change)


def selected(value: V, dim: int, index: Dim) -> V:
    return permuted(sliced(value, dim, index, 1), [other for other in range(len(value.shape)) if other != dim])


def flipped(value: V, dims: Sequence[int]) -> V:
    for dim in dims if value.shape else ():
        value = sliced(value, dim % len(value.shape), value.shape[dim] - 1, value.shape[dim], -1)
    return value


def replaced(shape: Shape, dim: int, *sizes: Dim) -> Shape:
    return (*shape[:dim], *sizes, *shape[dim + 1 :])


def try_reshaped(value: V, shape: Shape) -> V | None:
    def change(strides: Shape) -> tuple[Sequence[Dim], Dim] | None:
        if strides == contiguous(value.shape) or 0 in shape:
            return contiguous(shape), 0
        runs: list[tuple[Dim, Dim]] = []  # of evenly spaced elements: how many, and how far apart
        for size, stride in zip(value.shape, strides):
            if runs and runs[-1][1] == size * stride:
                runs[-1] = runs[-1][0] * size, stride
            elif size != 1:
                runs.append((size, stride))
        new: list[Dim] = []
        taken: Dim = 1
        for size in reversed(shape):
            new.insert(0, runs[-1][1] * taken if runs else 0)
            taken *= size
            if runs and taken == runs[-1][0]:
                runs, taken = runs[:-1], 1
        return None if runs else (new, 0)

    return cast("V | None", try_restrided(value, shape, change))


def constant(number: bool | int | float, dtype: torch.dtype, shape: Shape = ()) -> Value:
    if isinstance(number, float):
        special = {math.inf: "__builtin_inf()", -math.inf: "-__builtin_inf()"}
        literal = '__builtin_nan("")' if math.isnan(number) else special.get(number, number.hex())
        return converted(Formula(literal, torch.float64, shape), dtype)
    return converted(Formula(f"{int(number) % 2**64}UL", torch.int64, shape), dtype)


def converted(value: Value, dtype: torch.dtype) -> Value:
    if value.dtype == dtype:
        return value
    template = "{0} ? 1 : 0" if value.dtype == torch.bool else "{0} != 0" if dtype == torch.bool else "{0}"
    if dtype == torch.uint8 and value.dtype.is_floating_point:
        template = "(long){0}"  # A negative number wraps around.
    return Formula(template, dtype, value.shape, (value,))


def formula(template: str, dtype: torch.dtype, *operands: Value) -> Formula:
    """The operands are broadcast."""
    shape = broadcast([operand.shape for operand in operands])
    return Formula(template, dtype, shape, tuple(expanded(operand, shape) for operand in operands))


def broadcast(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes])
    return tuple(next((size for size in column if size != 1), 1) for column in columns)
