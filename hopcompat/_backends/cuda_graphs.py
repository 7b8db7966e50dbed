"""Replays a compiled scan as one CUDA graph, which takes every launch out of the loop.

Inductor's own CUDA graphs give up on any loop. But a scan of known length counts on the host and never waits for the
device, so its launches can be recorded like any others.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from hopcompat import _torch

# Inputs are copied in on each call, and the recording keeps its memory. Above this, launches are not what costs.
_MOST_BYTES = 2**27
# Operators times steps. A recording takes about as many kilobytes.
_MOST_LAUNCHES = 200_000


def compile_inner(graph: GraphModule, inputs: list[Any], **options: Any) -> Any:
    """Inductor's compiler for one forward or backward graph, with a replay around it where that is possible."""
    recordable = _recordable(graph)
    compiled = _torch.compile_fx_inner(graph, inputs, **options)
    if recordable and getattr(compiled, "current_callable", None) is not None:
        compiled.current_callable = _Replay(compiled.current_callable, sorted(compiled.mutated_input_idxs))
    return compiled


def _recordable(graph: GraphModule) -> bool:
    modules = [module for module in graph.modules() if isinstance(module, GraphModule)]
    nodes = [node for module in modules for node in module.graph.nodes]
    loops = [node for node in nodes if node.op == "call_function" and hasattr(node.target, "namespace")]
    loops = [node for node in loops if node.target.namespace == "higher_order"]
    values = _torch.pytree.tree_leaves([node.meta.get("val") for node in nodes])
    if not loops or any(node.target is not torch.ops.higher_order.scan for node in loops):
        return False
    for value in values:
        static = isinstance(value, Tensor) and value.is_cuda and all(isinstance(size, int) for size in value.shape)
        if value is not None and not static:
            return False
    launches = len(nodes)
    for loop in loops:
        launches *= loop.args[2][0].meta["val"].shape[0] if loop.graph is not graph.graph or loop is loops[0] else 1
    given = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder") if "val" in node.meta]
    return launches <= _MOST_LAUNCHES and sum(t.numel() * t.element_size() for t in given) <= _MOST_BYTES


class _Replay:
    """The first call runs as it is, to load and tune the kernels. The second is recorded."""

    def __init__(self, function: Callable[[list[Any]], Any], written: list[int]) -> None:
        self._function, self._written = function, written
        self._calls = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._lock = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Any:
        with self._lock, torch.no_grad():
            self._calls += 1
            if self._calls == 2 and not torch.cuda.is_current_stream_capturing():
                self._record(inputs)
            if self._graph is None or torch.cuda.current_stream() != self._stream:
                return self._function(inputs)
            return self._replay(inputs)

    def _record(self, inputs: list[Any]) -> None:
        if not all(isinstance(t, Tensor) and 0 not in t.stride() for t in inputs):
            return
        with torch.inference_mode(False):
            self._inputs = [t.new_empty_strided(t.shape, t.stride()) for t in inputs]
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                    self._outputs = list(self._function(list(self._inputs)))
            except RuntimeError:  # Some kernel waits for the device after all.
                return
        # An output that is a view of an input, or of another output, must be one after it is copied out.
        own = {_torch.storage_of(t): i for i, t in enumerate(self._inputs)}
        self._sources = [None if t is None else own.get(_torch.storage_of(t)) for t in self._outputs]
        self._graph, self._stream = graph, torch.cuda.current_stream()

    def _replay(self, inputs: list[Any]) -> list[Tensor | None]:
        assert self._graph is not None
        _torch.copy_all(self._inputs, inputs)
        self._graph.replay()
        for i in self._written:
            # As Inductor's kernels do, this leaves the version to AOTAutograd.
            inputs[i].data.copy_(self._inputs[i])
        copies: dict[int, Tensor] = {}
        results: list[Tensor | None] = []
        for output, source in zip(self._outputs, self._sources):
            if output is None:
                results.append(None)
                continue
            if source is not None:
                base, offset = inputs[source], inputs[source].storage_offset()
            else:
                if (key := _torch.storage_of(output)) not in copies:
                    copies[key] = output.new_empty(0).set_(output.untyped_storage().clone())
                base, offset = copies[key], 0
            results.append(
                output.new_empty(0).set_(
                    base.untyped_storage(), offset + output.storage_offset(), output.shape, output.stride()
                )
            )
        inputs.clear()
        return results
