"""Rolled loops and branches for stateful PyTorch modules."""

from hopcompat import fx, onnx
from hopcompat._compile import compile
from hopcompat._context import lowered
from hopcompat._errors import (
    AnomalyError,
    ArgumentError,
    AssumptionError,
    CarryError,
    GradientError,
    HopCompatError,
    SetupError,
    StateError,
    StepLimitError,
    TraceError,
)
from hopcompat._interop.export import export
from hopcompat._interop.functional import functionalize, scan_body, while_body
from hopcompat._operators.associative import associative_scan
from hopcompat._operators.branches import cond, switch
from hopcompat._operators.layers import scan_layers
from hopcompat._operators.scan import fori_loop, map, scan
from hopcompat._operators.while_loop import while_loop
from hopcompat._roll.entry import roll
from hopcompat._tools.check import check
from hopcompat._tools.explain import explain

__version__ = "0.2.0.dev0"

__all__ = [
    "AnomalyError",
    "ArgumentError",
    "AssumptionError",
    "CarryError",
    "GradientError",
    "HopCompatError",
    "SetupError",
    "StateError",
    "StepLimitError",
    "TraceError",
    "associative_scan",
    "check",
    "compile",
    "cond",
    "explain",
    "export",
    "fori_loop",
    "functionalize",
    "fx",
    "lowered",
    "map",
    "onnx",
    "roll",
    "scan",
    "scan_body",
    "scan_layers",
    "switch",
    "while_body",
    "while_loop",
]
