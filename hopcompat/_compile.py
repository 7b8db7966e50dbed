"""`hopcompat.compile`: each operator as a kept program, and the code around them as it is."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from hopcompat import _compat, _context, _requirements
from hopcompat._compat.roll import mark_compiled
from hopcompat._operators.values import check_callable

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])

# A function or module -> its programs, for each set of arguments that it was compiled with
_programs = WeakIdKeyDictionary()


@overload
def compile(fn: F, **kwargs: Any) -> F: ...
@overload
def compile(fn: None = None, **kwargs: Any) -> Callable[[F], F]: ...
def compile(fn: Any = None, **kwargs: Any) -> Any:
    """Compiles the loops and branches in `fn`. It takes the arguments of `torch.compile`, and changes no setting.

    Each loop and branch is traced once and compiled on its own, forward and backward, for any length. On the CPU it
    becomes C++, and on CUDA its trips are replayed as CUDA graphs. The code around them runs as it is.

    With `mode="default"`, `torch.compile` takes that code. With any other `mode`, or with `options`, Inductor compiles
    the loops too. With a `backend` this is plain `torch.compile`.
    """
    if fn is None:
        return functools.partial(compile, **kwargs)
    if "backend" in kwargs or kwargs.get("disable") or _compat.compiling_is_off():
        return torch.compile(fn, **kwargs)
    if not kwargs.get("mode") and not kwargs.get("options"):
        inspect.signature(torch.compile).bind(fn, **kwargs)
        return _without_dynamo(fn, _Scope(_programs_of(fn, {}, kwargs.get("dynamic"))))
    mode = kwargs.pop("mode", None) or "default"
    graphs = {"triton.cudagraphs": False} if mode.endswith("no-cudagraphs") else {}  # For loops, they are the default.
    options = {**_compat.mode_options(mode), **graphs, **(kwargs.pop("options", None) or {})}
    kwargs.pop("fullgraph", None)  # Each operator is a break in Dynamo's graph.
    compiled = torch.compile(fn, backend=_Around(options), **kwargs)
    scope = _Scope(_programs_of(fn, options, kwargs.get("dynamic")))
    return _compat.wrap_compiled(compiled, scope) if isinstance(compiled, torch.nn.Module) else scope(compiled)


def _without_dynamo(fn: Callable[..., object], scope: _Scope) -> Callable[..., object]:
    from hopcompat._compat.compiled_module import CompiledModule

    check_callable(fn, "fn")
    return CompiledModule(fn, scope) if isinstance(fn, torch.nn.Module) else scope(fn)  # type: ignore[arg-type]


def _programs_of(fn: object, options: dict[str, object], dynamic: bool | None) -> _context.Programs:
    """They live as long as `fn`, so that compiling it again finds them."""
    from hopcompat._backends.compilers import Fastest
    from hopcompat._program.cache import Programs

    programs = Programs(Fastest(options), dynamic)
    with contextlib.suppress(TypeError):  # It takes no weak reference.
        return _programs.setdefault(getattr(fn, "__self__", fn), {}).setdefault(repr((options, dynamic)), programs)
    return programs


@dataclass
class _Scope:
    programs: _context.Programs

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        programs, switches = self.programs, _context.switches

        @functools.wraps(function, updated=functools.WRAPPER_UPDATES if inspect.isroutine(function) else ())
        def with_programs(*args: P.args, **kwargs: P.kwargs) -> T:
            if torch.compiler.is_dynamo_compiling():  # The outermost compiled function decides.
                return function(*args, **kwargs)
            programs.calls += 1
            before, switches.programs = switches.programs, programs
            try:
                return function(*args, **kwargs)
            finally:
                switches.programs = before

        _compat.never_a_frame(with_programs)
        programs.entry = with_programs.__code__  # type: ignore[attr-defined]
        return mark_compiled(with_programs, function)


@dataclass
class _Around:
    """The back end for the code around operators. Dynamo reuses what it compiled for an equal one."""

    options: dict[str, object]
    __name__ = "hopcompat"

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[object]) -> Callable[..., object]:
        from hopcompat._backends.compilers import LEAST_CALLS

        calls = [node for node in graph.graph.nodes if node.op.startswith("call")]
        values = [*inputs, *(node.meta.get("example_value") for node in calls)]
        devices = {value.device.type for value in values if isinstance(value, Tensor)}
        if len(calls) < LEAST_CALLS and not self.options:
            return graph.forward
        if "xla" in devices:
            return _compat.lookup_backend("openxla")(graph, inputs)
        try:
            _requirements.cpp_compiler()
        except _requirements.NoCompiler as error:
            _requirements.warn_once(error)
            return graph.forward
        return _compat.compile_fx(graph, inputs, config_patches=self.options)
