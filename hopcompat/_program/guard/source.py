"""The text of a guard. Each line loads a variable, or returns if something differs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hopcompat._ir.records import Count
from hopcompat._program.guard import comparisons
from hopcompat._program.guard.differences import Difference, kept
from hopcompat._program.program import Arguments
from hopcompat._program.sizes import Sizes, layout
from hopcompat._state import paths

MOST_OBJECTS = 50_000


class Match(NamedTuple):
    arguments: Arguments
    sizes: tuple[int, ...]  # a value for each of the program's symbols


# (what a call is built from) -> a match, or the name of the first thing that differs
Guard = Callable[[tuple[object, ...]], Match | str]


class Unguardable(Exception):
    """No guard could tell when the program is stale. The message says why."""


class Source:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._lines: list[str] = []
        self._names: list[str] = []  # of what each line looks at
        self._constants: dict[str, object] = {
            **vars(paths),
            **vars(comparisons),
            "layout": layout,
            "difference": Difference.of,
        }
        self._variables: dict[int, tuple[str, object]] = {}  # by id; the object is held so that it stays its own
        self._distinct: dict[str, None] = {}
        self._symbols: set[int] = set()

    def constant(self, value: object) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def require(self, condition: str, name: str, values: tuple[object, str] | None = None) -> None:
        """`values` are the present one, and the code for that of a later call."""
        found = f"names[{len(self._lines)}]"
        found = found if values is None else f"difference({found}, {self.constant(values[0])}, {values[1]})"
        self._add(f"if not ({condition}): return {found}", name)

    @contextlib.contextmanager
    def unless(self, condition: str, name: str) -> Iterator[None]:
        """The lines in here are passed by if a quicker test has shown that they hold."""
        self._add(f"if not ({condition}):", name)
        start = len(self._lines)
        yield
        self._lines[start:] = [f"    {line}" for line in self._lines[start:]]

    def require_equal(self, code: str, value: object, name: str) -> None:
        constant = self.constant(value)
        if value is None or type(value) is bool:
            self.require(f"{code} is {value}", name, (value, code))
        else:
            self.require(f"{code} is {constant} or same({code}, {constant})", name, (kept(value), code))

    def require_size(self, code: str, size: Count, name: str, values: tuple[object, str] | None = None) -> None:
        """The first place where a symbol stands gives it its value."""
        if isinstance(size, int):
            self.require(f"{code} == {size}", name, values or (size, code))
        elif (position := self._sizes.position(size)) in self._symbols:
            self.require(f"{code} == s{position}", name, values or (size.node.hint, code))
        else:
            self._symbols.add(position)
            self._add(f"s{position} = {code}", name)

    def require_id(self, number: int) -> None:
        """If a key is the id of an object, no other object can take that one's place."""
        if number in self._variables:
            self.require(f"id({self._variables[number][0]}) == {number}", "an object whose id is a key")

    def keep(self, code: str, name: str) -> str:
        self._add(f"{(variable := f'v{len(self._lines)}')} = {code}", name)
        return variable

    def load(self, code: str, value: object, name: str) -> str | None:
        """A variable for `value`. If it has one already, the result is None, and `code` must lead to the same."""
        if (known := self.variable(value)) is not None:
            self.require(f"{code} is {known}", name)
            return None
        if len(self._variables) >= MOST_OBJECTS:
            raise Unguardable(f"its body can reach more than {MOST_OBJECTS:,} Python objects")
        self._variables[id(value)] = (variable := self.keep(code, name)), value
        return variable

    def fixed(self, value: object) -> str:
        """A variable for what is the same object in every call, such as a module's globals."""
        return self._variables.setdefault(id(value), (self.constant(value), value))[0]

    def variable(self, value: object) -> str | None:
        return self._variables[id(value)][0] if id(value) in self._variables else None

    def keep_distinct(self, variable: str) -> None:
        """What is two objects now must not be one in a later call."""
        self._distinct[variable] = None

    def function(self, arguments: str) -> Guard:
        count = len(self._distinct)
        self.require(f"len(set(map(id, {listed(self._distinct)}))) == {count}", "which objects are the same")
        # A symbol that nothing gave a value stands for a size that the body never reads.
        examples = [str(size.node.hint) for size in self._sizes.symbols.values()]
        values = [f"s{i}" if i in self._symbols else example for i, example in enumerate(examples)]
        body = "".join(
            f"        {line}\n"
            for line in [*self._lines, f"return new(Match, (new(Arguments, ({arguments})), {listed(values)}))"]
        )
        # An exception means that something which the walk met is no longer there.
        handler = "    except Exception as error:\n        return names[error.__traceback__.tb_lineno - 3]\n"
        namespace = {
            **self._constants,
            "names": self._names,
            "new": tuple.__new__,
            "Match": Match,
            "Arguments": Arguments,
        }
        exec(compile(f"def check(given):\n    try:\n{body}{handler}", "<hopcompat guard>", "exec"), namespace)
        return namespace.pop("check")  # type: ignore[return-value]

    def _add(self, line: str, name: str) -> None:
        self._lines.append(line)
        self._names.append(name)


def listed(codes: Iterable[str | None]) -> str:
    return f"({''.join(f'{code}, ' for code in codes)})"
