"""Records launches as a CUDA graph, and knows which can be."""

from __future__ import annotations

import contextlib
import gc
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat import _compat
from hopcompat._compat.inductor import is_generated, stop_allocating_to

# Of the operators that Inductor leaves to torch, those that neither wait for the GPU nor keep anything on the host
_RECORDABLE = {
    *(
        "convolution_backward",
        "cumprod",
        "cumsum",
        "rand",
        "randint",
        "randn",
        "sort",
        "topk",
        "uniform",
        "exponential",
    ),
    *("_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward"),
    *("_scaled_dot_product_efficient_attention", "_scaled_dot_product_efficient_attention_backward"),
    *("_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward"),
}
# For a batch of matrices torch may take MAGMA, which works on the host too.
_FOR_ONE_MATRIX = {
    "_linalg_solve_ex",
    "linalg_cholesky_ex",
    "linalg_inv_ex",
    "linalg_lu_solve",
    "linalg_solve_triangular",
}


def is_supported(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def can_record(graph: Graph) -> bool:
    """`graph` is one that Inductor has decomposed."""
    values = _compat.pytree.tree_leaves([node.meta.get("val") for node in graph.nodes if node.users])
    devices = {value.device for value in values if isinstance(value, Tensor)}
    return len(devices) == 1 and is_supported(*devices) and all(map(_only_launches, graph.nodes))


def _only_launches(node: Node) -> bool:
    if not isinstance(node.target, _compat.OpOverload):
        return not hasattr(node.target, "namespace")  # Arithmetic on sizes, and no higher-order operator
    if node.target.namespace not in ("aten", "prims"):
        return False  # A custom operator may run Python.
    name = node.target.overloadpacket.__name__
    if name in _FOR_ONE_MATRIX:
        return all(source.meta["val"].dim() <= 2 for source in node.all_input_nodes)
    return name in _RECORDABLE or is_generated(node.target)


def stream_to_replay_on(device: torch.device) -> Hashable | None:
    """None while the user records a graph, into which the trips must then be launched."""
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream(device).cuda_stream


@dataclass
class _Pool:
    """The graphs that are replayed on one stream never run together, so they share the memory for their values."""

    stream: torch.cuda.Stream  # on which they are recorded
    handle: tuple[int, int] = field(default_factory=torch.cuda.graph_pool_handle)
    # A pool ends with its last graph, but cuBLAS's workspace for the stream is in it.
    latest: torch.cuda.CUDAGraph | None = None


_lock = threading.Lock()
_pools: dict[torch.cuda.Stream, _Pool] = {}
_failed: list[torch.cuda.CUDAGraph] = []  # Torch's allocators still point to them.


def recorded(launch: Callable[[], object], device: torch.device) -> Callable[[], None] | None:
    """A function that repeats what `launch` would launch. Nothing runs now. None, with a warning, if that fails."""
    with _lock, torch.cuda.device(device), _no_collection():
        stream, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
        pool = _pools.pop(stream, None) or _Pool(torch.cuda.Stream(priority=-1))
        try:
            _record(graph, launch, pool)
        except RuntimeError as error:
            _recover(graph, pool, device)
            cause = str(error).partition("\n")[0]
            warnings.warn(f"A loop runs without a CUDA graph, because recording one failed: {cause}", stacklevel=2)
            return None
        pool.latest, _pools[stream] = graph, pool
    return graph.replay


def _record(graph: torch.cuda.CUDAGraph, launch: Callable[[], object], pool: _Pool) -> None:
    """`torch.cuda.graph` would also wait for the GPU and empty the allocator's cache."""
    with torch.cuda.stream(pool.stream):
        with torch.inference_mode(False):  # The generator makes tensors here, to which every replay writes.
            graph.capture_begin(pool.handle, capture_error_mode="thread_local")  # type: ignore[arg-type]
        try:
            launch()
        finally:
            graph.capture_end()


def _recover(graph: torch.cuda.CUDAGraph, pool: _Pool, device: torch.device) -> None:
    """Torch's allocator and generator believe that the recording goes on. One that ends well tells the generator."""
    _failed.append(graph)
    stop_allocating_to(pool.handle, device)
    _record(torch.cuda.CUDAGraph(), lambda: torch.zeros(1, device=device), _Pool(pool.stream))


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """To free another graph would spoil the recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
