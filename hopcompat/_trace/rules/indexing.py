"""`xs[i]` and `out[i] = y` for a 0-d tensor `i`, which torch would read with `.item()`.

The row is gathered instead. torch gives a view, so a write to the row or to its base is passed on to the other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hopcompat._assertions import ensure
from hopcompat._compat import version
from hopcompat._errors import FIXED_SIZES, TraceError, fail
from hopcompat._ir.records import Count
from hopcompat._ir.slices import Part
from hopcompat._state.numbers import as_tensor
from hopcompat._trace.session import Session, current_session, sizes_may_vary

aten = torch.ops.aten


def _is_counter(index: Any) -> bool:
    if not isinstance(index, Tensor) or index.dim() != 0:
        return False
    return not (index.is_floating_point() or index.is_complex() or index.dtype in (torch.bool, torch.uint8))


def _has_open_bound(index: object) -> bool:
    return type(index) is slice and (_is_counter(index.start) or _is_counter(index.stop))


def _varying_session() -> Session | None:
    return current_session() if sizes_may_vary() else None


def _dims_taken(index: Any) -> int:
    if index is None or index is Ellipsis or isinstance(index, bool):
        return 0
    is_mask = isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)
    return index.dim() if is_mask else 1


def dim_at(tensor: Tensor, parts: Sequence[object], position: int) -> int:
    """The dimension that one part of an index is for."""
    if any(part is Ellipsis for part in parts[:position]):
        return tensor.dim() - sum(map(_dims_taken, parts[position:]))
    return sum(map(_dims_taken, parts[:position]))


def refuse_slice() -> NoReturn:
    fail(
        TraceError,
        f"A slice bound or step is known only when the loop runs. {FIXED_SIZES}\n"
        "For `x[:n]`, keep the full shape and mask it: `x * (torch.arange(len(x)) < n)`. For a window of a fixed "
        "length, write `x.narrow(0, start, length)`.",
    )


@dataclass
class _Row:
    base: Tensor
    where: list[Tensor | None]
    row: Tensor  # keeps the indexed dimension
    versions: tuple[int, int]

    def sync(self) -> bool:
        if version(self.row) != self.versions[1]:
            aten.index_put_(self.base, self.where, self.row)
        elif version(self.base) != self.versions[0]:
            # A view made under `no_grad`, or of a leaf, never joins the graph by a write to its base.
            with torch.set_grad_enabled(torch.is_grad_enabled() and self.base.grad_fn is not None):
                self.row.copy_(aten.index(self.base, self.where))
        else:
            return False
        self.versions = version(self.base), version(self.row)
        return True


def _where(condition: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Torch's kernel takes a condition of bytes, and its fake tensors do not."""
    return torch.where(condition.bool() if condition.dtype == torch.uint8 else condition, *args, **kwargs)


class Indexing(TorchFunctionMode):
    def __init__(self, shapes_only: bool = False) -> None:
        super().__init__()
        self._shapes_only = shapes_only
        self._rows: list[_Row] = []
        self._handlers: dict[Any, Callable[..., Any]] = {
            Tensor.__getitem__: self._get,
            Tensor.__setitem__: self._set,
            Tensor.select: self._select,
            torch.select: self._select,
            Tensor.narrow: self._narrow,
            torch.narrow: self._narrow,
            torch.where: _where,
            Tensor.where: lambda tensor, condition, other: _where(condition, tensor, other),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._handlers.get(func, func)(*args, **(kwargs or {}))
        self._write_through()
        return result

    def _write_through(self) -> None:
        """Written rows into their bases, innermost first, and then the bases into the other rows."""
        for row in reversed(self._rows):
            if version(row.row) != row.versions[1]:
                row.sync()
        for row in self._rows:
            row.sync()

    def _get(self, tensor: Tensor, index: Any) -> Tensor:
        tensor, index = self._gather(tensor, index)
        return tensor[index]

    def _set(self, tensor: Tensor, index: Any, value: Any) -> None:
        count = len(self._rows)
        tensor, index = self._gather(tensor, index)
        tensor[index] = value
        self._write_through()
        del self._rows[count:]

    def _select(self, input: Tensor, dim: int, index: Any) -> Tensor:
        if not _is_counter(index):
            return input.select(dim, index)
        return self._get(input, (*[slice(None)] * (dim % input.dim()), index))

    def _narrow(self, input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
        if _is_counter(length) and (session := _varying_session()) is not None:
            size = input.shape[dim]
            start = start + size * (start < 0)
            ensure(
                (length >= 0) & (start >= 0) & (start + length <= size),
                "`narrow` reaches outside its tensor.",
                RuntimeError,
            )
            return self._slice(session, input, dim % input.dim(), slice(start, start + length))
        if not _is_counter(start) or self._shapes_only:
            return input.narrow(dim, 0 if _is_counter(start) else start, length)
        return self._take(input, dim % input.dim(), start + torch.arange(length, device=start.device))

    def _slice(self, session: Session, tensor: Tensor, dim: int, part: slice) -> Tensor:
        """For bounds that are tensors. The length is a local size."""
        size, step = tensor.shape[dim], 1 if part.step is None else part.step
        if type(step) is not int or step < 1:
            refuse_slice()
        device = next(bound.device for bound in (part.start, part.stop) if isinstance(bound, Tensor))

        def clamped(bound: Tensor | Count | None, default: Count) -> Tensor:
            if bound is None:
                return as_tensor(default, device)
            position = bound.to(device, torch.int64) if isinstance(bound, Tensor) else as_tensor(bound, device)
            return torch.where(position < 0, position + size, position).clamp(min=0).minimum(as_tensor(size, device))

        start, stop = clamped(part.start, 0), clamped(part.stop, size)
        length = session.size_of(((stop - start).clamp(min=0) + step - 1) // step, most=size)
        if part.start is None and step == 1:
            return tensor.narrow(dim, 0, length)
        return self._take(tensor, dim, start + Part(dim, 0, length, step).positions(device))

    def _take(self, tensor: Tensor, dim: int, positions: Tensor) -> Tensor:
        where = [*[None] * dim, positions.to(tensor.device, torch.int64, copy=True)]
        row = aten.index(tensor, where)
        self._rows.append(_Row(tensor, where, row, (version(tensor), version(row))))
        return row

    def _gather(self, tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
        """An equal lookup that has 0 in the place of each counter."""
        parts = list(index) if isinstance(index, tuple) else [index]
        if not any(_is_counter(part) or type(part) is torch.SymInt or _has_open_bound(part) for part in parts):
            return tensor, index
        for position, part in enumerate(parts):
            if type(part) is torch.SymInt:  # As an index, torch would fix it at its present value.
                dim = dim_at(tensor, parts, position)
                tensor, parts[position] = tensor.select(dim, part).unsqueeze(dim), 0
            elif _has_open_bound(part) and (session := _varying_session()) is not None:
                tensor, parts[position] = (
                    self._slice(session, tensor, dim_at(tensor, parts, position), part),
                    slice(None),
                )
            elif _is_counter(part):
                if not self._shapes_only:
                    tensor = self._take(tensor, dim_at(tensor, parts, position), part.reshape(1))
                parts[position] = 0
        return tensor, tuple(parts)
