"""What the back ends know of Inductor's insides: how to get at the code that it generates, and what it gets wrong."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from hopcompat import _compat


def known_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of `options` that this release has."""
    known = set(_compat.all_options())
    return {name: value for name, value in options.items() if name in known}


def autograd_cache_off() -> Any:
    """A hit in AOTAutograd's cache would skip the trace, and with it our part of the compilation."""
    return _compat.autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def donate_nothing_in_this_compilation() -> None:
    """Backward may overwrite some of its inputs, which it knows by their positions.

    Before 2.16 Inductor takes a loop's inputs at those positions to be free too, and overwrites what later trips read.
    """
    config, tracers = _compat.autograd_config, importlib.import_module("torch._dynamo.symbolic_convert").tls
    if _compat.is_before("2.16") and config.donated_buffer and getattr(tracers, "current_tx", None) is not None:
        restore = contextlib.ExitStack()
        restore.enter_context(config.patch(donated_buffer=False))
        tracers.current_tx.output.add_cleanup_hook(restore.close)


def compile_bare(
    graph: GraphModule, examples: list[Any], mode: Any, options: dict[str, Any]
) -> tuple[Callable[[list[Tensor | int]], Sequence[Tensor]], Graph]:
    """Inductor's function for `graph`, without the wrappers that AOTAutograd would run on every call.

    With it comes the graph as Inductor was handed it, after the decompositions.
    """
    found: list[Any] = []
    decomposed = Graph()

    def inner(lowered: GraphModule, inputs: list[Any], **kwargs: Any) -> Any:
        if _signature(lowered) != signature:
            raise _compat.missing("compile_fx that keeps a graph's inputs and outputs")
        decomposed.output(decomposed.graph_copy(lowered.graph, {}))
        found.append(_compat.compile_fx_inner(lowered, inputs, **kwargs))
        return found[-1]

    signature = _signature(graph)
    with _compat.tracing_context(_compat.TracingContext(mode)), torch.no_grad(), _compat.disable_autocast():
        _compat.compile_fx(graph, examples, inner_compile=inner, config_patches=options)
    (compiled,) = found
    return compiled.current_callable, decomposed


def is_generated(operator: torch._ops.OpOverload) -> bool:
    """Whether Inductor writes the operator's code itself, or else calls cuBLAS or cuDNN for it."""
    lowering = importlib.import_module("torch._inductor.lowering")
    return operator in lowering.lowerings and operator not in lowering.fallbacks


def _signature(module: GraphModule) -> tuple[int, int]:
    output: Any = module.graph.find_nodes(op="output")[0]
    return len(module.graph.find_nodes(op="placeholder")), len(output.args[0])
