"""What one code object can read and write, from its instructions."""

from __future__ import annotations

import collections
import dis
import weakref
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType

# With these, code reads attributes that it does not name.
_REFLECTIVE = frozenset(
    {"vars", "dir", "__dict__", "__getattribute__", "attrgetter", "methodcaller", "eval", "format", "globals"}
    | {"copy", "deepcopy", "asdict", "astuple", "replace", "repr", "getmembers", "_modules"}
    | {"children", "modules", "parameters", "buffers", "state_dict", "get_submodule", "train"}
    | {"named_children", "named_modules", "named_parameters", "named_buffers", "functionalize", "functional_call"}
)
_LOOKUPS = ("getattr", "hasattr")
# The name by which code that `hopcompat.roll` has converted knows its runtime
RUNTIME = "__roll__"
_INTS = frozenset({"int", "Integral", "Number", "Real"})
_FILLERS = frozenset({"PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP"})
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
_CALLS = ("CALL", "CALL_FUNCTION", "CALL_METHOD")


@dataclass
class Uses:
    """The names in some code, and what it does with them."""

    names: set[str] = field(default_factory=set)  # of globals, attributes and closed-over variables, and its strings
    globals: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    stores: set[str] = field(default_factory=set)  # what it may assign or delete
    # What follows each load of a name: an attribute, a constant key, or else anything, so that the value escapes
    attributes: dict[str, set[str]] = field(default_factory=lambda: collections.defaultdict(set))
    keys: dict[str, set[object]] = field(default_factory=lambda: collections.defaultdict(set))
    escapes: set[str] = field(default_factory=set)
    int_tests: set[str] = field(default_factory=set)  # the names on each line that asks whether something is an int
    is_reflective: bool = False
    reads_strides: bool = False

    def update(self, other: Uses) -> None:
        for name in ("names", "imports", "stores", "escapes"):
            getattr(self, name).update(getattr(other, name))
        for name, attributes in other.attributes.items():
            self.attributes[name] |= attributes
        for name, keys in other.keys.items():
            self.keys[name] |= keys

    def entries_of(self, name: str) -> Collection[object] | None:
        """The keys by which the container of this name is read, if it is read in no other way."""
        is_used_otherwise = name in self.escapes or name in self.attributes
        return None if is_used_otherwise else self.keys.get(name)


_known: weakref.WeakKeyDictionary[CodeType, Uses] = weakref.WeakKeyDictionary()


def uses_of(code: CodeType) -> Uses:
    if code not in _known:
        _known[code] = _analyzed(code)
    return _known[code]


def names_within(code: CodeType) -> Iterator[str]:
    """The globals and attributes that the code names, or a function that it defines."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_within(constant)


def _analyzed(code: CodeType) -> Uses:
    strings = set(_strings(code.co_consts))
    uses = Uses({*code.co_names, *code.co_freevars, *strings}, stores=set(strings), escapes=strings)
    uses.is_reflective = not _REFLECTIVE.isdisjoint(code.co_names)
    uses.reads_strides = not uses.names.isdisjoint({"as_strided", "as_strided_"})
    steps = [step for step in dis.get_instructions(code) if step.opname not in _FILLERS]
    for position, step in enumerate(steps):
        name, rest = step.argval, steps[position + 1 : position + 12]
        if step.opname.endswith(("_GLOBAL", "_NAME")) and step.opname != "IMPORT_NAME":
            uses.globals.add(name)
        if step.opname == "IMPORT_NAME":
            uses.imports.add(name)
        elif step.opname == "IMPORT_FROM":
            uses.escapes.add(name)
        elif step.opname.startswith(("STORE_", "DELETE_")) and isinstance(name, str):
            uses.stores.add(name)
        elif step.opname in (*_ATTRIBUTES, *_VARIABLES[:3]):
            _note_load(uses, name, rest)
            uses.is_reflective |= name in _LOOKUPS and not _names_its_attribute(_arguments(rest, uses))
            # A layer has an attribute called `stride` too.
            uses.reads_strides |= name == "stride" and (step.opname == "LOAD_METHOD" or "NULL" in step.argrepr)
    _note_int_tests(uses, code, steps)
    return uses


def _note_load(uses: Uses, name: str, rest: Sequence[dis.Instruction]) -> None:
    kinds = [step.opname for step in rest]
    if kinds[:2] in (["LOAD_CONST", "BINARY_SUBSCR"], ["LOAD_CONST", "STORE_SUBSCR"]):
        uses.keys[name].add(rest[0].argval)
    elif not kinds or kinds[0] not in _ATTRIBUTES:
        uses.escapes.add(name)
    elif rest[0].argval == "get" and _is_constant_argument(arguments := _arguments(rest[1:], uses), 0):
        uses.keys[name].add(arguments[0].argval)
    else:
        uses.attributes[name].add(rest[0].argval)


def _is_converted(uses: Uses) -> bool:
    return RUNTIME in uses.names


def _arguments(rest: Sequence[dis.Instruction], uses: Uses) -> Sequence[dis.Instruction]:
    """What follows the load of a function. Converted code passes each function through `reach` first."""
    return rest[1:] if _is_converted(uses) and rest and rest[0].opname in _CALLS and rest[0].arg == 1 else rest


def _names_its_attribute(arguments: Sequence[dis.Instruction]) -> bool:
    """Whether they are like those of `getattr(a.b, "name", default)`."""
    end = next((i for i, step in enumerate(arguments) if i and step.opname != "LOAD_ATTR"), 0)
    return bool(end) and arguments[0].opname in _VARIABLES and _is_constant_argument(arguments[end:], 1)


def _is_constant_argument(rest: Sequence[dis.Instruction], earlier: int) -> bool:
    """Whether a call, after its `earlier` arguments, takes a constant and at most a plain default."""
    loads = next((i for i, step in enumerate(rest) if step.opname not in (*_VARIABLES, "LOAD_CONST")), 0)
    is_call = loads in (1, 2) and rest[loads].opname in _CALLS and rest[loads].arg == earlier + loads
    return is_call and rest[0].opname == "LOAD_CONST"


def _note_int_tests(uses: Uses, code: CodeType, steps: Sequence[dis.Instruction]) -> None:
    has_pattern = any(step.opname == "MATCH_CLASS" for step in steps)
    # In converted code these two take a symbolic size for an int.
    tests = set() if _is_converted(uses) else uses.names & {"isinstance", "type"}
    if not (uses.names & _INTS and (has_pattern or tests)):
        return
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    by_line: dict[int | None, set[str]] = collections.defaultdict(set)
    for step in steps:
        named = step.argval if isinstance(step.argval, tuple) and "FAST" in step.opname else [step.argval]
        by_line[lines[step.offset]].update(name for name in named if isinstance(name, str))
    for names in by_line.values():
        if has_pattern or (names & _INTS and names & tests):
            uses.int_tests |= names


def _strings(constants: tuple[object, ...] | frozenset[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, (tuple, frozenset)):
            yield from _strings(constant)
