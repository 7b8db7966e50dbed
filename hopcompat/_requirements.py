"""What some features need beside torch. Each check names the command that mends it."""

from __future__ import annotations

import importlib
import os
import shutil
import sys
from importlib import metadata
from typing import Any

import torch

from hopcompat._errors import SetupError, fail, warn

_warned: list[bool] = []


def torch_xla() -> Any:
    """The module. One that was built for another torch dies on import with an undefined symbol."""
    try:
        version = metadata.version("torch_xla")
    except metadata.PackageNotFoundError:
        fail(SetupError, "torch_xla is not installed. Run `pip install '.[xla]'` in hopcompat's checkout.")
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        fail(
            SetupError,
            f"torch_xla {version} does not match torch {torch.__version__}.\n"
            "Run `pip install torch==2.9.0 torch_xla==2.9.0`.",
        )
    return importlib.import_module("torch_xla")


class NoCompiler(SetupError):
    """`hopcompat.compile` then warns, and does without."""


def cpp_compiler() -> str:
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    if shutil.which(name := os.environ.get("CXX", default)) is None:
        fail(
            NoCompiler,
            f"Compiling needs a C++ compiler, and `{name}` was not found.\n"
            "Run `apt install g++` (macOS: `xcode-select --install`), or set CXX to one.",
        )
    return name


def warn_once(error: NoCompiler) -> None:
    if not _warned:
        _warned.append(True)
        warn(f"hopcompat runs without a compiler, and gains no speed.\n{error}")
