"""Dynamo, as code that runs for real meets it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils import checkpoint

T = TypeVar("T")

_CHECKPOINT = checkpoint.__file__


def _eval_frame() -> Any:
    return getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)


# Not None when Python runs for real inside `torch.compile`, which is to say after a graph break.
frame_callback: Callable[[], object] = getattr(_eval_frame(), "get_eval_frame_callback", lambda: None)


def never_a_frame(function: Callable[..., Any]) -> None:
    """Let Dynamo inline `function`, but never compile it on its own after a graph break."""
    frames = _eval_frame()
    with contextlib.suppress(AttributeError):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)


def in_function_forward() -> bool:
    """Whether the `forward` of an `autograd.Function` is running, as that of a reentrant `checkpoint` does."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def reentrant_checkpoints() -> list[Any]:
    """The `ctx` of each that is running, outermost first. Its backward will call `ctx.run_function` again."""
    found: list[Any] = []
    frame: types.FrameType | None = sys._getframe() if in_function_forward() else None
    while frame is not None:
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
            ctx = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(ctx, torch.autograd.function.FunctionCtx) and hasattr(ctx, "run_function"):
                found.insert(0, ctx)
        frame = frame.f_back
    return found


def compiling_is_off() -> bool:
    """Whether the environment has switched `torch.compile` off."""
    return "1" in (os.environ.get("TORCHDYNAMO_DISABLE"), os.environ.get("TORCH_COMPILE_DISABLE"))


def is_disabled(since: types.CodeType | None) -> bool:
    """Whether `torch.compiler.disable` or a `checkpoint` has been called `since` that code began to run."""
    disabling, state = _disabling()
    frame: types.FrameType | None = sys._getframe(3)  # the caller of an operator
    while frame is not None and (code := frame.f_code) is not since:
        if code is disabling or (code.co_name == "checkpoint" and code.co_filename == _CHECKPOINT):
            return True
        frame = frame.f_back
    return bool(state._stance.stance == "force_eager")


@functools.cache
def _disabling() -> tuple[types.CodeType, Any]:
    return _disabled_call().__code__, torch._dynamo.eval_frame


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def without_dynamo(function: Callable[..., T], *args: object) -> T:
    """`function(*args)`, none of whose frames Dynamo compiles."""
    return function(*args) if frame_callback() is None else _disabled_call()(function, *args)


@functools.cache
def _disabled_call() -> Callable[..., Any]:
    return torch.compiler.disable(lambda function, *args: function(*args))


never_a_frame(without_dynamo)


def wrap_compiled(module: Any, wrap: Callable[[Any], Any]) -> Any:
    """Put `wrap` around what `torch.compile` calls for a module, in a way that its copies and pickles keep."""
    module.dynamo_ctx = _Wrapped(module.dynamo_ctx, wrap)
    module._initialize()
    return module


@dataclasses.dataclass
class _Wrapped:
    context: Callable[[Any], Any]
    wrap: Callable[[Any], Any]

    def __call__(self, function: Callable[..., object]) -> Callable[..., object]:
        return self.wrap(self.context(function))
