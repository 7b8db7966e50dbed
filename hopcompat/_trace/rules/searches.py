"""`mask.nonzero()[0]`, the usual way to look for a position. How many there are is not known, but each one is."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from hopcompat import _trees
from hopcompat._assertions import ensure
from hopcompat._errors import TraceError
from hopcompat._trace.session import Session


def nonzero(session: Session, input: Tensor, *, as_tuple: bool = False) -> Positions | tuple[Positions, ...]:
    if as_tuple:
        return tuple(Positions(session, input, dim) for dim in range(max(input.dim(), 1)))
    return Positions(session, input, slice(input.dim()))


class Positions:
    """Takes the place of a tensor that can only be indexed, first by an int."""

    def __init__(self, session: Session, searched: Tensor, dims: int | slice) -> None:
        self._session, self._shape, self._dims = session, searched.shape or (1,), dims
        self._counts = (searched != 0).flatten().cumsum(0)

    def __getitem__(self, index: Any) -> Tensor:
        which, *rest = index if type(index) is tuple else (index,)
        if type(which) is not int or not self._counts.numel():
            self.refuse()
        total = self._counts[-1]
        earlier = total + which if which < 0 else total.new_full((), which)
        ensure(
            (earlier >= 0) & (earlier < total),
            f"index {which} is out of bounds for the result of `nonzero`",
            IndexError,
        )
        position = (self._counts <= earlier).sum().clamp(max=len(self._counts) - 1)
        coordinates: list[Tensor] = []
        for size in reversed(self._shape):
            coordinates.insert(0, position % size)
            position = position // size
        return torch.stack(coordinates)[self._dims][tuple(rest)]

    def refuse(self, *_: object) -> NoReturn:
        self._session.select_if_possible()
        self._session.refuse(
            TraceError,
            "The shape that `nonzero` returns depends on the data, and shapes in a lowered body are fixed.\n"
            "Take one position, as in `mask.nonzero()[0]`, or keep the full shape and mask it, with `torch.where` or "
            "`masked_fill`. If only the first trip searches, give it the answer before the loop.",
        )

    @classmethod
    def __torch_function__(cls, func: object, types: object, args: object = (), kwargs: object = None) -> NoReturn:
        next(leaf for leaf in _trees.leaves([args, kwargs]) if type(leaf) is cls).refuse()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Pytrees and torch ask for such names.
            raise AttributeError(name)
        self.refuse()

    __len__ = __iter__ = __bool__ = __index__ = __hash__ = refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __add__ = __sub__ = __mul__ = __floordiv__ = __mod__ = refuse
