"""`roll`: the function or module that users get."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, ClassVar, TypeVar, cast, overload

import torch
from torch import nn

from hopcompat import _compat, _context
from hopcompat._compat.roll import is_compiled
from hopcompat._errors import ArgumentError, fail
from hopcompat._operators.routing import lowers, operator
from hopcompat._operators.values import check_callable
from hopcompat._roll.sites import RUNTIME, Policy

F = TypeVar("F", bound=Callable[..., object])

_CPU = torch.device("cpu")


@overload
def roll(fn_or_module: F, *, strict: bool = False) -> F: ...
@overload
def roll(fn_or_module: None = None, *, strict: bool = False) -> Callable[[F], F]: ...
def roll(fn_or_module: Any = None, *, strict: bool = False) -> Any:
    """The same function or module, whose Python loops become `scan` and `while_loop` wherever those are lowered.

    That includes the loops of submodules and of the functions that they call, but of torch's own only those of
    `torch.distributions`. In plain eager mode the original code runs. For a module, the result shares all its
    attributes with the original.

    Args:
        fn_or_module: A function, a method or an `nn.Module`. Without it, the result is a decorator.
        strict: A loop that cannot be rolled is an error, and not a Python loop with a warning.
    """
    if fn_or_module is None:
        return functools.partial(roll, strict=strict)
    check_callable(fn_or_module, "fn_or_module")
    if isinstance(fn_or_module, type):
        fail(ArgumentError, f"`{fn_or_module.__name__}` is a class. Roll an instance, or decorate its `forward`.")
    if is_compiled(fn_or_module):
        fail(ArgumentError, "`fn_or_module` is compiled already. Roll it first: `compile(roll(model))`.")
    _require_source(fn_or_module)
    policy = Policy(strict)
    return _twin(fn_or_module, policy) if isinstance(fn_or_module, nn.Module) else _rolling(fn_or_module, policy)


def _require_source(target: Any) -> None:
    from hopcompat._roll.convert import source

    function = target.forward if isinstance(target, nn.Module) else target
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isroutine(function):
        function = type(function).__call__
    problem = None if type(function) is FunctionType else "it is not written in Python"
    try:
        if problem is None and RUNTIME not in function.__code__.co_freevars:
            source.definition(function.__code__, function.__globals__)
    except source.NoSource as error:
        problem = str(error)
    if problem is not None:
        fail(
            ArgumentError,
            f"`roll` needs the source of `{function.__name__}`, but {problem}.\nDefine it in a file or in a notebook.",
        )


def _rolling(function: Callable[..., Any], policy: Policy) -> Callable[..., Any]:
    @operator
    def roll(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _compat.graph_break("Dynamo cannot read rolled loops. Use `hopcompat.compile`, which compiles them itself")
        # Only each loop can tell whether its tensors are on XLA.
        if (
            not _context.switches.after_break
            and not lowers(_CPU)
            and "torch_xla" not in sys.modules
            and not _is_recording()
        ):
            return function(*args, **kwargs)
        return _calls().run(function, policy, args, kwargs)

    @functools.wraps(function, updated=())
    def rolled(*args: Any, **kwargs: Any) -> Any:
        is_symbolic = not torch.compiler.is_dynamo_compiling() and _context.switches.diversion is not None
        return function(*args, **kwargs) if is_symbolic else roll(*args, **kwargs)

    _compat.never_a_frame(rolled)
    return rolled


@functools.cache
def _calls() -> ModuleType:
    """Importing it takes a while, and plain eager mode does without."""
    return importlib.import_module("hopcompat._roll.calls")


def _is_recording() -> bool:
    return (export := _context.switches.export) is not None and export.way == "recording"


class _Twin:
    """The first base of a rolled module's class. The second is the original's."""

    rolled_from: ClassVar[tuple[type[nn.Module], Policy]]

    def __init_subclass__(cls) -> None:
        """The original's hook, which may keep a registry, is not told."""

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        kind, policy = self.rolled_from
        original = object.__new__(kind)
        original.__dict__ = vars(self)
        return restored, (original, policy.strict)


def restored(module: nn.Module, strict: bool) -> nn.Module:
    """Pickles of rolled modules name this function."""
    return _twin(module, Policy(strict))


def _twin(module: nn.Module, policy: Policy) -> nn.Module:
    """An instance of a subclass, with rolled methods and the very same attributes."""
    kind = module.rolled_from[0] if isinstance(module, _Twin) else type(module)
    own = {name for base in kind.__mro__ if not base.__module__.startswith("torch.") for name in vars(base)}
    names = {name for name in own if not name.startswith("_") and not hasattr(nn.Module, name)}
    names |= {"forward", "__call__"} if "forward" in vars(module) else {"forward"}
    methods = {name: inspect.getattr_static(kind, name) for name in names}
    members = {name: _rolling(method, policy) for name, method in methods.items() if type(method) is FunctionType}
    identity = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    metaclass: Any = type(kind)
    subclass = metaclass(kind.__name__, (_Twin, kind), {**identity, **members, "rolled_from": (kind, policy)})
    twin = object.__new__(subclass)
    twin.__dict__ = vars(module)
    return cast(nn.Module, twin)
