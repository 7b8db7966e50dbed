"""Calls that take tensors without any mode seeing them. They are redirected while some thread traces a body.

For every other thread, and once the trace is over, they are torch's own.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from hopcompat import _compat
from hopcompat._compat.export import is_checkpoint
from hopcompat._ir.tracer import lock
from hopcompat._state import footprint, function_modes
from hopcompat._trace.gradients import custom
from hopcompat._trace.randomness import seeding
from hopcompat._trace.rules import attention, sync_batch_norm
from hopcompat._trace.session import current_session

_originals: list[tuple[Any, str, Any]] = []


def _apply(cls: type, *args: Any, **kwargs: Any) -> Any:
    """`autograd.Function.apply` would tie its gradient to the user's tensor, not to the stand-in."""
    if (session := current_session()) is not None:
        args = tuple(session.lift(arg) if isinstance(arg, Tensor) else arg for arg in args)
        if is_checkpoint(cls):
            tracked = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
            with torch.set_grad_enabled(torch.is_grad_enabled() and tracked):
                return args[0](*args[2:])
        return custom.applied(session, cls, args, lambda function: _original_apply(function)(*args, **kwargs))
    return _original_apply(cls)(*args, **kwargs)


def _original_apply(cls: type) -> Callable[..., Any]:
    return vars(_compat.FunctionBase)["apply"].__get__(None, cls)


def _no_checkpoint(original: Callable[..., Any]) -> Callable[..., Any]:
    """Backward recomputes the whole step anyway. A second recomputation would move state and draw new numbers."""
    return lambda *args, **kwargs: original(*args, **kwargs) if current_session() is None else iter([None])


def lifting(original: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.func` would hide the user's tensor inside a wrapper."""

    def wrap(tensor: Tensor, *args: Any) -> Tensor:
        return original(tensor if (session := current_session()) is None else session.lift(tensor), *args)

    return wrap


def _plain_gru(cls: Any) -> Callable[..., Any]:
    """torch_xla swaps `nn.GRU` for a subclass that calls its own `scan`, which cannot be traced."""
    original = cls.forward
    return lambda *args, **kwargs: (original if current_session() is None else cls.__base__.forward)(*args, **kwargs)


def _replacements() -> list[tuple[Any, str, Any]]:
    generator = _compat.checkpoint_generator_name()
    wrappers = [(getattr(_compat, module), name) for module, name in _compat.FUNC_WRAPPERS]
    gru = getattr(sys.modules.get("torch_xla.experimental.gru"), "GRU", None)
    return [
        *([] if gru is None else [(gru, "forward", _plain_gru(gru))]),
        (_compat.function_apply_owner(), "apply", classmethod(_apply)),
        (torch.utils.checkpoint, generator, _no_checkpoint(getattr(torch.utils.checkpoint, generator))),
        *((module, name, lifting(getattr(module, name))) for module, name in wrappers),
        # No mode sees the calls inside a function that it was handed, such as `multi_head_attention_forward`.
        (torch.nn.functional, "scaled_dot_product_attention", attention.attention),
        (torch.nn.SyncBatchNorm, "forward", sync_batch_norm.in_bodies(torch.nn.SyncBatchNorm.forward)),
        *seeding.replacements(),
    ]


@contextlib.contextmanager
def redirected() -> Iterator[None]:
    """A body runs in here, on the thread that holds the tracer's lock."""
    is_outermost = not _originals
    try:
        for owner, name, replacement in _replacements() if is_outermost else ():
            _originals.append((owner, name, vars(owner).get(name)))
            if replacement is seeding.HIDDEN:
                delattr(owner, name)
            else:
                setattr(owner, name, replacement)
        with function_modes.applied(), footprint.watching():
            yield
    finally:
        if is_outermost:
            _restore()


def _restore() -> None:
    while _originals:
        owner, name, original = _originals.pop()
        if original is None:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


lock.when_orphaned.append(_restore)
