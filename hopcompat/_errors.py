"""The errors, and how they point at the user's code."""

from __future__ import annotations

import enum
import sys
import warnings
from types import FrameType
from typing import Any, NoReturn

import torch

from hopcompat._state.origins import is_library


class Peel(enum.Enum):
    """How to peel a loop's first trip, if that trip alone causes an error."""

    TRACED = enum.auto()  # trace it on its own
    RUN = enum.auto()  # run it in Python


class HopCompatError(ValueError):
    """Base of every error that hopcompat raises. Each ends with your file and line.

    An exception that your own body raises arrives as itself.
    """

    peel: Peel | None = None


class ArgumentError(HopCompatError):
    """An argument, or a value that a body returns, is not what the operator takes, or `roll` finds no source."""


class CarryError(HopCompatError):
    """A carry changed its structure, shape, dtype or device, or branches disagree about their results."""


class TraceError(HopCompatError):
    """A body does something that one graph cannot hold, such as reading a value in Python, or fails validation."""


class StateError(HopCompatError):
    """A body has a side effect that cannot be carried."""


class GradientError(HopCompatError):
    """A derivative was asked for that a lowered loop or branch cannot give."""


class StepLimitError(HopCompatError, RuntimeError):
    """A loop reached `max_steps` with its predicate still true.

    Exported code and plain `torch.compile` raise a plain `RuntimeError`, which also catches this one.
    """


class AssumptionError(HopCompatError, RuntimeError):
    """A check in a compiled loop or branch has failed, such as one that a size or a number is in range."""


class AnomalyError(GradientError, RuntimeError):
    """Under `torch.autograd.detect_anomaly`, a loop's backward has given a NaN. It names the line and the trip."""


class SetupError(HopCompatError):
    """An extra, a matching torch_xla or a private hook of torch is missing, or the C++ compiler fails."""


WRITES_XS = "The body writes to `{}`, a slice of the sequence that it scans.\nClone the slice before you write to it."
FIXED_SIZES = "Sizes cannot vary on XLA, under `vmap`, in `scan_layers` or in plain `torch.compile`."
GROWS = "Allocate what grows at its full size, as a static cache does, and write into it: `cache[:, position] = value`."

_warned: dict[Any, Any] = {}


def user_line() -> str:
    """`file:line` of the innermost frame that is the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return "an unknown line" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def located(
    kind: type[HopCompatError], message: str, line: str | None = None, peel: Peel | None = None
) -> HopCompatError:
    error = kind(f"{message}\n  at {line or user_line()}")
    if peel is not None:
        error.peel = peel
    return error


def fail(kind: type[HopCompatError], message: str, line: str | None = None, peel: Peel | None = None) -> NoReturn:
    if torch.compiler.is_dynamo_compiling():
        # With fullgraph=True this puts our words into torch's error. Otherwise the operator runs again
        # outside Dynamo and raises for real.
        from hopcompat._compat.frames import graph_break

        graph_break(f"hopcompat: {message}")
    raise located(kind, message, line, peel)


def warn_uncompiled(label: str, cause: str) -> None:
    warn(f"`{label}` at {user_line()} runs uncompiled, because {cause}.")


def warn(message: str) -> None:
    """At the user's line."""
    filename, _, number = user_line().rpartition(":")
    warnings.warn_explicit(message, UserWarning, filename, int(number) if number.isdigit() else 0, registry=_warned)


def describe(value: object) -> str:
    """A value's type as errors show it: `float32[16, 32]`."""
    if not isinstance(value, torch.Tensor):
        return "None" if value is None else value.__class__.__name__
    sizes = ", ".join([f"{size}" for size in value.shape])
    device = "" if value.device.type == "cpu" else f" on {value.device}"
    return f"{str(value.dtype)[len('torch.') :]}[{sizes}]{device}"
