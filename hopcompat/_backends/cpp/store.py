"""Compiled libraries on disk. A file gets its name only when it is whole, and the name holds its checksum."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path

MOST_BYTES = 2**28
# An unfinished file that is this old was left by a process that was killed.
_ABANDONED_SECONDS = 3600


def found(purpose: str, method: str | None = None) -> ctypes.CDLL | None:
    """A library for this source and machine, that was built by this method or by any. Reading it is enough."""
    folder = _folder(os.R_OK)
    for path in folder.glob(f"{_name(purpose, method)}-*.so") if folder else ():
        with contextlib.suppress(OSError):  # Another process may just have dropped it.
            if path.stem.endswith(f"-{_digest(path.read_bytes())}"):
                with contextlib.suppress(OSError):
                    os.utime(path)
                return ctypes.CDLL(str(path))
            path.unlink()
    return None


def library(purpose: str, method: str, build: Callable[[Path], None]) -> ctypes.CDLL:
    """`build` writes the file, if none is `found`."""
    if (known := found(purpose, method)) is not None:
        return known
    folder, name = _folder(os.W_OK), _name(purpose, method)
    if folder is None:
        with tempfile.TemporaryDirectory() as temporary:
            build(path := Path(temporary, f"{name}.so"))
            return ctypes.CDLL(str(path))
    unfinished = folder / f"{name}-{uuid.uuid4().hex}.part"
    try:
        build(unfinished)
        loaded = ctypes.CDLL(str(unfinished))
        unfinished.replace(folder / f"{name}-{_digest(unfinished.read_bytes())}.so")
    finally:
        unfinished.unlink(missing_ok=True)
    _trim(folder)
    return loaded


def _name(purpose: str, method: str | None) -> str:
    return _digest(purpose.encode())[:24] + ("?" * 8 if method is None else _digest(method.encode())[:8])


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _folder(access: int) -> Path | None:
    """None unless this user has that access to it, and no other can write to it."""
    try:
        caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(os.environ.get("HOPCOMPAT_CACHE_DIR") or Path(caches, "hopcompat"), "cpp").absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
    is_usable = os.access(folder, access) and not os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0)
    return folder if is_private and is_usable else None


def _trim(folder: Path) -> None:
    """Keep the most recently used libraries that fit."""
    files = []
    for path in folder.glob("?" * 32 + "-" + "?" * 32 + ".*"):
        with contextlib.suppress(OSError):
            files.append((path.stat(), path))
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += status.st_size
        if total > MOST_BYTES if path.suffix == ".so" else time.time() - status.st_mtime > _ABANDONED_SECONDS:
            path.unlink(missing_ok=True)
