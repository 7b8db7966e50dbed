"""Conditions that only the running program can decide."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._errors import AssumptionError, HopCompatError, fail


class Failure(NamedTuple):
    message: str
    kind: type[Exception] | None = None  # what the Python loop raises; None for an error of ours


def ensure(condition: Tensor, message: str, kind: type[Exception] | None = None) -> None:
    """Raise `message` unless `condition` holds: now, or when the graph being traced runs. It costs one host sync."""
    if not torch.compiler.is_dynamo_compiling() and _compat.in_func_transform():
        with _compat.func_transforms_off():  # It must hold in every lane.
            ensure(_compat.func_unwrapped(condition).all(), message, kind)
    elif torch.compiler.is_dynamo_compiling() or _compat.is_tracing():
        if not _check_in_body(condition, Failure(message, kind)):
            # A failed assertion on a GPU would end the CUDA context.
            line = message.replace("\n", " ").replace('"', "'")  # AOTInductor pastes it into a C++ string.
            _compat.assert_async(condition.cpu() if condition.is_cuda else condition, line)
    elif condition.is_cuda and torch.cuda.is_current_stream_capturing():
        _compat.assert_async(condition, message)  # The host cannot wait here, so the user's CUDA graph checks it.
    elif condition:
        return
    elif kind is None or issubclass(kind, HopCompatError):
        fail(kind or AssumptionError, message)
    else:
        raise kind.__new__(kind, message)  # Its constructor may take other arguments.


def _check_in_body(condition: Tensor, failure: Failure) -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False
    from hopcompat._ir import tracer

    check = getattr(tracer.current(), "check", None)
    if check is not None:
        check(condition, failure)
    return check is not None
