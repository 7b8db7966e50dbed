"""Slices whose bounds or dimension are local sizes, as lookups of a range of positions.

Torch's own slice must know how its bounds lie, or it makes a new symbol for its length. A lookup has the length of its
index. The compilers see that the index is a range, and copy nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hopcompat._compat.symbolic import assume
from hopcompat._ir.records import Count
from hopcompat._state.local_sizes import used_by

aten = torch.ops.aten

_NO_END = 2**62


class Part(NamedTuple):
    """Evenly spaced positions along one dimension."""

    dim: int
    start: Count
    length: Count
    step: Count = 1
    is_single: bool = False  # whether the dimension is dropped

    def positions(self, device: torch.device) -> Tensor:
        positions = aten.arange(self.length, device=device)
        positions = positions if statically_known_true(self.step == 1) else positions * self.step
        return positions if statically_known_true(self.start == 0) else positions + self.start

    def of(self, tensor: Tensor) -> Tensor:
        rows = aten.index_select(tensor, self.dim, self.positions(tensor.device))
        return rows.squeeze(self.dim) if self.is_single else rows

    def replaced(self, tensor: Tensor, new: Tensor) -> Tensor:
        new = new.unsqueeze(self.dim) if self.is_single else new
        return aten.index_copy(tensor, self.dim, self.positions(tensor.device), new.to(tensor.dtype))

    def window(self, tensor: Tensor) -> tuple[list[Count], list[Count], Count]:
        """The shape, strides and offset of the view."""
        shape: list[Count] = list(tensor.shape)
        strides: list[Count] = list(tensor.stride())
        offset = tensor.storage_offset() + self.start * strides[self.dim]
        shape[self.dim], strides[self.dim] = self.length, strides[self.dim] * self.step
        if self.is_single:
            del shape[self.dim], strides[self.dim]
        return shape, strides, offset


def padded(tensor: Tensor, dim: int, size: Count) -> Tensor:
    """`tensor`, followed by zeros up to `size`."""
    zeros = tensor.new_zeros((*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]))
    return Part(dim, 0, tensor.shape[dim]).replaced(zeros, tensor)


Known = Callable[[bool | torch.SymBool], bool]


def sliced(
    known: Known,
    shape: Sequence[Count],
    dim: int = 0,
    start: Count | None = None,
    end: Count | None = None,
    step: Count = 1,
) -> Part | None:
    """None if torch's own operator will do. `known` says whether a condition is sure to hold."""
    size = shape[dim]
    if not used_by(size, start, end, step):
        return None

    def clamped(bound: Count, least: Count) -> Count:
        if isinstance(bound, int) and bound >= _NO_END:
            return size
        if not known(bound >= 0) and bound < 0:
            return bound + size if known(bound + size >= least) else torch.sym_max(bound + size, least)
        bound = bound if known(bound >= least) else torch.sym_max(bound, least)
        return bound if known(bound <= size) else size if known(bound >= size) else torch.sym_min(bound, size)

    first = 0 if start is None else clamped(start, 0)
    if isinstance(start, int) and start < 0 and (end is None or clamped(end, 0) is size):
        length = size - first if known(size >= -start) else torch.sym_min(size, -start)  # This form shows its bound.
    else:
        last = size if end is None else clamped(end, 0)
        length = last - first if known(last >= first) or last is size else torch.sym_max(last - first, 0)
    return Part(
        dim % len(shape), first, length if statically_known_true(step == 1) else (length + step - 1) // step, step
    )


def selected(known: Known, shape: Sequence[Count], dim: int, index: Count) -> Part | None:
    size = shape[dim]
    if not used_by(size, index):
        return None
    position = index + size if not known(index >= 0) and index < 0 else index
    for condition in (position >= 0, position < size):
        assume(condition, "An index is out of bounds.")
    return Part(dim % len(shape), position, 1, is_single=True)


_Table = dict[object, Callable[..., Part | None]]
READS: _Table = {aten.slice.Tensor: sliced, aten.slice_copy.Tensor: sliced}
READS |= {aten.select.int: selected, aten.select_copy.int: selected}
WRITES: _Table = {aten.slice_scatter.default: sliced, aten.select_scatter.default: selected}
GRADIENTS: _Table = {aten.slice_backward.default: sliced, aten.select_backward.default: selected}
