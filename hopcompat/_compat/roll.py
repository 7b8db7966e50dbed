"""How a module is called, and who else holds a tensor's memory."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

F = TypeVar("F", bound=Callable[..., object])

# What `module(x)` runs, unless a tracer has put its own function there, and what that runs in turn
MODULE_CALL: Any = nn.Module._wrapped_call_impl
MODULE_CALL_WITH_HOOKS = nn.Module._call_impl
_globals = vars(nn.modules.module)


def bare_forward(module: nn.Module) -> FunctionType | None:
    """The `forward` of its class, if `MODULE_CALL` does nothing but call that."""
    own, kind = module.__dict__, type(module)
    is_more = (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or _globals["_global_forward_hooks"]
        or _globals["_global_forward_pre_hooks"]
        or _globals["_global_backward_hooks"]
        or _globals["_global_backward_pre_hooks"]
        or "_compiled_call_impl" in own
        or "forward" in own
        or kind._call_impl is not MODULE_CALL_WITH_HOOKS
    )
    if is_more or type(forward := module.forward) is not MethodType or forward.__self__ is not module:
        return None
    return forward.__func__ if type(forward.__func__) is FunctionType else None


def has_views(tensor: Tensor) -> bool:
    """Whether another tensor lies in the same memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor, and `storage`


def is_compiled(function: object) -> bool:
    """Whether `torch.compile` or `hopcompat.compile` returned it."""
    return hasattr(function, "_torchdynamo_orig_callable") or hasattr(function, "dynamo_ctx")


def mark_compiled(wrapper: F, function: object) -> F:
    vars(wrapper).setdefault("_torchdynamo_orig_callable", function)
    return wrapper
