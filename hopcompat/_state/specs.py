"""The type of one tensor."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Spec(NamedTuple):
    shape: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> Spec:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device)

    def stacked(self, length: Any) -> Spec:
        return self._replace(shape=(length, *self.shape))

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)

    def zeros(self) -> Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    @property
    def nbytes(self) -> Any:
        return math.prod(self.shape) * self.dtype.itemsize
