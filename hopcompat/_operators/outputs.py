"""A scan's outputs in plain eager mode. Each must keep the value that it had when its step ended."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._errors import StateError, fail
from hopcompat._operators.matching import Matcher, matcher
from hopcompat._operators.values import tensors_only
from hopcompat._results import conform, join, split


class Outputs:
    """Copying every output would slow a small step by a tenth. So the first steps show whether there is any need."""

    _TRIAL = 3

    def __init__(self, device: torch.device) -> None:
        self._device, self._steps, self._copies = device, 0, True
        self._first: Any = None
        self._matches: Matcher = lambda value, found: False
        self._tensors: list[Tensor] = []
        self._originals: list[Tensor] = []  # of the trial's copies
        self._versions: list[int] = []

    def append(self, y: Any) -> None:
        tensors, start = self._tensors, len(self._tensors)
        if not self._matches(y, tensors):
            tensors[start:] = self._checked(y)
        self._steps += 1
        if not self._copies:
            _compat.note_versions(tensors, self._versions)
            return
        if self._steps <= self._TRIAL:
            self._originals += tensors[start:]
            _compat.note_versions(self._originals, self._versions)
        tensors[start:] = [tensor.clone() for tensor in tensors[start:]]
        if self._steps == self._TRIAL:
            self._copies, self._originals, self._versions = self._reused(), [], []
            _compat.note_versions(tensors, self._versions)

    def stacked(self) -> Any:
        if not self._copies and self._written(self._tensors):
            fail(StateError, "A step wrote to the output of an earlier step.\nReturn a `.clone()` of it as `y`.")
        first, layout = split(self._first)
        return join(layout, [torch.stack(self._tensors[i :: len(first)]) for i in range(len(first))])

    def _checked(self, y: Any) -> list[Tensor]:
        y = tensors_only(y, self._device, "y")
        if self._steps:
            return split(conform(self._first, y, ("step 0", f"step {self._steps}"), any_dtype=True))[0]
        tensors, layout = split(y)
        self._first, self._matches = join(layout, tensors), matcher(y)
        return tensors

    def _written(self, tensors: list[Tensor]) -> bool:
        now: list[int] = []
        _compat.note_versions(tensors, now)
        return now != self._versions

    def _reused(self) -> bool:
        """Whether an output has been written since, or shares its memory with another, as a buffer would."""
        ys = self._originals
        if any(y.is_inference() or _compat.is_func_wrapper(y) for y in ys) or self._written(ys):
            return True
        return len(set(map(_compat.storage_of, ys))) < len(ys)
