"""Export takes every dynamic size to be at least 2, unchecked. This adds a check where the user's code relies on it.

`len(xs) > 1` is answered without a guard, so the program would take that side at length 1 too.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import cast

import torch

from hopcompat import _compat
from hopcompat._assertions import ensure
from hopcompat._compat.symbolic import assumes_more_than_one
from hopcompat._errors import is_library, user_line

_lock = threading.Lock()
_users = 0
_truth = torch.SymBool.__bool__


@contextlib.contextmanager
def checked() -> Iterator[None]:
    global _users
    with _lock:
        _users += 1
        torch.SymBool.__bool__ = _checked_truth  # type: ignore[method-assign]
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                torch.SymBool.__bool__ = _truth  # type: ignore[method-assign]


def _checked_truth(self: torch.SymBool) -> bool:
    answer = _truth(self)
    if _compat.is_exporting() and _is_asked_by_user(sys._getframe(1)) and assumes_more_than_one(self, answer):
        ensure(
            torch.scalar_tensor(cast(bool, self), dtype=torch.int64, device="cpu") == int(answer),
            f"The condition at {user_line()} is {not answer} for a size of 1, and export kept only the other side. "
            "Write it with `hopcompat.cond`, or export that size as a fixed one.",
        )
    return answer


def _is_asked_by_user(frame: FrameType) -> bool:
    """Torch's own questions about sizes choose among ways to the same result."""
    if frame.f_code is torch.SymInt.__bool__.__code__ and frame.f_back is not None:
        frame = frame.f_back
    is_converted = frame.f_code.co_name == "truth" and frame.f_globals["__name__"].startswith("hopcompat._roll.")
    return is_converted or not is_library(frame.f_code.co_filename)
