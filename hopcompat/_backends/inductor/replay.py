"""Runs a loop as CUDA graphs, each a block of trips. A graph has fixed addresses, so the trips work on buffers.

A call copies its carries and small constants in, and then, for each block, the rows that it reads. Large carries and
constants stay where they are, and their addresses are part of what a set of graphs is found by.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat._backends.inductor import cuda_graphs
from hopcompat._ir.hoisting import is_view
from hopcompat._ir.records import Branch, Spec, inputs, spec
from hopcompat._ir.simplify import UPDATES
from hopcompat._ir.sizes import Symbols, resolved, symbols

Tensors = list[Tensor]
# (carries, outputs and then sources, constants, how many trips) -> carries
Trips = Callable[[Tensors, Tensors, Tensors, int], Tensors]

MOST_TRIPS = 64  # in a block
MOST_CALLS = 2048  # in a block
MOST_BYTES = 2**24  # for a block's rows, and again for the carries and constants that are copied
MOST_STAGES = 8  # for one loop
# A step that makes a larger tensor waits for the GPU and not for Python, and a graph would only hold its memory.
LARGEST_VALUE = 2**25
_ALIGNMENT = 16  # Inductor copies an input that starts elsewhere.


def blocks(length: int, most: int) -> Iterator[tuple[int, int]]:
    """Starts and stops. Each block has a power of two of trips, so that a few graphs serve all lengths."""
    start = 0
    while start < length:
        stop = start + 2 ** (min(most, length - start).bit_length() - 1)
        yield start, stop
        start = stop


def trips_in_a_block(rows: Sequence[Spec]) -> int:
    return max(1, min(MOST_TRIPS, MOST_BYTES // max(1, sum(row.nbytes for row in rows))))


class Replays:
    """One loop's graphs. `step` takes the carries, then `rows` rows, and then the constants."""

    def __init__(self, step: Graph, carries: int, rows: int) -> None:
        self._rows = [spec(node) for node in inputs(step)[carries : carries + rows]]
        calls = [node for node in step.nodes if node.op == "call_function" and "spec" in node.meta]
        self._most_trips = max(1, MOST_CALLS // max(1, len(calls)))
        self._values = [spec(node) for node in calls if _takes_memory(node)]
        self._device = spec(inputs(step)[0]).device
        self._symbols = set(symbols(Branch((step,)), ()))
        self._stages: dict[Hashable, Stage | None] = {}
        self._lock = threading.Lock()

    def stage(self, operands: Tensors, sizes: Symbols) -> Stage | None:
        """For these carries and constants. None if they are better run from Python."""
        if (stream := cuda_graphs.stream_to_replay_on(self._device)) is None:
            return None
        staying = _largest(operands)
        used = [size for symbol, size in sizes.items() if symbol in self._symbols]
        key = (stream, *used, *((i, operands[i].data_ptr()) for i in staying))
        with self._lock:
            stage = self._stages.pop(key) if key in self._stages else self._new_stage(operands, staying, sizes)
            self._stages[key] = stage
            if len(self._stages) > MOST_STAGES:
                del self._stages[next(iter(self._stages))]
        return stage

    def _new_stage(self, operands: Tensors, staying: list[int], sizes: Symbols) -> Stage | None:
        rows = [resolved(sizes, like) for like in self._rows]
        largest = max((resolved(sizes, like).nbytes for like in self._values), default=0)
        if not 0 < largest <= LARGEST_VALUE or sum(row.nbytes for row in rows) > MOST_BYTES:
            return None
        count = min(self._most_trips, trips_in_a_block(rows))
        with torch.inference_mode(False):  # Later calls write to them in any mode.
            buffers = [None if i in staying else Spec.of(tensor).empty() for i, tensor in enumerate(operands)]
            return Stage(buffers, [_aligned_rows(row, count) for row in rows], count, self._device)


def _takes_memory(node: Node) -> bool:
    return not is_view(node) and getattr(node.target, "overloadpacket", None) not in UPDATES


def _largest(operands: Tensors) -> list[int]:
    """The positions of the fewest tensors without which the others fit into `MOST_BYTES`."""
    sizes = [tensor.nbytes for tensor in operands]
    excess, found = sum(sizes) - MOST_BYTES, []
    for position in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        if excess <= 0:
            break
        found.append(position)
        excess -= sizes[position]
    return found


def _aligned_rows(row: Spec, count: int) -> Tensor:
    elements = math.prod(row.shape)
    padded = row._replace(shape=(count, elements + -elements % _ALIGNMENT)).empty()
    return padded[:, :elements].view(count, *row.shape)


@dataclass(eq=False)
class Stage:
    """The buffers for one kind of call, and the graphs over them. One call at a time holds `lock` and uses them."""

    buffers: list[Tensor | None]  # for the carries and constants, but for those that stay where they are
    rows: Tensors
    most_trips: int
    device: torch.device

    def __post_init__(self) -> None:
        self.lock = threading.Lock()
        self._has_run: set[int] = set()
        self._graphs: dict[int, Callable[[], None] | None] = {}

    def load(self, operands: Tensors) -> Tensors:
        """Where the trips find these carries and constants."""
        return [tensor if buffer is None else buffer.copy_(tensor) for buffer, tensor in zip(self.buffers, operands)]

    def unload(self, carry: Tensors) -> Tensors:
        return [tensor if buffer is None else tensor.clone() for buffer, tensor in zip(self.buffers, carry)]

    def advance(self, trips: Trips, carry: Tensors, constants: Tensors, count: int) -> None:
        """Makes `count` trips on the loaded tensors. The second time that it does, it also records them."""
        if (replay := self._graphs.get(count)) is not None:
            return replay()
        block = partial(_in_place, trips, carry, self.rows, constants, count)
        # This comes first also because libraries set themselves up for a thread on first use, which no graph can hold.
        block()
        if count in self._has_run and count not in self._graphs:
            self._graphs[count] = cuda_graphs.recorded(block, self.device)
        self._has_run.add(count)


def _in_place(trips: Trips, carry: Tensors, rows: Tensors, constants: Tensors, count: int) -> None:
    results, homes = trips(carry, rows, constants, count), set(map(id, carry))
    moved = [(home, result) for home, result in zip(carry, results) if result is not home]
    # Carries may have changed places.
    for home, result in [(home, result.clone() if id(result) in homes else result) for home, result in moved]:
        home.copy_(result)
