"""Runs of statements that can be made a function of their own, so that the sides of an `if` join where they end."""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import linecache
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import NamedTuple

# Of the function that a region is made
NAME = "hopcompat_region"

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


class Region(NamedTuple):
    source: SourceFile
    start: tuple[int, int]  # line and column
    end: tuple[int, int]
    loop: tuple[int, int] | None  # the start of the innermost loop around it
    dead_after: frozenset[str]  # the local variables that it assigns, if reading an unset one is sure to be noticed
    is_each_choice: bool = False  # If so, not the statement but each conditional expression in it is a function.

    def contains(self, other: Region) -> bool:
        return self.source is other.source and self.start <= other.start and other.end <= self.end


@dataclass(frozen=True, eq=False)
class SourceFile:
    """A file, or a notebook's cell."""

    filename: str
    tree: ast.Module

    def function_at(self, line: int) -> ast.FunctionDef | None:
        around = [node for node in self._functions if node.body[0].lineno <= line <= _end(node)[0]]
        return max(around, key=_start, default=None)

    def is_local(self, region: Region) -> bool:
        """Whether its function is defined inside another."""
        return sum(_start(node) <= region.start and region.end <= _end(node) for node in self._functions) > 1

    @functools.cached_property
    def _functions(self) -> list[ast.FunctionDef]:
        return [node for node in ast.walk(self.tree) if isinstance(node, ast.FunctionDef)]

    def made(self, code: CodeType) -> bool:
        """Whether `code` is what this text compiles to. The file may have been edited, or its asserts rewritten."""
        statement = next((s for s in self.tree.body if _end(s)[0] >= code.co_firstlineno), None)
        # A notebook compiles statement by statement.
        parts = [self.tree.body] if statement is None else [self.tree.body, [statement]]
        return any(code in _compiled(self, tuple(part), _future_flags(code)) for part in parts)

    def holds(self, code: CodeType, regions: Collection[Region]) -> bool:
        """Whether it is the code of a function with one of the regions in it, at any depth."""
        if code.co_filename != self.filename or code.co_name.startswith("<"):
            return False
        last = max(line or 0 for inner in codes_in(code) for _, _, line in inner.co_lines())
        return any(code.co_firstlineno <= region.start[0] <= last for region in regions) and self.made(code)

    def rewritten(self, code: CodeType, runners: Mapping[Region, Callable[..., object]]) -> CodeType:
        """`code`, in which each region is a function that its runner is called with."""
        statement = copy.deepcopy(next(s for s in self.tree.body if _end(s)[0] >= code.co_firstlineno))
        functions = [node for node in ast.walk(statement) if isinstance(node, ast.FunctionDef)]
        for function in functions:
            _Wrapper(function, list(runners)).visit_blocks(function)
        module = ast.fix_missing_locations(ast.Module([statement], []))
        whole = compile(module, self.filename, "exec", _future_flags(code), dont_inherit=True)
        (new,) = (c for c in codes_in(whole) if (c.co_name, c.co_firstlineno) == (code.co_name, code.co_firstlineno))
        return _with_constants(new, {_token(number): runner for number, runner in enumerate(runners.values())})


def source_of(frame: FrameType) -> SourceFile | None:
    return _parsed(frame.f_code.co_filename, "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))


@functools.lru_cache(maxsize=64)
def _parsed(filename: str, text: str) -> SourceFile | None:
    try:
        return SourceFile(filename, ast.parse(text)) if text else None
    except SyntaxError:
        return None


@functools.lru_cache(maxsize=64)
def _compiled(source: SourceFile, statements: tuple[ast.stmt, ...], flags: int) -> list[CodeType]:
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    module = ast.Module(list(statements), [])
    return list(codes_in(compile(module, source.filename, "exec", flags, dont_inherit=True)))


def _future_flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _token(number: int) -> bytes:
    return f"{NAME} {number}".encode()


def _with_constants(code: CodeType, constants: dict[bytes, Callable[..., object]]) -> CodeType:
    """A runner is a constant, since a function cannot be given another closure or other globals."""

    def replaced(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _with_constants(constant, constants)
        return constants.get(constant, constant) if isinstance(constant, bytes) else constant

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))


# Finding regions


@functools.lru_cache(maxsize=1024)
def around(source: SourceFile, function: ast.FunctionDef, line: int) -> list[Region]:
    """From the inside out: the statement, the statement with the rest of its block, and the same for each around it."""
    regions: list[Region] = []
    can_dispose = not any(getattr(node, "handlers", None) for node in _own_nodes(function.body))
    shared = _declared(function, ast.Global) | _declared(function, ast.Nonlocal)
    levels = list(_levels(function, line))
    joins_early = not any(map(_tells_stand_ins, ast.walk(function)))
    levels = levels if joins_early else levels[-1:]
    for depth, (owner, block, first, last) in enumerate(levels):
        loop = next((_start(o) for o, *_ in levels[depth:] if isinstance(o, (ast.For, ast.While))), None)
        if joins_early and not depth and first == last and _has_many_choices(block[first]):
            regions.append(Region(source, _start(block[first]), _end(block[first]), loop, frozenset(), True))
        for run in block[first : last + 1], block[first:]:
            if _can_leave(run, owner, block) and not _is_elif(owner, block) and (joins_early or run[-1] is block[-1]):
                dead_after = _assigned(run) - shared if can_dispose else frozenset()
                regions.append(Region(source, _start(run[0]), _end(run[-1]), loop, dead_after))
    return list(dict.fromkeys(regions))


def _has_many_choices(statement: ast.stmt) -> bool:
    """Whether it is a simple statement with several conditional expressions, or with one in a comprehension."""
    nodes = list(ast.walk(statement))
    choices = sum(isinstance(node, ast.IfExp) for node in nodes)
    if any(_blocks(statement)) or any(_needs_its_frame(node) or isinstance(node, ast.NamedExpr) for node in nodes):
        return False
    return choices > 1 or (choices == 1 and any(isinstance(node, ast.comprehension) for node in nodes))


def _needs_its_frame(node: ast.AST) -> bool:
    is_named = isinstance(node, ast.Name) and node.id in ("super", "locals", "vars", "eval", "exec")
    return is_named or isinstance(node, (ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.Nonlocal))


def _tells_stand_ins(node: ast.AST) -> bool:
    """`x is True` and `type(x)` would not take a traced number for a Python one."""
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Is, ast.IsNot, ast.Eq, ast.NotEq, ast.In)):
        is_typed = isinstance(node.left, ast.Call) and getattr(node.left.func, "id", None) == "type"
        is_identity = isinstance(node.ops[0], (ast.Is, ast.IsNot))
        return is_typed or (is_identity and isinstance(getattr(node.comparators[0], "value", None), bool))
    return False


def is_in_try(function: ast.FunctionDef, line: int) -> bool:
    return any(isinstance(o, ast.Try) and o.handlers and block is o.body for o, block, *_ in _levels(function, line))


def _levels(owner: ast.AST, line: int) -> Iterator[tuple[ast.AST, list[ast.stmt], int, int]]:
    """Innermost first, each block that holds the line, with the first and the last of its statements on that line."""
    for holder, block in _blocks(owner):
        hits = [i for i, statement in enumerate(block) if statement.lineno <= line <= _end(statement)[0]]
        if not hits:
            continue
        statement = block[hits[0]]
        if len(hits) == 1 and statement.lineno != line and not isinstance(statement, _SCOPES):
            yield from _levels(statement, line)
        yield holder, block, hits[0], hits[-1]


def _blocks(node: ast.AST) -> Iterator[tuple[ast.AST, list[ast.stmt]]]:
    for name in ("body", "orelse", "finalbody"):
        if isinstance(block := getattr(node, name, None), list) and block:
            yield node, block
    for clause in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        yield clause, clause.body


def _is_elif(owner: ast.AST, block: list[ast.stmt]) -> bool:
    """A chain of them is one branch with many sides."""
    return isinstance(owner, ast.If) and block is owner.orelse and block[0].col_offset == owner.col_offset


def _can_leave(run: Sequence[ast.stmt], owner: ast.AST, block: list[ast.stmt]) -> bool:
    """Whether the statements mean the same in a function of their own."""
    is_tail = run[-1] is block[-1]
    for node in _own_nodes(run):
        if _needs_its_frame(node):
            return False
        if isinstance(node, ast.Return) and not (is_tail and isinstance(owner, ast.FunctionDef)):
            return False
    ends_trip = is_tail and isinstance(owner, (ast.For, ast.While)) and block is owner.body
    return all(isinstance(jump, ast.Continue) and ends_trip for jump in _jumps(run))


def _jumps(nodes: Sequence[ast.AST]) -> Iterator[ast.stmt]:
    """Each `break` and `continue` whose loop lies outside."""
    for node in nodes:
        if isinstance(node, (ast.Break, ast.Continue)):
            yield node
        elif isinstance(node, (ast.For, ast.While)):
            yield from _jumps(node.orelse)
        elif not isinstance(node, _SCOPES):
            yield from _jumps(list(ast.iter_child_nodes(node)))


def _own_nodes(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Without the insides of functions and classes, and without the variables of comprehensions."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from _own_nodes([node.iter, *node.ifs])
        elif not isinstance(node, _SCOPES):
            yield from _own_nodes(list(ast.iter_child_nodes(node)))


def _assigned(run: Sequence[ast.stmt]) -> frozenset[str]:
    def names(node: ast.AST) -> list[str | None]:
        if isinstance(node, ast.Name):
            return [] if isinstance(node.ctx, ast.Load) else [node.id]
        if isinstance(node, ast.alias):
            return [node.asname or node.name.partition(".")[0]]
        return [getattr(node, "name", None), getattr(node, "rest", None)]  # a `def`, an `except` or a pattern

    return frozenset(name for node in _own_nodes(run) for name in names(node) if name)


def _declared(function: ast.FunctionDef, kind: type[ast.Global] | type[ast.Nonlocal]) -> set[str]:
    return {name for node in _own_nodes(function.body) if isinstance(node, kind) for name in node.names}


def _start(node: ast.stmt) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: ast.stmt) -> tuple[int, int]:
    return node.end_lineno or node.lineno, node.end_col_offset or 0


# Making them functions


class _Wrapper:
    def __init__(self, function: ast.FunctionDef, regions: list[Region]) -> None:
        self._regions, self._globals = regions, _declared(function, ast.Global)

    def visit_blocks(self, node: ast.AST) -> None:
        for _, block in list(_blocks(node)):
            block[:] = self._wrapped(block, ())

    def _wrapped(self, block: list[ast.stmt], done: Collection[Region]) -> list[ast.stmt]:
        if not block:
            return []
        ends = {_end(statement): position for position, statement in enumerate(block)}
        regions = [region for region in self._regions if region.start == _start(block[0]) and region.end in ends]
        whole = [region for region in regions if region not in done and not region.is_each_choice]
        if (region := max(whole, key=lambda region: region.end, default=None)) is None:
            for choices in (region for region in regions if region.is_each_choice):
                _Choices(_token(self._regions.index(choices))).visit(block[0])
            if not isinstance(block[0], _SCOPES):
                self.visit_blocks(block[0])
            return [block[0], *self._wrapped(block[1:], ())]
        run, rest = block[: ends[region.end] + 1], block[ends[region.end] + 1 :]
        names, returns = _assigned(run), any(isinstance(node, ast.Return) for node in _own_nodes(run))
        inner = self._wrapped([_Unnested(set(_jumps(run))).visit(statement) for statement in run], [*done, region])
        return [*self._called(inner, region, names, returns), *self._wrapped(rest, ())]

    def _called(self, body: list[ast.stmt], region: Region, names: frozenset[str], returns: bool) -> list[ast.stmt]:
        own, shared = sorted(names - self._globals), sorted(names & self._globals)
        lines = [
            f"if False: {' = '.join([*own, '0'])}",  # They stay variables of the function around.
            f"def {NAME}():",
            f"    nonlocal {', '.join(own)}" if own else "    pass",
            f"    global {', '.join(shared)}" if shared else "    pass",
            f"{'return ' if returns else ''}{_token(self._regions.index(region))!r}.__call__({NAME})",
        ]
        statements = ast.parse("\n".join(lines)).body
        for node in (node for statement in statements for node in ast.walk(statement)):
            for attribute, value in zip(("lineno", "col_offset", "end_lineno", "end_col_offset"), region.start * 2):
                setattr(node, attribute, value)
        statements[1].body += body  # type: ignore[attr-defined]
        return statements


class _Choices(ast.NodeTransformer):
    def __init__(self, token: bytes) -> None:
        self._token = token

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        call = ast.parse(f"{self._token!r}.__call__(lambda: 0)", mode="eval").body
        for part in ast.walk(call):
            ast.copy_location(part, node)
        call.args[0].body = node  # type: ignore[attr-defined]
        return call


class _Unnested(ast.NodeTransformer):
    """For a function that stands for the end of a loop's body, and whose variables are all `nonlocal`."""

    def __init__(self, jumps: Collection[ast.stmt]) -> None:
        self._jumps = jumps

    def visit_Continue(self, node: ast.Continue) -> ast.stmt:
        return ast.copy_location(ast.Return(None), node) if node in self._jumps else node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        return ast.copy_location(ast.Pass() if node.value is None else ast.Assign([node.target], node.value), node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.stmt:
        return node
