"""Keeps a graph's meaning apart from the strides that it runs on.

Many of torch's kernels trust the function that calls them to have laid out their arguments. That function ran while the
body was traced, for other tensors. So each call notes the order of its arguments' dimensions in memory, and gets that
order again when it runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._compat.layouts import argument_names, estimates

# Dimensions, from the one with the longest stride to the one with the shortest
Order = tuple[int, ...]
# By an argument's position or keyword. A list of tensors has a list.
Orders = dict[int | str, Order | list[Order | None]]
CHANNELS_LAST = ((0, 2, 3, 1), (0, 2, 3, 4, 1))

# Besides these, views, pointwise operators and the methods of `Tensor` take any layout.
_ANY_LAYOUT = frozenset(
    {
        *("cat", "stack", "copy", "_to_copy", "_unsafe_view", "constant_pad_nd", "embedding", "linalg_vector_norm"),
        *("index", "_unsafe_index", "_unsafe_index_put", "select_backward", "slice_backward", "var_mean"),
        *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
        *(
            "convolution",
            "convolution_backward",
            "native_layer_norm",
            "native_batch_norm",
            "native_batch_norm_backward",
        ),
        *("_native_batch_norm_legit", "_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training"),
    }
)
_REINTERPRETS = ("view.dtype", "view_as_complex.default", "view_as_real.default")


@cache
def takes_any_layout(operator: Any) -> bool:
    if operator.namespace != "aten":
        # A collective's result must reach its wait as it is: a copy would be made of what has not arrived.
        return operator.namespace == "prims" or operator.overloadpacket.__name__ == "wait_tensor"
    if operator.__name__ in _REINTERPRETS:
        return False
    name = operator.overloadpacket.__name__
    return operator.is_view or torch.Tag.pointwise in operator.tags or name in _ANY_LAYOUT or hasattr(Tensor, name)


def order_of(tensor: Tensor) -> Order:
    """That of a contiguous tensor, if `tensor` is expanded."""
    return order_for(estimates(tensor.shape), estimates(tensor.stride()))


def order_of_rows(tensor: Tensor) -> Order:
    return order_for(estimates(tensor.shape[1:]), estimates(tensor.stride()[1:]))


def order_for(shape: Sequence[int], strides: Sequence[int]) -> Order:
    dims = range(len(shape))
    moving = [strides[dim] for dim in dims if shape[dim] > 1]
    if 0 in moving or moving == sorted(moving, reverse=True):
        return tuple(dims)
    return tuple(sorted(dims, key=lambda dim: -strides[dim]))


def stacked_order(items: Sequence[Order], dim: int) -> Order | None:
    """That of `torch.stack` for `items` in these orders, or None if it is contiguous. It keeps only channels-last."""
    order = items[0]
    if order not in CHANNELS_LAST or dim == len(order) or any(other != order for other in items):
        return None
    return tuple(new for old in order for new in ((old, old + 1) if old == dim else (old + (old > dim),)))


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill their stretch of memory, each in a place of its own."""
    shape, strides = estimates(tensor.shape), estimates(tensor.stride())
    expected = dense_strides(shape, order_of(tensor))
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, strides, expected))


def dense_strides(shape: Sequence[Any], order: Order) -> tuple[Any, ...]:
    strides, step = [1] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * (max(shape[dim], 1) if isinstance(shape[dim], int) else shape[dim])
    return tuple(strides)


def inverse(order: Order) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def noted(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Orders:
    """What `operator` must be given again, when it is traced with these arguments."""

    def note(value: Any) -> Order | None:
        # XLA has no strides.
        return order_of(value) if isinstance(value, Tensor) and value.dim() and value.device.type != "xla" else None

    if takes_any_layout(operator):
        return {}
    orders: Orders = {}
    names = argument_names(operator)
    given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    for key, value in given:
        if isinstance(value, (tuple, list)) and any(map(note, value)):
            orders[key] = [note(item) for item in value]
        elif (order := note(value)) is not None:
            # CUDA's attention pads the rows of its bias to align them, and a copy would undo that.
            is_padded = (key if isinstance(key, str) else names[key]) == "attn_bias" and not is_dense(value)
            if not is_padded:
                orders[key] = order
    return orders


def laid_out(tensor: Tensor, order: Order) -> Tensor:
    """`tensor`, or a copy of it, that is dense in `order` and is no conjugate or negative view."""
    is_plain = order == tuple(range(len(order)))
    if not _compat.is_tracing() and not tensor.is_conj() and not tensor.is_neg():
        # Kernels tell channels-last by the strides of all dimensions, also those of size one.
        agrees = tensor.is_contiguous() if is_plain else tensor.stride() == dense_strides(tensor.shape, order)
        if agrees:
            return tensor
    # What another tracer records may later run on other strides, so there the copy is always made.
    if is_plain:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse(order))


def in_order(tensor: Tensor, order: Order | None) -> Tensor:
    """A copy of `tensor` in `order`, unless that is the contiguous one. Unlike `laid_out` this gives no view."""
    if order is None or order == tuple(range(len(order))) or tensor.device.type == "xla":
        return tensor
    return tensor.new_empty_strided(tensor.shape, dense_strides(tensor.shape, order)).copy_(tensor)
