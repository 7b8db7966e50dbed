"""What CUDA graphs need of torch beyond its documented names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def has_while_nodes() -> bool:
    """Whether a CUDA graph can hold a loop. 2.16 has the method that is called for it, and 2.13 does not."""
    return hasattr(torch.cuda.CUDAGraph, "begin_capture_to_while_node")


@contextlib.contextmanager
def while_node(condition: Tensor) -> Iterator[None]:
    """What is launched inside goes into the graph that is being captured, which repeats it while `condition` holds."""
    graph: Any = torch.cuda.CUDAGraph.get_currently_capturing_graph()  # type: ignore[attr-defined, unused-ignore]
    graph.begin_capture_to_while_node(condition)
    try:
        yield
        graph.set_conditional_handle_for_current_node(condition)
    finally:
        graph.end_capture_to_conditional_node()


def stop_allocating_to(pool: tuple[int, int], device: torch.device) -> None:
    """Tells the allocator that a capture is over, which a capture that failed may not have done."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
