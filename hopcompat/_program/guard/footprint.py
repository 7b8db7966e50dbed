"""Which Python code ran while a body was traced, and so which names it can have read.

A guard on all that a body can reach would fail whenever anything near it changed, such as a trainer's step count.
"""

from __future__ import annotations

import contextlib
import dis
import gc
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from hopcompat._capture import sync_batch_norm
from hopcompat._capture.calls import Calls

# With these, code reads attributes that it does not name.
_REFLECTIVE = frozenset(
    {
        "getattr",
        "hasattr",
        "vars",
        "dir",
        "__dict__",
        "__getattribute__",
        "attrgetter",
        "methodcaller",
        "eval",
        "format",
    }
    | {"copy", "deepcopy", "asdict", "astuple", "replace", "repr", "getmembers", "globals", "_modules"}
    | {"children", "modules", "parameters", "buffers", "state_dict", "get_submodule", "train", "eval"}
    | {"named_children", "named_modules", "named_parameters", "named_buffers", "functionalize", "functional_call"}
)
# The parts of torch that a body uses, and what stands in for one. The rest is the machinery of tracing.
_TORCH_FOR_USERS = ("torch.nn", "torch.ao", "torch.distributions", "torch.functional", sync_batch_norm.__name__)
_MACHINERY = frozenset({"torch", "torchgen", "torch_xla", "hopcompat", "sympy", "mpmath", "numpy", "typing_extensions"})
_MACHINERY |= {"_pytest"}  # It explains an `assert` that fails, and leads to every test of the run.
_STANDARD = (sys.base_prefix, sys.base_exec_prefix)
# The id of code that `hopcompat.roll` made -> the user's code, in whose place it runs
originals: dict[int, CodeType] = {}


def is_machinery(module: str) -> bool:
    return module.partition(".")[0] in _MACHINERY or is_standard(module)


def is_standard(module: str) -> bool:
    """A user's `code.py` or `trace.py` is not."""
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.stdlib_module_names and (file is None or file.startswith(_STANDARD))


@dataclass
class Footprint:
    codes: set[tuple[str, int, str]] = field(default_factory=set)  # by where they stand, as some is rewritten
    names: set[str] = field(default_factory=set)
    globals: list[tuple[dict[str, object], set[str]]] = field(default_factory=list)
    imports: set[str] = field(default_factory=set)
    is_reflective: bool = False  # whether any attribute may have been read
    tests_for_int: bool = False  # whether a symbol in the place of an int may have been noticed
    reads_strides: bool = False

    @property
    def reads_grad(self) -> bool:
        return self.ran(Calls._get_grad)

    def ran(self, function: object) -> bool:
        return isinstance(code := getattr(function, "__code__", None), CodeType) and _place(code) in self.codes

    def add(self, code: CodeType, namespace: dict[str, object]) -> None:
        self.codes.add(_place(code))
        if (original := originals.get(id(code))) is not None:
            self.codes.add(_place(original))
        module = str(namespace.get("__name__", ""))
        is_users = not is_machinery(module)
        if code.co_name == "<module>" or not (is_users or module.startswith(_TORCH_FOR_USERS)):
            return
        names = {*code.co_names, *_strings(code.co_consts)}
        self.names |= names
        instructions = list(dis.get_instructions(code))
        self.globals.append((namespace, {i.argval for i in instructions if i.opname.endswith("_GLOBAL")}))
        if is_users:
            self.imports |= {i.argval for i in instructions if i.opname == "IMPORT_NAME"}
            self.is_reflective |= not _REFLECTIVE.isdisjoint(code.co_names)
            self.tests_for_int |= bool(names & {"isinstance", "type"} and names & {"int", "Integral", "Number", "Real"})
            self.reads_strides |= not names.isdisjoint({"as_strided", "as_strided_"}) or _calls_stride(code, names)


def _place(code: CodeType) -> tuple[str, int, str]:
    return code.co_filename, code.co_firstlineno, code.co_name


def _calls_stride(code: CodeType, names: set[str]) -> bool:
    """A layer has an attribute of that name too."""
    instructions = list(dis.get_instructions(code)) if "stride" in names else []
    return any(i.argval == "stride" and (i.opname == "LOAD_METHOD" or "NULL" in i.argrepr) for i in instructions)


def _strings(constants: tuple[object, ...] | frozenset[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, (tuple, frozenset)):
            yield from _strings(constant)


@contextlib.contextmanager
def recording() -> Iterator[Footprint]:
    """The footprint is filled when the block ends. A debugger or a coverage tool goes on seeing every call."""
    footprint, previous = Footprint(), sys.gettrace()
    seen: dict[int, tuple[CodeType, dict[str, object]]] = {}

    def note(frame: FrameType, event: Any, argument: object) -> Any:
        code = frame.f_code
        if id(code) not in seen:
            seen[id(code)] = code, frame.f_globals
        if previous is None:
            return None
        local = previous(frame, event, argument)
        sys.settrace(note)  # A tracer written in C puts itself back when it is called.
        return local

    collects = gc.isenabled()
    gc.disable()  # Its callbacks and finalizers are no part of the body.
    sys.settrace(note)
    try:
        yield footprint
    finally:
        if collects:
            gc.enable()
        footprint.is_reflective = sys.gettrace() is not note  # A breakpoint took over, so calls were missed.
        if not footprint.is_reflective:
            sys.settrace(previous)
    for code, namespace in seen.values():
        footprint.add(code, namespace)
