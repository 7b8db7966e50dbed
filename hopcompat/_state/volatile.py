"""The calls that no graph can stand for, since they may give something else on each trip, or act on the world."""

from __future__ import annotations

import dis
import io
import sys
import threading
import types
from types import FrameType

from hopcompat._state.origins import Origin, is_users, module_of, origin

# Functions written in C leave no other trace, so only those of these modules are taken to be pure. What they change in
# a container, an array or a generator is seen by the snapshot.
_PURE_MODULES = frozenset(
    {"builtins", "math", "cmath", "itertools", "collections", "functools", "operator", "heapq", "bisect", "array"}
    | {"abc", "weakref", "contextvars", "thread", "warnings", "typing", "sys", "gc", "imp", "types", "symtable", "ast"}
    | {"re", "sre", "string", "struct", "codecs", "unicodedata", "binascii", "zlib", "json", "pickle", "csv", "stat"}
    | {"decimal", "statistics", "datetime", "random", "numpy", "hashlib", "md5", "sha1", "sha2", "sha256", "blake2"}
)
_IMPURE = frozenset({"breakpoint", "breakpointhook", "input", "open", "now", "utcnow", "today"})
_IMPURE |= {"start_new_thread", "start_joinable_thread", "send"}
_PURE = frozenset({"sleep", "fspath", "text_encoding", "getpid", "cpu_count", "_path_normpath", "_path_splitroot_ex"})
_IN_C = (types.MethodDescriptorType, types.ClassMethodDescriptorType, types.BuiltinFunctionType)
_PLAIN = frozenset({str, list, dict, tuple, set, frozenset})
_CHANNELS = ("queue", "multiprocessing.connection", "multiprocessing.queues", "multiprocessing.sharedctypes")
_EVENTS = (threading.Event.is_set.__code__, threading.Event.wait.__code__)


def volatile_builtin(function: object, caller: FrameType | None = None) -> str | None:
    """The name of a function written in C, unless it is known to be pure."""
    if not isinstance(function, types.BuiltinFunctionType) or type(function.__self__) in _PLAIN:
        return None
    name, owner = function.__name__, function.__self__
    if owner is None or isinstance(owner, types.ModuleType) or isinstance(function.__module__, str):
        module = function.__module__ or "builtins"
    elif owner is sys.stdout or owner is sys.stderr:
        return None  # Like `print`, it leaves the result alone.
    elif isinstance(owner, (io.StringIO, io.BytesIO)) and caller and not is_users(module_of(caller)):
        return None  # The standard library builds strings in these.
    else:
        kind = owner if isinstance(owner, type) else type(owner)
        definers = (base for base in (*kind.__mro__, type) if isinstance(vars(base).get(name), _IN_C))
        module = next(definers, kind).__module__
    if origin(module) not in (Origin.USER, Origin.STANDARD) or name in _PURE:
        return None
    if module.partition(".")[0].lstrip("_") in _PURE_MODULES and name not in _IMPURE:
        return None
    is_named_alone = "." in function.__qualname__ or module in ("builtins", "io", "_io")
    return function.__qualname__ if is_named_alone else f"{module.replace('posix', 'os')}.{name}"


def volatile_frame(frame: FrameType) -> str | None:
    """The name of the standard library's function that starts in `frame`, if others decide on its result."""
    code, module = frame.f_code, frame.f_globals.get("__name__")
    if module in _CHANNELS and code.co_name != "__init__":
        return f"{module}.{code.co_name}"
    if module == "random" and code.co_name == "seed" and frame.f_locals.get("a") is None:
        return "random.seed"
    if code in _EVENTS and (caller := frame.f_back) and module_of(caller) != module and not _drops_result(caller):
        return f"Event.{code.co_name}"
    return None


def _drops_result(frame: FrameType) -> bool:
    following = (step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    return next(following).opname == "POP_TOP"
