"""`x[mask]` and `nonzero` at their true length, which is a local size."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hopcompat._compat.symbolic import assume
from hopcompat._ir.slices import Part
from hopcompat._trace.rules.indexing import dim_at
from hopcompat._trace.session import Session


def true_positions(session: Session, mask: Tensor) -> Tensor:
    """`mask.nonzero()[:, 0]`, from operators that every back end has."""
    count = mask.shape[0]
    ranks = torch.where(mask, mask.cumsum(0) - 1, count)  # The others all land on one spare place.
    numbers = torch.arange(count, device=mask.device)
    ordered = numbers.new_zeros(count + 1).index_put([ranks], numbers)
    return Part(0, 0, session.size_of(mask.sum(), most=count)).of(ordered)


class Selections(TorchFunctionMode):
    """A mask in an index gives way to the positions at which it is true."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._handlers: dict[object, Callable[..., object]] = {
            Tensor.__getitem__: lambda tensor, index: tensor[self._without_masks(tensor, index)],
            Tensor.__setitem__: self._set,
            torch.where: self._where,
            **dict.fromkeys((torch.nonzero, Tensor.nonzero, torch.argwhere, Tensor.argwhere), self._nonzero),
            **dict.fromkeys((torch.masked_select, Tensor.masked_select), self._masked_select),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handlers.get(func, func)(*args, **(kwargs or {}))

    def _positions(self, mask: Tensor) -> Tensor:
        """Among the elements of `mask`."""
        return true_positions(self._session, mask.flatten())

    def _coordinates(self, mask: Tensor) -> list[Tensor]:
        positions, found = self._positions(mask), list[Tensor]()
        for size in reversed(mask.shape[1:]):
            divisor = torch.sym_max(size, 1)
            found.insert(0, positions % divisor)
            positions = positions // divisor
        return [positions, *found]

    def _nonzero(self, input: Tensor, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
        coordinates = self._coordinates(input if input.dtype == torch.bool else input != 0)
        return tuple(coordinates) if as_tuple else torch.stack(coordinates, 1)[:, : input.dim()].contiguous()

    def _where(self, condition: Tensor, *others: Tensor, **options: Tensor) -> Tensor | tuple[Tensor, ...]:
        return (
            torch.where(condition, *others, **options) if others or options else self._nonzero(condition, as_tuple=True)
        )

    def _masked_select(self, input: Tensor, mask: Tensor) -> Tensor:
        input, mask = torch.broadcast_tensors(input, mask)
        return input.flatten().index_select(0, self._positions(mask))

    def _set(self, tensor: Tensor, index: object, value: Tensor | float) -> None:
        is_filled = not isinstance(value, Tensor) or not value.dim()
        tensor[index if is_filled else self._without_masks(tensor, index)] = value  # type: ignore[index]

    def _without_masks(self, tensor: Tensor, index: Any) -> Any:
        parts = list(index) if type(index) is tuple else [index]
        if not any(map(_is_mask, parts)):
            return index
        for position, part in enumerate(parts):
            dim = dim_at(tensor, parts, position)
            for size, covered in zip(part.shape, tensor.shape[dim:]) if _is_mask(part) else ():
                assume(size == covered, "The shape of the mask does not match that of the indexed tensor.")
        return tuple(new for part in parts for new in (self._coordinates(part) if _is_mask(part) else [part]))


def _is_mask(part: object) -> bool:
    return isinstance(part, Tensor) and part.dtype == torch.bool and part.dim() > 0
