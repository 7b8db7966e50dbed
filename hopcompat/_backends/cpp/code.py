"""The C++ text as it grows: nested scopes of statements, and the functions that they call."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import sympy
import torch

from hopcompat._backends.cpp.calls import TorchCall
from hopcompat._backends.cpp.dims import Dim, Dims, Region, Shape, text, variables
from hopcompat._backends.cpp.values import Buffer, View, contiguous, memory_type

RAISED = -1  # what the entry point returns when Python holds an exception
# Work is counted in operations on elements, so that the code looks for signals about equally often at any size.
_WORK_OF_A_STATEMENT = 16
_SMALL_WORK = 4096  # Less than this is counted only at the end of its scope.
LARGEST_KEPT = 2**19  # elements of a copy in another order that outlives a trip


@dataclass
class Statement:
    text: str
    buffers: list[Buffer]


@dataclass(eq=False)
class Scope:
    header: str
    repeats: bool = False
    uncounted_work: int = 0
    items: list[Statement | Scope] = field(default_factory=list)
    settled: set[Buffer | sympy.Symbol] = field(default_factory=set)  # what was last written here
    region: Region | None = None
    # Copies in another layout, by their source and by what tells that layout
    derived: dict[tuple[View, object], View] = field(default_factory=dict)


class Code:
    def __init__(self) -> None:
        self.dims = Dims()
        self.scopes = [Scope("")]
        self.functions: dict[str, str] = {}  # by what follows the name
        self.calls: list[TorchCall] = []
        # The entry point returns the position of one of these, counted from one.
        self.errors: list[tuple[type[Exception], str]] = [(MemoryError, "A compiled loop ran out of memory.")]
        self.bounds: dict[sympy.Symbol, Dim] = {}  # of the variables that sizes depend on
        self.images: set[Shape] = set()  # the shapes, without the channels, of the tensors that keep those last
        self._numbers = itertools.count()

    def new(self, dtype: torch.dtype, shape: Shape, order: Sequence[int] | None = None) -> View:
        """`order` has the dimensions from the outermost in memory."""
        order = range(len(shape)) if order is None else order
        steps = dict(zip(order, contiguous(tuple(shape[dim] for dim in order))))
        buffer = Buffer(f"b{next(self._numbers)}", dtype, math.prod(shape))
        return View(buffer, dtype, shape, tuple(steps[dim] for dim in range(len(shape))))

    def variable(self, hint: int = 0) -> sympy.Symbol:
        return self.dims.local(f"v{next(self._numbers)}", hint)

    def assign(self, variable: sympy.Symbol, value: str, reads: Sequence[View] = ()) -> None:
        self.add(f"const long {variable} = {value};", reads)
        self.scopes[-1].settled.add(variable)

    def add(self, line: str, reads: Sequence[View] = (), writes: Sequence[View] = (), work: Dim = 0) -> None:
        buffers = [view.buffer for view in (*reads, *writes) if view.buffer is not None]
        self.scopes[-1].items.append(Statement(line, buffers))
        self.changes(writes)
        if isinstance(work, int) and work < _SMALL_WORK:
            self.scopes[-1].uncounted_work += work + _WORK_OF_A_STATEMENT
        else:
            self._count(work)

    def _count(self, work: Dim) -> None:
        self.add(f"if (call.interrupted({text(work)})) return {RAISED};")

    def changes(self, written: Sequence[View]) -> None:
        for buffer in {view.buffer for view in written if view.buffer is not None}:
            for scope in self.scopes:
                scope.derived = {key: copy for key, copy in scope.derived.items() if key[0].buffer is not buffer}
            self.scopes[-1].settled.add(buffer)

    def fail_if(self, condition: str, error: type[Exception], message: str, reads: Sequence[View] = ()) -> None:
        self.errors.append((error, message))
        self.add(f"if ({condition}) return {len(self.errors)};", reads)

    def function(self, definition: str) -> str:
        """The name of the function with these parameters and this body. `NAME` stands for it."""
        return self.functions.setdefault(definition, f"kernel{len(self.functions)}")

    @contextlib.contextmanager
    def scope(self, header: str, *, repeats: bool = False) -> Iterator[Scope]:
        self.scopes.append(scope := Scope(header, repeats))
        yield scope
        self._count(scope.uncounted_work)
        self.scopes.pop()
        self.scopes[-1].items.append(scope)
        self.scopes[-1].settled |= scope.settled

    def depth_of(self, view: View) -> int:
        """How many of the open scopes are needed for `view` to hold what it holds now."""
        needs = {view.buffer, *variables([view.offset, *view.shape, *view.strides])}
        return max((depth for depth, scope in enumerate(self.scopes, 1) if scope.settled & needs), default=1)

    def is_invariant(self, view: View) -> bool:
        return any(scope.repeats for scope in self.scopes[self.depth_of(view) :])

    @contextlib.contextmanager
    def as_early_as(self, view: View, *, if_small: bool = False) -> Iterator[Scope]:
        """Write before the loops in which `view` does not change. With `if_small`, only if it is."""
        scopes = self.scopes
        if not if_small or self.dims.hint(*view.shape) <= LARGEST_KEPT:
            self.scopes = scopes[: self.depth_of(view)]
        yield self.scopes[-1]
        self.scopes = scopes


def address(view: View) -> str:
    assert view.buffer is not None
    start = view.buffer.name if view.dtype == view.buffer.dtype else f"({memory_type(view.dtype)}*){view.buffer.name}"
    return start if view.offset == 0 else f"{start} + {text(view.offset)}"
