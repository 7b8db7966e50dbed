"""Keeps a body's stand-ins, which have no data, from torch_xla's own kernels. Some calls get past every mode."""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hopcompat._compat import TorchDispatchMode
from hopcompat._compat.kernels import metadata_only
from hopcompat._errors import TraceError
from hopcompat._trace.session import Session

aten = torch.ops.aten

# torch_xla has its own autograd functions for the calls on the left.
_POOLS = {
    **dict.fromkeys((F.max_pool2d, torch.max_pool2d), aten.max_pool2d_with_indices),
    **dict.fromkeys((F.max_pool3d, torch.max_pool3d), aten.max_pool3d_with_indices),
}
_SYMPTOMS = ("Expected XLA tensor", "its data is not allocated yet")


def interceptors(session: Session) -> list[Any]:
    """The modes to enter before all others of a session."""
    return [_ViewsInPlace(), _Calls(session)] if "torch_xla" in sys.modules else []


def _met_a_kernel(error: RuntimeError) -> bool:
    return any(symptom in str(error) for symptom in _SYMPTOMS)


def _on_xla(args: Any) -> bool:
    return any(isinstance(arg, Tensor) and arg.device.type == "xla" for arg in args)


def _pool(operator: Any, input: Tensor, kernel_size: Any, stride: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    kwargs.pop("return_indices", None)
    return operator(input, kernel_size, stride or [], *args, **kwargs)[0]


class _Calls(TorchFunctionMode):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _POOLS and _on_xla([*args, *kwargs.values()]):
            return _pool(_POOLS[func], *args, **kwargs)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not _met_a_kernel(error) or not _on_xla([*args, *kwargs.values()]):
                raise
        self._session.refuse(
            TraceError,
            f"torch_xla runs `{getattr(func, '__name__', func)}` by a kernel of its own, which cannot be traced.\n"
            "Move the call out of the body, or write it with other operators.",
        )


class _ViewsInPlace(TorchDispatchMode):
    """After `x.t_()` functionalization repeats the call on its wrapper, with the device's kernel."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if torch.Tag.inplace_view not in func.tags or not _met_a_kernel(error):
                raise
        with metadata_only():
            func(*args, **(kwargs or {}))
        return args[0]
