"""A CUDA graph is trusted only after its first replay has given what plain launches give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hopcompat._backends.copies import copies_of, copy_all
from hopcompat._backends.inductor import cuda_graphs


class Footprint(NamedTuple):
    """The buffers that some launches use. What else they read, they leave as it is."""

    updated: Sequence[Tensor]
    read: Sequence[Tensor]
    written: Sequence[Tensor]


def run_and_capture(
    launch: Callable[[], object], used: Footprint, pool: cuda_graphs.Pool
) -> torch.cuda.CUDAGraph | str:
    """Has the effect of one call of `launch`, and returns a graph that repeats it, or else why there is none.

    The graph is captured while the buffers hold zeros, and then replayed on the real inputs. Whatever was computed
    during the capture, or is missing from the graph, thus shows as a difference.
    """
    given, results = [*used.updated, *used.read], [*used.updated, *used.written]
    try:
        before, after = copies_of(given), [torch.empty_like(result) for result in results]
    except torch.OutOfMemoryError:
        launch()
        return "there is no memory to check one"
    launch()  # It comes first also because libraries set themselves up on first use, which no graph can hold.
    copy_all(after, results)
    try:
        for buffer in (*given, *used.written):
            buffer.zero_()
        graph = cuda_graphs.captured(launch, results[0].device, pool)
        copy_all(given, before)
        graph.replay()
        agrees = torch.stack([*map(_is_close, results, after)]).all()
        return graph if agrees else "its first replay gave other results than plain launches"
    except RuntimeError as error:
        return f"capturing one failed: {str(error.__context__ or error).partition(chr(10))[0]}"
    finally:
        copy_all(used.read, before[len(used.updated) :])
        copy_all(results, after)


def _is_close(actual: Tensor, expected: Tensor) -> Tensor:
    """The kernels are the same, but those that add atomically do so in any order."""
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return (actual == expected).all()
    scale = expected.abs().nan_to_num(0.0, 0.0).amax()
    is_near = (actual - expected).abs() <= scale * torch.finfo(expected.dtype).eps ** (2 / 3)
    return (is_near | (actual == expected) | (actual.isnan() & expected.isnan())).all()
