"""Gradients of a list that is kept as the rows of a tensor. An item that the loss does not use must get no cotangent.

Where rows are taken out, backward gives the others an `ABSENT_ROW`. Where an item became a row, backward looks for one,
but only if some list in the same backward has left rows out. Hooks do both, so every other derivative is torch's own.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._compat import autograd, transforms
from hopcompat._ir import cotangents
from hopcompat._ir.records import Spec
from hopcompat._program import observed
from hopcompat._trace.gradients import backward
from hopcompat._trace.session import current_session

Optionals = tuple[Tensor | None, ...]

_WHOLE = (None, None, 1), (0, None, 1)  # as the bounds of a slice
# The latest calls of backward in which a list had absent rows
_with_absent_rows: deque[int] = deque(maxlen=64)


def has_absent_rows() -> bool:
    """Whether some list has had any in the backward that is running."""
    return bool(_with_absent_rows) and autograd.current_backward() in _with_absent_rows


def as_row(item: Tensor) -> Tensor:
    """`item[None]`."""
    is_empty = any([type(size) is int and size == 0 for size in item.shape])

    def hook(gradients: Optionals, _: Optionals) -> Optionals | None:
        if (gradient := gradients[0]) is None or not _is_first_backward(gradient) or is_empty:
            return None
        if current_session() is not None:
            return (cotangents.of_item(gradient),)
        return (None,) if has_absent_rows() and not cotangents.has_cotangent(gradient) else None

    if _is_tracked(result := item[None]):
        result.grad_fn.register_hook(autograd.outside_dynamo(hook))  # type: ignore[union-attr]
    return result


def stack(items: Sequence[Tensor]) -> Tensor:
    """`torch.stack(items)`. An item whose row is absent gets no gradient."""

    def hook(gradients: Optionals, _: Optionals) -> Optionals | None:
        given = [gradient for gradient in gradients if gradient is not None]
        if not given or not has_absent_rows() or not _is_first_backward(given[0]) or current_session() is not None:
            return None
        flags = iter(torch.stack([*map(cotangents.has_cotangent, given)]).tolist())
        return tuple(gradient if gradient is not None and next(flags) else None for gradient in gradients)

    if _is_tracked(result := torch.stack(list(items))) and result.numel():
        result.grad_fn.register_hook(autograd.outside_dynamo(hook))  # type: ignore[union-attr]
    return result


def without_rows(gradient: Tensor, present: Sequence[bool]) -> Tensor:
    """The gradient of a scan's `xs`, which are a list's items. Only some of them were used."""
    flags = torch.tensor(present, device=gradient.device).reshape(-1, *[1] * (gradient.dim() - 1))
    return _left_out(torch.where(flags, gradient + 0.0, cotangents.ABSENT_ROW))


def item(rows: Tensor, position: int | Tensor) -> Tensor:
    """`rows[position]`, in memory of its own."""
    if type(position) is not int:
        return rows[position].clone()
    like = Spec.of(rows)
    # Adding zero turns a cotangent's own negative zeros into positive ones.
    view = _hooked(rows[position], lambda g: _left_out(_blank(like).select_scatter(g + 0.0, 0, position)))
    return _copies(rows, [view])[0]


def part(rows: Tensor, index: slice) -> Tensor:
    """`rows[index]`."""
    like, bounds = Spec.of(rows), (index.start, index.stop, index.step or 1)
    if any(type(bound) is not int for bound in bounds if bound is not None) or bounds in _WHOLE:
        return rows[index]
    return _hooked(rows[index], lambda g: _left_out(_blank(like).slice_scatter(g, 0, *bounds)))


def selected(rows: Tensor, positions: Tensor) -> Tensor:
    """The rows at these distinct positions. The others are no items, or `item` follows."""
    like, positions = Spec.of(rows), positions.to(rows.device)

    def spread(cotangent: Tensor) -> Tensor | None:
        is_needed = has_absent_rows() or current_session() is not None
        return _blank(like).index_copy(0, positions, cotangent) if is_needed else None

    return _hooked(rows.index_select(0, positions), spread)


def items(rows: Tensor) -> list[Tensor]:
    """`rows.unbind()`, each in memory of its own."""
    views, like = rows.unbind(), Spec.of(rows)._replace(shape=rows.shape[1:])

    def stack(_: Optionals, given: Optionals) -> Optionals | None:
        present = [cotangent for cotangent in given if cotangent is not None]
        if len(present) in (0, len(given)) or not _is_first_backward(present[0]):
            return None
        blank = _blank(like)
        return (_left_out(torch.stack([blank if cotangent is None else cotangent + 0.0 for cotangent in given])),)

    if views and _is_tracked(views[0]):
        views[0].grad_fn.register_hook(autograd.outside_dynamo(stack))  # type: ignore[union-attr]
    return _copies(rows, views)


def _copies(rows: Tensor, views: Sequence[Tensor]) -> list[Tensor]:
    copies = [view.clone() for view in views]
    if copies and _is_tracked(copies[0]) and _compat.runs_for_real() and (taker := views[0].grad_fn) is not None:
        observed.watch_items(rows, taker, copies)
    return copies


def _hooked(result: Tensor, gradient_of: Callable[[Tensor], Tensor | None]) -> Tensor:
    """`gradient_of` gives the gradient of the call that made `result`, or None to leave that to torch."""

    def hook(_: Optionals, given: Optionals) -> Optionals | None:
        if given[0] is None or not _is_first_backward(given[0]):
            return None
        return None if (gradient := gradient_of(given[0])) is None else (gradient,)

    if _is_tracked(result):
        result.grad_fn.register_hook(autograd.outside_dynamo(hook))  # type: ignore[union-attr]
    return result


def _is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_floating_point() and not _compat.is_transformed() and not tensor.is_leaf


def _is_first_backward(cotangent: Tensor) -> bool:
    if torch.is_grad_enabled() or _compat.is_transformed() or transforms.is_legacy_batched(cotangent):
        return False
    return _compat.runs_for_real() if current_session() is None else backward.is_being_traced()


def _blank(like: Spec) -> Tensor:
    return torch.full(like.shape, cotangents.ABSENT_ROW, dtype=like.dtype, device=like.device)


def _left_out(cotangent: Tensor) -> Tensor:
    if current_session() is None and not has_absent_rows():
        _with_absent_rows.append(autograd.current_backward())
    return cotangents.with_absent_rows(cotangent)
