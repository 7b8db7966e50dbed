"""How a module is called, and who else holds a tensor's memory."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

# What `module(x)` runs, unless a tracer has put its own function there, and what that runs in turn
MODULE_CALL: Any = nn.Module._wrapped_call_impl
MODULE_CALL_WITH_HOOKS = nn.Module._call_impl


def has_views(tensor: Tensor) -> bool:
    """Whether another tensor lies in the same memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor, and `storage`


def is_compiled(function: object) -> bool:
    """Whether `torch.compile` returned it."""
    return hasattr(function, "_torchdynamo_orig_callable")
