"""Says whose code a module holds. Where a package is installed makes no difference."""

from __future__ import annotations

import enum
import functools
import os
import sys
from types import FrameType

import torch


class Origin(enum.Enum):
    USER = enum.auto()  # the user's own code, and every third-party package
    LAYERS = enum.auto()  # the parts of torch that a body is built from, such as `torch.nn`
    STANDARD = enum.auto()  # the standard library and NumPy, which hold and compute values for the user
    MACHINERY = enum.auto()  # the rest of torch and of hopcompat. Its objects may hold the user's.
    SEALED = enum.auto()  # tracers, loggers and the like. What they hold and do is no part of a body's result.


_PACKAGES = {
    Origin.LAYERS: "torch.nn torch.ao torch.distributions torch.functional hopcompat._trace.rules.sync_batch_norm",
    Origin.STANDARD: "numpy",
    Origin.MACHINERY: "torch torchgen torch_xla hopcompat mpmath typing_extensions",
    # pytest explains an `assert` that fails, and its objects lead to every test of the run.
    Origin.SEALED: "torch.fx sympy _pytest hopcompat._context hopcompat._program hopcompat._state "
    "hopcompat._staging.identity hopcompat._roll.sites",
}
_BY_PACKAGE = {package: kind for kind, packages in _PACKAGES.items() for package in packages.split()}
_PRIVATE_TO_TORCH = ("torch._", "torch.utils._")
_SEALED_STANDARD = frozenset(
    {"logging", "warnings", "_py_warnings", "traceback", "linecache", "inspect", "typing", "re"}
    | {"importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport"}
)
_FOLDERS = tuple(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__))
# These stand between a caller and the function that it means to call.
_GO_BETWEENS = ("hopcompat.", "torch._", "torch.overrides", "torch.nn.modules.module", "torch.utils.", "contextlib")


@functools.cache
def origin(module: str) -> Origin:
    if module.startswith((*_PRIVATE_TO_TORCH, "namedtuple_")):  # Python makes up the latter for a `__new__`.
        return Origin.SEALED
    package = module
    while package not in _BY_PACKAGE and "." in package:
        package = package.rpartition(".")[0]
    if package in _BY_PACKAGE:
        return _BY_PACKAGE[package]
    # A user's `code.py` or `trace.py` has the name of a standard module, but lies elsewhere.
    file = getattr(sys.modules.get(package), "__file__", None)
    if package in sys.stdlib_module_names and (not file or file.startswith((sys.base_prefix, sys.base_exec_prefix))):
        return Origin.SEALED if package in _SEALED_STANDARD else Origin.STANDARD
    return Origin.USER


def is_users(module: object) -> bool:
    """`module` is a module's name, as `__name__` or `__module__` gives it."""
    return origin(str(module)) is Origin.USER


@functools.lru_cache(maxsize=4096)
def is_library(filename: str) -> bool:
    """Whether a file is torch's, hopcompat's or generated, so that no message should point at a line of it."""
    return filename.startswith((*_FOLDERS, "<eval_with_key>", "<frozen")) or filename.endswith("contextlib.py")


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_go_between(frame: FrameType) -> bool:
    """Whether the frame only hands a call on, so that no statement of a body lies in it."""
    return module_of(frame).startswith(_GO_BETWEENS)
