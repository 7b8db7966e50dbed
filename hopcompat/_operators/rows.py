"""What a scan goes over."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from hopcompat._call import Tree
from hopcompat._errors import ArgumentError, describe, fail
from hopcompat._results import join, split
from hopcompat._trees import leaf_names


class Rows:
    """`xs` as tensors whose first dimension is the one to scan."""

    def __init__(self, xs: Tree, dim: int, length: int | None, device: torch.device) -> None:
        self._xs = xs
        if isinstance(xs, Tensor) and dim == 0 and length is None and xs.ndim:
            (self.tensors, self._layout), self.is_count, self.is_bare, self.dim = split(xs), False, True, 0
            return
        tensors, self._layout = split(xs)
        for position, tensor in enumerate(tensors):
            if not isinstance(tensor, Tensor):
                name = self.names()[position]
                fail(ArgumentError, f"`{name}` is a {describe(tensor)}. Stack what you scan into a tensor.")
        self.is_count = not tensors
        self.is_bare = isinstance(xs, Tensor)
        self.dim = dim + tensors[0].dim() if tensors and dim < 0 else dim
        for position, tensor in enumerate(tensors):
            if not 0 <= self.dim < tensor.dim():
                name = self.names()[position]
                fail(ArgumentError, f"`{name}` is {describe(tensor)}, which has no dimension {dim} to scan.")
        self.tensors = [tensor.movedim(self.dim, 0) if self.dim else tensor for tensor in tensors]
        lengths = [tensor.shape[0] for tensor in self.tensors] + ([] if length is None else [length])
        if any([other != lengths[0] for other in lengths[1:]]):
            listing = "".join([f"  {name}: {size}\n" for name, size in zip([*self.names(), "length"], lengths)])
            fail(ArgumentError, f"The lengths to scan differ.\n{listing}Slice or pad them to one length.")
        if self.is_count and length is not None:
            self.tensors = [torch.arange(length, device=device)]

    @property
    def given(self) -> tuple[object, ...]:
        """All that a trace depends on, beside the tensors."""
        return *self._layout[0], self._layout[1]

    def names(self) -> list[str]:
        return [name for name, present in zip(leaf_names(self._xs, "xs"), self._layout[0]) if present]

    def pack(self, rows: Sequence[Tensor]) -> Tree:
        return rows[0] if self.is_bare else None if self.is_count else join(self._layout, rows)

    def slices(self, tensors: Sequence[Tensor]) -> Iterable[Tree]:
        if self.is_bare:
            return tensors[0].unbind()
        rows = zip(*[tensor.unbind() for tensor in tensors])
        is_flat = type(self._xs) is tuple and all(isinstance(x, Tensor) for x in self._xs) and not self.is_count
        return rows if is_flat else (self.pack(row) for row in rows)
