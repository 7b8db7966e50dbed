"""The user's `TorchFunctionMode`s around an operator. They act on the body while it is traced, and not on its graph."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from torch.overrides import TorchFunctionMode

from hopcompat import _compat
from hopcompat._call import Request
from hopcompat._state.origins import is_users, module_of

T = TypeVar("T")

# A body may itself be a function of torch's, which these then call.
_CALLERS_OF_BODIES = ("hopcompat._operators", "hopcompat._roll")


class _Thread(threading.local):
    hidden: tuple[TorchFunctionMode, ...] = ()  # from the outermost


_thread = _Thread()


def hidden() -> tuple[TorchFunctionMode, ...]:
    return _thread.hidden


def are_active() -> bool:
    return bool(modes := _compat.function_modes()) and any(map(_is_users, modes))


def beneath(lower: Callable[[Request], T], request: Request) -> T:
    """`lower(request)` with the modes hidden. They become a part of what a kept program's guard looks at."""
    before = _thread.hidden
    with _compat.function_modes_off(_is_users) as modes:
        _thread.hidden = *before, *modes
        try:
            return lower(request._replace(given=(*request.given, tuple(modes))))
        finally:
            _thread.hidden = before


@contextlib.contextmanager
def applied() -> Iterator[None]:
    """A body runs in here, under the modes that were hidden."""
    with contextlib.ExitStack() as stack:
        for mode in _thread.hidden:
            stack.enter_context(_Relay(mode))
        yield


def _is_users(mode: object) -> bool:
    return is_users(type(mode).__module__)


def _hands_on(frame: FrameType) -> bool:
    """Whether the frame is of a mode above, or of torch's way to the modes."""
    return frame.f_code.co_name == "__torch_function__" or module_of(frame) in ("torch.overrides", "torch._tensor")


class _Relay(TorchFunctionMode):
    """Hands a mode the body's calls, and keeps the tracer's own from it."""

    def __init__(self, mode: TorchFunctionMode) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and _hands_on(frame):
            frame = frame.f_back
        if module_of(frame).startswith("hopcompat.") and not module_of(frame).startswith(_CALLERS_OF_BODIES):
            return func(*args, **(kwargs or {}))
        return self._mode.__torch_function__(func, types, args, kwargs or {})
