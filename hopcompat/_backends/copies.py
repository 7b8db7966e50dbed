"""Inductor drops a `clone` that changes no value, and inlines what it can. These are copies that it keeps."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hopcompat import _compat

aten = torch.ops.aten

_LOOKUPS = (aten._unsafe_index.Tensor, aten.index.Tensor, aten.index_select.default)


def fresh(tensor: Tensor) -> Tensor:
    """A plain copy. The stock operators refuse results that alias anything, and a carry's strides must not change."""
    return tensor.clone(memory_format=torch.contiguous_format)


def copy_all(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """On a GPU, tensors of one dtype are copied in one launch."""
    groups: dict[tuple[torch.dtype, torch.device], list[tuple[Tensor, Tensor]]] = {}
    for target, value in zip(targets, values, strict=True):
        groups.setdefault((target.dtype, target.device), []).append((target, value))
    for (dtype, _), pairs in groups.items():
        if has_all_kernels(dtype):
            _compat.copy_all(*zip(*pairs))
        else:
            for target, value in pairs:
                target.copy_(value)


def has_all_kernels(dtype: torch.dtype) -> bool:
    """Torch has only a few operators for 8-bit floats and for wide unsigned integers."""
    return dtype.itemsize > 1 if dtype.is_floating_point else dtype.itemsize == 1 or dtype.is_signed


def copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    made = [torch.empty_like(tensor) for tensor in tensors]
    copy_all(made, tensors)
    return made


def distinct(tensor: Tensor) -> Tensor:
    """A copy that gets memory of its own, and that fuses with whatever computes `tensor`."""
    if tensor.dtype == torch.bool:  # ONNX Runtime has no `Where` for them.
        return fresh(tensor | tensor)
    return fresh(torch.where(tensor.new_ones((), dtype=torch.bool), tensor, tensor))


def opaque(tensor: Tensor, position: int) -> Tensor:
    """A copy that no pass merges with an equal one that has another `position`."""
    return _opaque()(tensor, position)


@cache
def _opaque() -> Any:
    def real(tensor: Tensor, _: int) -> Tensor:
        # An XLA clone is no node of the lazy graph, and among openxla's results it shifts those after it.
        return distinct(tensor) if tensor.device.type == "xla" else fresh(tensor)

    schema = "(Tensor tensor, int position) -> Tensor"
    copy = torch.library.custom_op("hopcompat::copy", real, mutates_args=(), schema=schema)
    copy.register_fake(lambda tensor, _: fresh(tensor))
    return copy


def unfoldable(tensor: Tensor) -> Tensor:
    """A view whose value AOTInductor does not take for known.

    It folds the first value of a one-element buffer through arithmetic and most views, even if the buffer is written
    (2.9 to 2.16). It does not follow `select`.
    """
    has_one_element = all([isinstance(size, int) and size == 1 for size in tensor.shape])
    return tensor.unsqueeze(0).select(0, 0) if has_one_element else tensor


def stored(tensor: Tensor) -> Tensor:
    """The same tensor, which Inductor now keeps in memory and does not inline. Not for a view: it loses its offset."""
    tensor = tensor.contiguous()
    return tensor.as_strided(tensor.shape, tensor.stride())


def apply(node: Node, target: Any, args: Any, kwargs: Any) -> Any:
    """Make a graph's call, and store the result where Inductor must not inline it."""
    result = target(*args, **kwargs)
    if target is aten.bitwise_xor.Tensor and result.dim() == 0:
        return stored(result)  # As a tree, the rounds of the random hash would grow exponentially.
    if target in _LOOKUPS and result.dim() > 2 and result.is_cpu and _compat.is_tracing():
        return result if _compat.inductor_transposes_lookups() else stored(result)
    return result
