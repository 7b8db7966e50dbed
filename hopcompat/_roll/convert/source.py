"""From a code object to its syntax tree, and back."""

from __future__ import annotations
import __future__

import ast
import copy
import dis
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType

from hopcompat._roll.convert import syntax
from hopcompat._roll.sites import RUNTIME

_NAME = "__converted__"
# These differ with the module around a function, though its meaning does not.
_INCIDENTAL = frozenset({"NOP", "PUSH_NULL", "EXTENDED_ARG", "COPY_FREE_VARS"})
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)

Definition = ast.FunctionDef | ast.Lambda


class NoSource(Exception):
    """The message says why."""


def definition(code: CodeType, namespace: dict[str, object]) -> tuple[ast.FunctionDef, str | None]:
    """A fresh tree without decorators, and the name of the class around it."""
    for is_stale in (False, True):
        if is_stale:
            linecache.checkcache(code.co_filename)
        text = "".join(linecache.getlines(code.co_filename, namespace))
        if not text:
            raise NoSource(f"Python has no source for `{code.co_filename}`")
        for node, class_name in _definitions(text).get(code.co_firstlineno, ()):
            function = syntax.as_function(copy.deepcopy(node), _NAME)
            is_named = getattr(node, "name", "<lambda>") == code.co_name  # A decorator may rename its wrapper.
            if (is_named and _is_rewritten(code)) or _meaning(compiled(function, class_name, code)) == _meaning(code):
                return function, class_name
    raise NoSource(f"`{code.co_filename}` does not hold the code that runs. It may have changed since it was imported")


def compiled(function: ast.FunctionDef, class_name: str | None, original: CodeType) -> CodeType:
    """A function around it supplies the free variables, and a class around that mangles private names."""
    outer = syntax.function("outer", [RUNTIME, *original.co_freevars], [function], function)
    module = ast.parse(f"class {class_name or '_'}: pass")
    module.body[0].body = [outer]  # type: ignore[attr-defined]
    flags = original.co_flags & __future__.annotations.compiler_flag
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python gave them when it compiled the original.
        code = compile(ast.fix_missing_locations(module), original.co_filename, "exec", flags, dont_inherit=True)
    found = next(inner for inner in _codes(code) if inner.co_name == _NAME)
    return found.replace(co_name=original.co_name)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[int, list[tuple[Definition, str | None]]]:
    """By first line, which several lambdas may share."""
    found: dict[int, list[tuple[Definition, str | None]]] = {}

    def visit(node: ast.AST, class_name: str | None) -> None:
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            found.setdefault(first, []).append((node, class_name))
        elif isinstance(node, ast.Lambda):
            found.setdefault(node.lineno, []).append((node, class_name))
        for child in ast.iter_child_nodes(node):
            visit(child, node.name if isinstance(node, ast.ClassDef) else class_name)

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            visit(ast.parse(text), None)
    except SyntaxError:
        return {}
    return found


def _is_rewritten(code: CodeType) -> bool:
    """An import hook, such as a test runner's, has added names that no source can hold."""
    return any(name.startswith("@") for inner in _codes(code) for name in (*inner.co_names, *inner.co_varnames))


def _meaning(code: CodeType) -> list[object]:
    steps: list[object] = [code.co_varnames]
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            steps.append(_meaning(step.argval))
        elif step.opname not in _INCIDENTAL:
            # The qualified name of a nested function is a constant.
            is_placed = step.opcode in _JUMPS or (isinstance(step.argval, str) and "<locals>" in step.argval)
            steps.append((step.opname.replace("METHOD", "ATTR"), None if is_placed else step.argval))
    return steps
