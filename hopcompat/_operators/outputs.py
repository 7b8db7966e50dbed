"""A scan's outputs in plain eager mode. Each must keep the value that it had when its step ended."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from hopcompat import _torch
from hopcompat._errors import StateError, fail
from hopcompat._operators.values import tensors_only
from hopcompat._results import conform, join, split
from hopcompat._torch import pytree


class Outputs:
    """Copying every output would slow a small step by a tenth. So the first steps show whether there is any need."""

    _TRIAL = 3

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._ys: list[Any] = []
        # Two lists, because a pair for each step would set off the garbage collector.
        self._watched: list[Tensor] = []
        self._versions: list[int] = []
        self._copies = True

    def append(self, y: Any) -> None:
        if not self._copies and isinstance(y, Tensor):
            self._watched.append(y)
            self._versions.append(_torch.version(y))
        elif y is not None or (self._ys and self._ys[0] is not None):
            if isinstance(y, Tensor) and len(self._ys) < self._TRIAL and not y.is_inference():
                self._watched.append(y)
                self._versions.append(_torch.version(y))
                if len(self._watched) == self._TRIAL:
                    self._copies, self._watched, self._versions = self._reused(), [], []
            y = y.clone() if isinstance(y, Tensor) else self._copied(y)
        self._ys.append(y)

    def stacked(self) -> Any:
        ys = self._ys
        if not self._copies and self._written():
            fail(StateError, "A step wrote to the output of an earlier step.\nReturn a `.clone()` of it as `y`.")
        if not ys or all(y is None for y in ys):
            return None
        # `stack` finds a wrong shape or a None sooner than we would, but promotes dtypes.
        with contextlib.suppress(AttributeError, RuntimeError):
            if len({y.dtype for y in ys}) == 1:
                return torch.stack(ys)
        rows = [split(conform(ys[0], y, ("step 0", f"step {step}")))[0] for step, y in enumerate(ys)]
        return join(split(ys[0])[1], [torch.stack(column) for column in zip(*rows)])

    def _copied(self, tree: Any) -> Any:
        return pytree.tree_map_only(Tensor, Tensor.clone, tensors_only(tree, self._device, "y"))

    def _written(self) -> bool:
        return list(map(_torch.version, self._watched)) != self._versions

    def _reused(self) -> bool:
        """Whether an output has been written since, or shares its memory with another, as a buffer would."""
        if any(map(_torch.is_func_wrapper, self._watched)) or self._written():
            return True
        return len(set(map(_torch.storage_of, self._watched))) < len(self._watched)
