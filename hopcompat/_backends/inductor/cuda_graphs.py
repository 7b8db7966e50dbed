"""Captures launches as a CUDA graph, and knows which can be captured."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat import _compat
from hopcompat._compat.cuda_graphs import stop_allocating_to
from hopcompat._compat.inductor import is_generated
from hopcompat._state import collector

Pool = tuple[int, int]

# Of the operators that Inductor leaves to torch, those that neither wait for the GPU nor keep anything on the host
_NAMES = """
    _adaptive_avg_pool2d_backward _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward convolution_backward cummax cummin
    cumprod cumsum grid_sampler_2d_backward logcumsumexp sort topk
"""
_CAPTURABLE = {f"aten::{name}" for name in _NAMES.split()} | {"hopcompat::rnn", "hopcompat::rnn_backward"}
# For a batch of matrices torch may take MAGMA, which works on the host too.
_SOLVERS = "_linalg_solve_ex linalg_cholesky_ex linalg_inv_ex linalg_lu_solve linalg_solve_triangular"
_FOR_ONE_MATRIX = {f"aten::{name}" for name in _SOLVERS.split()}

_lock = threading.Lock()  # Torch supports one capture at a time.
_spoiled: list[torch.cuda.CUDAGraph] = []  # Torch's allocators still point to the graph of a capture that failed.


def is_supported(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


def can_capture(graph: Graph) -> bool:
    """Whether a graph that Inductor has decomposed does nothing but launch kernels on one GPU."""
    values = _compat.pytree.tree_leaves([node.meta.get("val") for node in graph.nodes if node.users])
    devices = {value.device for value in values if isinstance(value, Tensor)}
    return len(devices) == 1 and is_supported(*devices) and all(map(_only_launches, graph.nodes))


def _only_launches(node: Node) -> bool:
    if not isinstance(node.target, _compat.OpOverload):
        return not hasattr(node.target, "namespace")  # Arithmetic on sizes, and no higher-order operator
    name = node.target.name().partition(".")[0]
    if name in _FOR_ONE_MATRIX:
        return all(source.meta["val"].dim() <= 2 for source in node.all_input_nodes)
    # A custom operator may run Python.
    return name in _CAPTURABLE or (node.target.namespace in ("aten", "prims") and is_generated(node.target))


def is_capturing(device: torch.device) -> bool:
    """Whether launches on this device now go into a graph, which may be the user's."""
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def captured(launch: Callable[[], object], device: torch.device, pool: Pool) -> torch.cuda.CUDAGraph:
    """A graph of what `launch` launches, for replay on the current stream. Nothing runs now.

    Graphs that share a `pool` share the memory for their temporaries.
    """
    with _lock, torch.cuda.device(device), collector.paused():
        graph, (stream, workspaces) = torch.cuda.CUDAGraph(), _beside(torch.cuda.current_stream())
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                _set_up_cublas(workspaces, device)
                _capture(graph, launch, pool, device)
        finally:
            torch.cuda.current_stream().wait_stream(stream)
    return graph


@functools.cache
def _beside(stream: torch.cuda.Stream) -> tuple[torch.cuda.Stream, torch.cuda.MemPool]:
    """The stream on which graphs for `stream` are captured, and the memory for its workspaces.

    cuBLAS has a workspace for each stream, so graphs that may run together are captured on different ones. Torch frees
    a workspace whenever it likes, while graphs still use it. In a pool that holds nothing else, that does no harm.
    """
    return torch.cuda.Stream(priority=-1), torch.cuda.MemPool()


def _set_up_cublas(workspaces: torch.cuda.MemPool, device: torch.device) -> None:
    matrix, product = torch.zeros(2, 8, 8, dtype=torch.float32, device=device)
    with torch.cuda.use_mem_pool(workspaces):
        torch.mm(matrix, matrix, out=product)
        torch.addmm(matrix[0], matrix, matrix, out=product)  # cuBLASLt


def _capture(graph: torch.cuda.CUDAGraph, launch: Callable[[], object], pool: Pool, device: torch.device) -> None:
    try:
        with _capturing(graph, pool):
            launch()
    except RuntimeError:
        _spoiled.append(graph)
        stop_allocating_to(pool, device)
        # The generator believes that the capture goes on, until one ends well.
        with _capturing(torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()):
            torch.zeros(1, device=device)
        raise


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Pool) -> Iterator[None]:
    """`torch.cuda.graph` would also wait for the GPU and empty the allocator's cache."""
    with torch.inference_mode(False):  # The generator makes tensors here, to which every replay writes.
        graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
    try:
        yield
    finally:
        graph.capture_end()
