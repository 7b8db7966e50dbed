"""A list of lists whose lengths only an exported program knows, and `torch.tensor` of a list that a loop has filled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._compat import pytree
from hopcompat._roll import ragged
from hopcompat._roll.items import Items, Segment, as_segment, plain
from hopcompat._roll.packing import BARE_NUMBER, BARE_TENSOR, Packed
from hopcompat._state.numbers import moved
from hopcompat._state.types import Form


@dataclass(eq=False)
class _Inner:
    """A list's items, as the rows of tensors. Put together again as a pytree, it is that list."""

    rows: list[Any]
    form: Form


def _rebuilt(rows: Any, form: Form) -> list[object] | _Inner:
    has_values = all(isinstance(tensor, Tensor) for tensor in rows)
    return Segment(Packed(list(rows), form)).items() if has_values else _Inner(list(rows), form)


pytree.register_pytree_node(
    _Inner,
    lambda inner: (inner.rows, inner.form),
    _rebuilt,
    flatten_with_keys_fn=lambda inner: ([(pytree.SequenceKey(i), t) for i, t in enumerate(inner.rows)], inner.form),
)


def item_for(outer: object, inner: object) -> object:
    """What to append to `outer` for the list `inner`, which no other name has."""
    is_ours = isinstance(outer, Items) and not outer.is_shared and not outer.is_outer and type(inner) is Items
    if not is_ours or not _compat.is_exporting() or (segment := inner.whole()) is None:  # type: ignore[attr-defined]
        return plain(inner)
    rows = segment.rows
    item = _Inner([*map(ragged.with_fixed_shapes, rows.tensors)], rows.form)
    return as_segment(item, "a list", rows.tensors[0].device)


def tensor(items: Items, dtype: torch.dtype | None = None, device: torch.device | str | None = None) -> Tensor | None:
    """`torch.tensor(items)`. None where torch must decide."""
    if (segment := items.whole()) is None:
        return None
    rows, form = segment.rows.tensors[0], segment.padded.form
    if is_nested := form.structure is not None and form.structure.type is _Inner and len(form.leaves) == 1:
        form = form.structure.context
    are_scalars = form == BARE_NUMBER or (form == BARE_TENSOR and rows.dim() == 1 + is_nested)
    if not are_scalars or (_compat.runs_for_real() and not len(rows)):
        return None
    natural = torch.get_default_dtype() if form == BARE_NUMBER and rows.is_floating_point() else rows.dtype
    return moved(rows.detach(), torch.device(device or torch.get_default_device()), dtype or natural).clone()
