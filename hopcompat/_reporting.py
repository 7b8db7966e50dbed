"""Says what takes a first call's time: in the `hopcompat` log if that is on, and on a terminal if it takes long."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

logger = logging.getLogger("hopcompat")

QUIET_SECONDS = 3.0  # for which a call shows nothing
_PAUSE, _TICK = 1.0, 0.25  # Steps that are less than a pause apart belong to one call.


class _Thread(threading.local):
    is_busy = False
    began = ended = -_PAUSE  # the latest run of steps


_thread = _Thread()


def is_logging() -> bool:
    """The logger's own level switches it on. One that it inherits, from a program's log, does not."""
    return logging.NOTSET < logger.level <= logging.INFO


def log(message: str) -> None:
    if not is_logging():
        return
    if logger.hasHandlers():
        logger.info(message)
    else:
        print(f"hopcompat: {message}", file=sys.stderr)


@contextlib.contextmanager
def step(doing: str, done: str, subject: str) -> Iterator[None]:
    """Such as "tracing" and "Traced", for "`scan` at model.py:12". A step inside another is a part of that."""
    if _thread.is_busy:
        yield
        return
    start, outcome = time.monotonic(), f"Gave up {doing}"
    _thread.began = start if start - _thread.ended > _PAUSE else _thread.began
    _thread.is_busy = True
    try:
        with _shown(f"{doing} {subject}", _thread.began) if _is_watched(sys.stderr) else contextlib.nullcontext():
            yield
        outcome = done
    finally:
        _thread.is_busy, _thread.ended = False, time.monotonic()
        log(f"{outcome} {subject} in {_thread.ended - start:.2f} s.")


def _is_watched(stream: TextIO | None) -> bool:
    """Whether it is a terminal or a notebook's cell."""
    with contextlib.suppress(AttributeError, ValueError):
        return type(stream).__module__.startswith("ipykernel") or stream.isatty()  # type: ignore[union-attr]
    return False


@contextlib.contextmanager
def _shown(text: str, since: float) -> Iterator[None]:
    """One line that counts the seconds, and that is wiped at the end."""
    stream, is_over = sys.stderr, threading.Event()

    def show() -> None:
        width = 0
        with contextlib.suppress(OSError, ValueError):
            while not is_over.wait(max(since + QUIET_SECONDS - time.monotonic(), _TICK * bool(width))):
                line = f"hopcompat: {_fitted(text)}, {time.monotonic() - since:.0f} s"
                width = stream.write(f"\r{line}")
                stream.flush()
            if width:
                stream.write(f"\r{' ' * width}\r")
                stream.flush()

    thread = threading.Thread(target=show, name="hopcompat progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _fitted(text: str, most: int = 60) -> str:
    """A line that wraps could not be overwritten. The middle of a long path gives way."""
    return text if len(text) <= most else f"{text[: most // 2]}...{text[3 - most // 2 :]}"
