"""Keeps one loop's CUDA graphs, each a block of trips. A graph has fixed addresses, so the trips work on buffers.

A call copies its carries and small constants in, and then, for each block, the rows that it reads. Large carries and
constants stay where they are, and their addresses are part of what a set of graphs is found by.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat._backends.inductor import costs, cuda_graphs
from hopcompat._backends.inductor.proof import Footprint, run_and_capture
from hopcompat._errors import warn
from hopcompat._ir.hoisting import is_view
from hopcompat._ir.records import Branch, Count, Loop, Spec, all_nodes, operand_specs, spec
from hopcompat._ir.sizes import Symbols, resolved, resolved_size, symbols

Tensors = list[Tensor]
Failures = set[str]  # why loops of one compiled function have had to do without CUDA graphs

MOST_TRIPS = 64  # in a block
MOST_CALLS = 4096  # in a block
MOST_BYTES = 2**24  # for a block's rows, and again for the carries and constants that are copied
MOST_STAGES = 8  # for one loop
# A step that makes a larger tensor waits for the GPU and not for Python, and a graph would only hold its memory.
LARGEST_VALUE = 2**25
ALIGNMENT = 16  # Inductor copies an input that starts elsewhere.

# Where sizes or addresses keep changing, graphs would be captured and hardly used. So a loop may capture only this many
# trips more than it has earned, and it earns one for every few that it makes.
MOST_CREDIT = 1024
_REPLAYED_TRIPS_TO_EARN_ONE = 4
_PLAIN_TRIPS_TO_EARN_ONE = 32

_MOST_IDLE_SECONDS = 4e-4  # for which the GPU may go on after a while loop's end
_MOST_IDLE_TRIPS = 16


def blocks(length: int, most: int) -> Iterator[tuple[int, int]]:
    """Starts and stops. Each block has a power of two of trips, so that a few graphs serve all lengths."""
    start = 0
    while start < length:
        stop = start + 2 ** (min(most, length - start).bit_length() - 1)
        yield start, stop
        start = stop


def trips_in_a_block(rows: Sequence[Spec]) -> int:
    return max(1, min(MOST_TRIPS, MOST_BYTES // max(1, sum(row.nbytes for row in rows))))


def trips_between_waits(seconds: float) -> int:
    """For a while loop whose trip takes this long, and may be made for nothing."""
    return max(1, min(_MOST_IDLE_TRIPS, int(_MOST_IDLE_SECONDS / max(seconds, 1e-9))))


class Stage:
    """The buffers for one kind of call, and the graphs over them. One call at a time holds `lock` and uses them."""

    def __init__(
        self, operands: Tensors, staying: list[int], rows: list[Spec], most_trips: int, seconds: float
    ) -> None:
        self.most_trips, self.seconds = most_trips, seconds  # in a block, and for a trip
        with torch.inference_mode(False):  # Later calls write to them in any mode.
            self.buffers = [None if i in staying else Spec.of(tensor).empty() for i, tensor in enumerate(operands)]
            self.rows = [_aligned_rows(row, most_trips) for row in rows]
        self.graphs: dict[int, torch.cuda.CUDAGraph] = {}  # by their number of trips
        self.pool: cuda_graphs.Pool = torch.cuda.graph_pool_handle()
        self.lock = threading.Lock()

    def homes(self, operands: Tensors) -> Tensors:
        """Where the trips find these carries and constants."""
        return [tensor if buffer is None else buffer for buffer, tensor in zip(self.buffers, operands)]


class Replays:
    """One loop's stages. `step` takes the carries, then `rows`, and then the constants."""

    def __init__(self, step: Graph, rows: list[Spec], device: torch.device, failures: Failures) -> None:
        self._step, self._rows, self._device, self._failures = step, rows, device, failures
        self._symbols = set(symbols(Branch((step,)), ()))
        self._stages: dict[Hashable, Stage | None] = {}
        self._lock = threading.Lock()
        self._credit: float = MOST_CREDIT
        self._has_failed = False

    def stage(self, operands: Tensors, sizes: Symbols, trips: int) -> Stage | None:
        """For about this many trips on these carries and constants. None if they are better launched from Python."""
        if self._has_failed or cuda_graphs.is_capturing(self._device):
            return None
        staying = _largest(operands)
        key = (
            torch.cuda.current_stream(self._device).cuda_stream,
            *(size for symbol, size in sizes.items() if symbol in self._symbols),
            *((i, operands[i].data_ptr()) for i in staying),
        )
        with self._lock:
            if key not in self._stages and self._credit < MOST_TRIPS:
                self._earn(trips / _PLAIN_TRIPS_TO_EARN_ONE)
                return None
            stage = self._stages.pop(key) if key in self._stages else self._new_stage(operands, staying, sizes)
            self._stages[key] = stage
            if len(self._stages) > MOST_STAGES:
                del self._stages[next(iter(self._stages))]
        return stage

    def advance(self, stage: Stage, trips: int, launch: Callable[[], object], used: Footprint) -> None:
        """Has the effect of `launch`, which makes that many trips on the stage's buffers."""
        if (graph := stage.graphs.get(trips)) is not None:
            graph.replay()
            self._earn(trips / _REPLAYED_TRIPS_TO_EARN_ONE)
        elif self._has_failed:
            launch()
        elif isinstance(outcome := run_and_capture(launch, used, stage.pool), str):
            self._fail(outcome)
        else:
            stage.graphs[trips] = outcome
            self._credit -= max(trips, MOST_TRIPS // 4)

    def _earn(self, trips: float) -> None:
        self._credit = min(self._credit + trips, MOST_CREDIT)

    def _fail(self, cause: str) -> None:
        self._has_failed, self._stages = True, {}
        is_first = not self._failures
        self._failures.add(cause)
        if is_first:
            warn(f"A loop runs without CUDA graphs, and so more slowly, because {cause}. Its results are not affected.")

    def _new_stage(self, operands: Tensors, staying: list[int], sizes: Symbols) -> Stage | None:
        rows, size = [resolved(sizes, like) for like in self._rows], partial(resolved_size, sizes)
        made = [resolved(sizes, spec(node)).nbytes for node in all_nodes(Branch((self._step,))) if _takes_memory(node)]
        calls = _calls(self._step, size)
        if (
            not 0 < max(made, default=0) <= LARGEST_VALUE
            or sum(r.nbytes for r in rows) > MOST_BYTES
            or calls > MOST_CALLS
        ):
            return None
        most_trips = min(MOST_CALLS // calls, trips_in_a_block(rows))
        return Stage(operands, staying, rows, most_trips, costs.seconds(self._step, size))


def _takes_memory(node: Node) -> bool:
    is_call = node.op == "call_function" and "spec" in node.meta
    return is_call and not is_view(node) and not costs.is_update(node)


def _calls(graph: Graph, size: Callable[[Count], int]) -> int:
    """How many calls a capture of `graph` would make, with the scans in it unrolled."""
    total = 0
    for node in graph.nodes:
        if isinstance(loop := node.meta.get("record"), Loop):
            total += _calls(loop.step, size) * (size(operand_specs(node)[loop.carries].shape[0]) if loop.xs else 1)
        total += node.op == "call_function" and not is_view(node)
    return total


def _largest(operands: Tensors) -> list[int]:
    """The positions of the fewest tensors without which the others fit into `MOST_BYTES`."""
    sizes = [tensor.nbytes for tensor in operands]
    excess, found = sum(sizes) - MOST_BYTES, []
    for position in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True) if excess > 0 else ():
        found.append(position)
        if (excess := excess - sizes[position]) <= 0:
            break
    return found


def _aligned_rows(row: Spec, count: int) -> Tensor:
    elements = math.prod(row.shape)
    padding = -row.nbytes % ALIGNMENT // row.dtype.itemsize
    return row._replace(shape=(count, elements + padding)).empty()[:, :elements].view(count, *row.shape)
