"""What the body's own Python is doing at this moment."""

from __future__ import annotations

import dis
import sys
from types import FrameType

from hopcompat import _compat

_BETWEEN = ("hopcompat.", "torch._tensor", "torch.overrides", "torch.utils._device")


def caller() -> FrameType:
    """The innermost frame that is neither ours nor a tensor's method."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        (*_BETWEEN, _compat.FunctionalTensor.__module__)
    ):
        frame = frame.f_back
    return frame


def is_about_to_raise() -> bool:
    """Whether the value that the caller asks for can only end up in an error's message."""
    frame = caller()
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset > frame.f_lasti and instruction.opname.startswith(
            ("RAISE", "RETURN", "JUMP", "POP_JUMP", "FOR_", "YIELD")
        ):
            return instruction.opname.startswith("RAISE")
    return False


def is_asked_for_truth() -> bool:
    frame, end = sys._getframe(1), caller()
    while frame is not end and frame.f_back is not None:
        if frame.f_code.co_name == "__bool__":
            return True
        frame = frame.f_back
    return False
