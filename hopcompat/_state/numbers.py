"""Python's numbers as 0-d tensors: their dtypes, and the device on which they live."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hopcompat import _compat

Kind = type[bool] | type[int] | type[float]
DTYPES: dict[Kind, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
LARGEST = 2**62
WITHOUT_FLOAT64 = ("mps",)  # On these devices a float stays on the host, and is rounded when it meets a tensor.
_KINDS: dict[type, Kind] = {
    **{kind: kind for kind in DTYPES},
    **{torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float},
    **{np.bool_: bool, np.int64: int, np.float64: float},
}


class Traced:
    """A number whose value only the running program knows."""

    __slots__ = ("kind", "tensor")
    kind: Kind
    tensor: Tensor


def kind_of(value: Any) -> Kind | None:
    """None for what is no number."""
    return value.kind if issubclass(type(value), Traced) else _KINDS.get(type(value))


def as_tensor(value: Any, device: torch.device, kind: Kind | None = None) -> Tensor:
    """The number as a 0-d tensor on `device`, or on the host if that device cannot hold it."""
    dtype = DTYPES[kind or kind_of(value) or float]
    device = home(device, dtype)
    if issubclass(type(value), Traced):
        return moved(value.tensor, device, dtype)
    value = value.item() if isinstance(value, np.generic) else value
    if device.type == "xla" and not _compat.is_tracing():
        # As data. A constant in the graph would make each new value a new compilation.
        return torch.tensor(value, dtype=dtype).to(device)
    return torch.scalar_tensor(value, dtype=dtype, device=device)


def home(device: torch.device, dtype: torch.dtype) -> torch.device:
    """Where the numbers of a loop on `device` live."""
    return torch.device("cpu") if dtype == torch.float64 and device.type in WITHOUT_FLOAT64 else device


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Casts on the side that wants 64 bits or has them, so that the other device never sees a float64."""
    return tensor.to(device).to(dtype) if dtype == torch.float64 else tensor.to(dtype).to(device)
