"""`x[:, t]` as a row of a scan's `xs`, and `out[:, t] = y` as one of its outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hopcompat import _compat
from hopcompat._compat.roll import has_views
from hopcompat._roll.items import Items, Segment
from hopcompat._roll.packing import Packed, unpack
from hopcompat._roll.sequences import Count, Counted, Range, Rows, rows_of, window
from hopcompat._roll.sites import Site, Subscript

# (a value of the loop's index) -> what is indexed, and by what
Finder = Callable[[Any], tuple[object, Count]]
# A finder may raise these for a subscript that no trip need ever reach.
UNREACHED = (NameError, AttributeError, LookupError, TypeError)


class Slice(NamedTuple):
    base: object
    subscript: Subscript
    rows: Rows  # one for each trip that is left


def find(site: Site, finders: Sequence[Finder], sequence: Counted, trips: Range) -> dict[int, Slice]:
    """The subscripts that stay inside their tensors on all of these trips, by number. The others are lookups."""
    found = {}
    for number, (subscript, finder) in enumerate(zip(site.subscripts, finders)):
        index = sequence.part(subscript.path)
        if not isinstance(index, Range) or not _are_sizes(index.start, index.step):
            continue
        try:
            (base, first), (_, second) = finder(index.at(trips.start)), finder(index.at(trips.start + 1))
        except UNREACHED:
            continue
        if not _are_sizes(first, second) or not (subscript.collector is None or _is_private(base)):
            continue
        rows = rows_of(base, subscript.dim) if isinstance(base, Tensor) or subscript.position == 0 else None
        positions = Range(first, second - first, trips.count)
        if rows is not None and _lie_in(positions, rows.count):
            found[number] = Slice(base, subscript, Rows(rows.packed, positions, rows.items))
    return found


def _are_sizes(*numbers: object) -> bool:
    return {int, torch.SymInt}.issuperset(map(type, numbers))


def _is_private(tensor: object) -> bool:
    """A kept program cannot know what shares memory with a tensor that it never reads. A trace looks for itself."""
    if not isinstance(tensor, Tensor):
        return False
    return (
        _compat.is_tracing() or tensor.device.type == "xla" or _compat.is_func_wrapper(tensor) or not has_views(tensor)
    )


def _lie_in(positions: Range, length: Any) -> bool:
    ends = positions.start, positions.at(positions.count - 1)
    if {int}.issuperset(map(type, (*ends, length, positions.step))):
        return positions.step != 0 and min(ends) >= 0 and max(ends) < length
    inside = all(statically_known_true(end >= 0) and statically_known_true(end < length) for end in ends)
    return inside and type(positions.step) is int and positions.step != 0


def target_of(collector: str, found: dict[int, Slice]) -> Slice | None:
    """The assignment whose values this list takes."""
    return next((part for part in found.values() if part.subscript.collector == collector), None)


def write(target: Slice, values: Segment) -> None:
    """Do, for all trips at once, what `out[:, t] = y` does."""
    (tensor,), (rows,), positions = target.rows.packed.tensors, values.with_idle.tensors, target.rows.positions
    shape = rows.shape[1:][max(rows.dim() - tensor.dim(), 0) :]
    rows = rows.reshape(rows.shape[0], *[1] * (tensor.dim() - 1 - len(shape)), *shape)
    if not any(values.idle):
        window(tensor, positions).copy_(rows.flip(0) if positions.step < 0 else rows)
        return
    offsets = torch.arange(tensor.shape[0], device=tensor.device) - positions.start
    trips = offsets // positions.step
    is_written = (trips * positions.step == offsets) & (trips >= 0) & (trips < positions.count)
    rows = rows.to(tensor.device, tensor.dtype).index_select(0, trips.clamp(0, rows.shape[0] - 1))
    tensor.copy_(torch.where(is_written.reshape(-1, *[1] * (tensor.dim() - 1)), rows, tensor))


def indexed(
    trip: dict[int, tuple[object, Subscript, Packed | None]] | None,
    number: int,
    base: Any,
    collector: Items | None = None,
) -> Any:
    """What converted code indexes in the place of `base`."""
    expected, subscript, row = (trip or {}).get(number, (None, None, None))
    if subscript is None or base is not expected or (row is None and collector is None):
        return base
    return _Row(base, subscript, row) if collector is None else _Target(collector)


@dataclass
class _Row:
    base: Any
    subscript: Subscript
    row: Any

    def __getitem__(self, index: Any) -> Any:
        row, (dim, position) = unpack(self.row, "an item"), self.subscript[:2]
        if type(index) is not tuple or not isinstance(self.base, Tensor):
            return row
        parts = list(index)
        counted = parts[:position] if dim >= 0 else parts[position + 1 :]
        if sum(map(_dims_taken, counted)) != (dim if dim >= 0 else -1 - dim):
            return self.base[index]
        parts[position] = 0
        return row.unsqueeze(dim)[tuple(parts)]


def _dims_taken(index: Any) -> float:
    if index is None or isinstance(index, bool):
        return 0
    is_plain = isinstance(index, (int, slice)) or (isinstance(index, Tensor) and index.dtype == torch.int64)
    return 1 if is_plain else float("nan")


@dataclass
class _Target:
    collector: Items

    def __setitem__(self, index: object, value: Any) -> None:
        self.collector.append(value.clone() if isinstance(value, Tensor) else value)
