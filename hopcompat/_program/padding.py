"""Puts the tensors whose sizes vary into their buffers before a record runs, and takes them out after it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hopcompat import _compat
from hopcompat._compat.symbolic import assume
from hopcompat._ir.records import Count
from hopcompat._ir.slices import Part, padded
from hopcompat._state.numbers import as_tensor
from hopcompat._trace.session import current_session

aten = torch.ops.aten

# A size of the program -> its value in this call
Resolve = Callable[[Count], Count]


class Extent(NamedTuple):
    """One size of a padded tensor: `base` plus the value of the result at the position `excess`."""

    dim: int
    base: Count
    excess: int
    most: Count  # that this result can be
    is_full: bool  # whether it is sure to be that when the record ends


@dataclass(frozen=True, eq=False)
class Padding:
    extents: Mapping[int, list[Extent]]  # by the position of a result, which for a loop is also that of an operand
    repeats: bool
    # A while loop stops after `trips`, when its buffers may be full. This result says whether it would have gone on.
    wanted: int | None
    trips: Count
    growing: str  # the name of a carry for which it stops

    def padded(self, operands: list[Tensor], resolve: Resolve) -> list[Tensor]:
        operands = list(operands)
        for position, extents in self.extents.items() if self.repeats else ():
            for dim, base, count, most, _ in extents:
                tensor, least = operands[position], resolve(base)
                operands[count] = as_tensor(tensor.shape[dim] - least, torch.device("cpu"))
                operands[position] = _padded(tensor, dim, least + resolve(most))
        return operands

    def cut(self, results: list[Tensor], resolve: Resolve, has_ended: bool = True) -> list[Tensor]:
        results, values = list(results), dict[int, Count]()
        for position, extents in self.extents.items():
            for dim, base, count, most, is_full in extents:
                if not (is_full and has_ended):
                    if count not in values:
                        values[count] = _value(results[count], resolve(most))
                    results[position] = _front(results[position], dim, resolve(base) + values[count])
        return results


def _padded(tensor: Tensor, dim: int, size: Count) -> Tensor:
    if statically_known_true(size == tensor.shape[dim]):
        return tensor
    if not _compat.is_tracing():
        return aten.constant_pad_nd(tensor, [0, 0] * (tensor.dim() - 1 - dim) + [0, size - tensor.shape[dim]])
    return padded(tensor, dim, size)


def _front(tensor: Tensor, dim: int, size: Count) -> Tensor:
    return Part(dim, 0, size).of(tensor) if _compat.is_tracing() else tensor.narrow(dim, 0, size).clone()


def _value(count: Tensor, most: Count) -> Count:
    if (session := current_session()) is not None:
        return session.size_of(count, most)
    value: Count = count.item()  # type: ignore[assignment]
    assume(value >= 0, "A size is negative.")
    return value
