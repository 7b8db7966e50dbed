"""Rolled loops and branches for stateful PyTorch modules."""

from hopcompat._errors import (
    ArgumentError,
    CarryError,
    GradientError,
    HopCompatError,
    SetupError,
    StateError,
    StepLimitError,
    TraceError,
)
from hopcompat._operators.branches import cond, switch
from hopcompat._operators.layers import scan_layers
from hopcompat._operators.scan import fori_loop, map, scan
from hopcompat._operators.while_loop import while_loop
from hopcompat._settings import lowered

__all__ = [
    "ArgumentError",
    "CarryError",
    "GradientError",
    "HopCompatError",
    "SetupError",
    "StateError",
    "StepLimitError",
    "TraceError",
    "cond",
    "fori_loop",
    "lowered",
    "map",
    "scan",
    "scan_layers",
    "switch",
    "while_loop",
]
