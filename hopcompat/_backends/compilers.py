"""What turns a kept program's graphs into code. Each graph is straight code with records in it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor
from torch.fx import Graph

from hopcompat import _compat, _reporting, _requirements
from hopcompat._backends import run
from hopcompat._backends.copies import fresh
from hopcompat._context import switches
from hopcompat._errors import warn
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.records import Loop, Record, Run, Sized, nested, spec
from hopcompat._ir.sizes import Symbols
from hopcompat._ir.specialize import specialized, specialized_scope

# (operands, a value for each symbol) -> results that share no memory with the operands
Code = Callable[[Sequence[Tensor], Sequence[int]], list[Tensor]]
Compiler = Callable[[Graph, Symbols], Code]

# Fewer operators than this, outside any loop, gain less from a compiler than its start costs.
LEAST_CALLS = 32


def interpreted(graph: Graph, symbols: Symbols, run: Run = run) -> Code:
    """No compiler: the calls are made one by one, and each record goes to the back end of its device."""

    @functools.lru_cache(maxsize=64)
    def at(*sizes: int) -> Graph:
        return specialized(graph, dict(zip(symbols, sizes))) if sizes else graph

    def code(operands: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        with _compat.disable_autocast():
            return evaluate(at(*sizes), operands, run)

    return code


def reported(compiler: Compiler, subject: str, graph: Graph, symbols: Symbols) -> Code:
    """Compiles the graph, as a step that the log and the terminal show."""
    if compiler is interpreted:
        return compiler(graph, symbols)
    with _reporting.step("compiling", "Compiled", subject):
        return compiler(graph, symbols)


@dataclass(frozen=True)
class Fastest:
    """Chooses by the graph's device. `options` are Inductor's, and if there are any, it is the one to compile."""

    options: Mapping[str, object]
    failures: set[str] = field(default_factory=set, compare=False)  # why loops have had to do without CUDA graphs

    def choice(self, graph: Graph) -> Literal["XLA", "PyTorch's operators", "C++", "Inductor"]:
        if any(spec(node).device.type == "xla" for node in graph.nodes if "spec" in node.meta):
            return "XLA"
        from hopcompat._backends import cpp

        if not self.options and cpp.suits(graph):
            return "C++"
        return "PyTorch's operators" if _runs_once(graph) else "Inductor"

    def __call__(self, graph: Graph, symbols: Symbols) -> Code:
        try:
            return self._compiled(graph, symbols)
        except _requirements.NoCompiler as error:
            _requirements.warn_once(error)
            if switches.has_python_loop:
                raise
        return interpreted(graph, symbols)

    def _compiled(self, graph: Graph, symbols: Symbols) -> Code:
        choice = self.choice(graph)
        if choice == "C++":
            from hopcompat._backends import cpp

            try:
                return cpp.compile_graph(graph, list(symbols))
            except cpp.Unwritable as error:
                warn(f"A loop runs uncompiled, because it computes a size with `{error}`.")
                return interpreted(graph, symbols)
        if choice == "Inductor":
            from hopcompat._backends import inductor

            _requirements.cpp_compiler()
            return inductor.compile_graph(graph, symbols, self.options, self.failures)
        return interpreted(graph, symbols, run if choice == "XLA" else _only_side)  # XLA compiles all that it is given.


def _only_side(record: Record, operands: Sequence[Tensor]) -> list[Tensor]:
    """A branch with one graph needs no operator."""
    graph = specialized_scope(record, operands[0]) if isinstance(record, Sized) else record.graphs[0]
    return [*map(fresh, evaluate(graph, operands[1:], _only_side))]


def _runs_once(graph: Graph) -> bool:
    """Whether it is a few calls with neither loop nor choice, as a while loop's first test is."""
    records = [node.meta["record"] for node in graph.nodes if node.target is nested]
    if any(isinstance(record, Loop) or len(record.graphs) > 1 for record in records):
        return False
    return len(graph.nodes) < LEAST_CALLS and all(_runs_once(record.graphs[0]) for record in records)
