"""Does planned work. The control flow is Python's, except where a loop's trips are replayed as CUDA graphs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from hopcompat._backends.copies import copies_of, copy_all
from hopcompat._backends.inductor import cuda_graphs, replay
from hopcompat._backends.inductor.proof import Footprint
from hopcompat._backends.inductor.replay import Replays, Stage, Tensors
from hopcompat._backends.inductor.work import Block, Chain, Copy, Scan, Scope, Switch, While, Work, parts
from hopcompat._compat.cuda_graphs import has_while_nodes, while_node
from hopcompat._ir.sizes import Symbols, require, resolved

# A shorter loop would not win back the copies to a graph's buffers. It is also the length of a while loop's block.
LEAST_TRIPS = 4
_USUAL_TRIPS = 16  # what a while loop is taken to make


@dataclass(frozen=True)
class Interpreter:
    sizes: Symbols
    replays: bool = True  # Inside a graph, and to check one, every trip is launched.

    def run(self, work: Work, operands: Tensors) -> Tensors:
        match work:
            case Block():
                results = list(work.call([*operands, *self.sizes.values()]))
                work.has_run = True
                for position, operand in work.overwrites.items():
                    results.insert(position, operands[operand])
                return results
            case Chain():
                values = list(operands)
                for stage, reads in work.stages:
                    values += self.run(stage, [values[i] for i in reads])
                return [values[i] for i in work.results]
            case Copy():
                return copies_of(operands)
            case While():
                carry = operands[: work.carries] * (2 if work.idles else 1)
                return self._while(work, carry, [operands[i] for i in work.constants])[: work.carries]
            case Scan():
                return self._scan(work, operands)
            case Scope():
                sizes = self.sizes | dict(zip(work.record.symbols, operands[0].tolist()))
                require(work.record, sizes)
                return replace(self, sizes=sizes).run(work.body, operands[1:])
            case Switch():
                return self.run(work.branches[int(operands[0])], operands[1:])

    def _trips(self, trip: Chain, carry: Tensors, stacks: Tensors, constants: Tensors, count: int) -> Tensors:
        rows = [stack.unbind() for stack in stacks]
        for i in range(count):
            carry = self.run(trip, [*carry, *(row[i] for row in rows), *constants])[: len(carry)]
        return carry

    def _trips_in_place(self, trip: Chain, carry: Tensors, stacks: Tensors, constants: Tensors, count: int) -> None:
        _move(carry, replace(self, replays=False)._trips(trip, carry, stacks, constants, count))

    def _stage(self, loop: While | Scan, operands: Tensors, trips: int) -> Stage | None:
        return loop.replays.stage(operands, self.sizes, trips) if self.replays and loop.replays else None

    def _scan(self, loop: Scan, operands: Tensors) -> Tensors:
        carry, constants = operands[: loop.carries], [operands[i] for i in loop.constants]
        length, rows = operands[loop.carries].shape[0], [resolved(self.sizes, like) for like in loop.rows]
        ys = [like.stacked(length).empty() for like in rows[: len(rows) - len(loop.sources)]]
        if length >= LEAST_TRIPS and loop.replays and (stage := self._stage(loop, carry + constants, length)):
            with stage.lock:
                self._replay_scan(loop, loop.replays, stage, operands, ys)
            return carry + ys
        most = replay.trips_in_a_block(rows)
        for start in range(0, length, most):
            stop = min(start + most, length)
            stacks = [y[start:stop] for y in ys] + [source.rows(operands, start, stop) for source in loop.sources]
            carry = self._trips(loop.trip, carry, stacks, constants, stop - start)
        return carry + ys

    def _replay_scan(self, loop: Scan, replays: Replays, stage: Stage, operands: Tensors, ys: Tensors) -> None:
        """Leaves the final carries in `operands`. The copies out of one block and into the next are one launch."""
        given = operands[: loop.carries] + [operands[i] for i in loop.constants]
        targets, values = stage.homes(given), given
        carry, constants = targets[: loop.carries], targets[loop.carries :]
        copied = [buffer for buffer in stage.buffers[loop.carries :] if buffer is not None]
        for start, stop in replay.blocks(operands[loop.carries].shape[0], stage.most_trips):
            rows = [stack[: stop - start] for stack in stage.rows]
            written, read = rows[: len(ys)], rows[len(ys) :]
            found = [source.rows(operands, start, stop, out) for source, out in zip(loop.sources, read)]
            _copy(targets + read, values + found)
            launch = partial(self._trips_in_place, loop.trip, carry, rows, constants, stop - start)
            replays.advance(stage, stop - start, launch, Footprint(carry, read + copied, written))
            targets, values = [y[start:stop] for y in ys], written
        _copy(targets + given[: loop.carries], values + carry)

    def _while(self, loop: While, carry: Tensors, constants: Tensors) -> Tensors:
        on_the_gpu = loop.replays is not None and has_while_nodes()
        if on_the_gpu and cuda_graphs.is_capturing(carry[0].device):
            with while_node(carry[0]):
                self._trips_in_place(loop.trip, carry, [], constants, 1)
            return carry
        # A while node needs no wait at all. Blocks of trips are worth it only for a loop that goes on for a while.
        may_replay, made = self.replays and loop.replays is not None, 0
        while True:
            is_due = may_replay and (_has_run(loop) if on_the_gpu else made == LEAST_TRIPS // 2)
            if not (is_due and on_the_gpu) and not carry[0]:
                return carry
            if is_due and loop.replays and (stage := self._stage(loop, carry + constants, _USUAL_TRIPS)):
                with stage.lock:
                    return self._replay_while(loop, loop.replays, stage, carry + constants)
            if is_due:
                may_replay = False
            else:
                carry, made = self.run(loop.trip, carry + constants), made + 1

    def _replay_while(self, loop: While, replays: Replays, stage: Stage, operands: Tensors) -> Tensors:
        homes, count = stage.homes(operands), len(operands) - len(loop.constants)
        carry, constants = homes[:count], homes[count:]
        used = Footprint(carry, [buffer for buffer in stage.buffers[count:] if buffer is not None], [])
        if has_while_nodes() and not stage.graphs and not operands[0]:
            return operands  # A loop without trips would prove nothing of its graph.
        _copy(homes, operands)
        if has_while_nodes():
            whole = partial(replace(self, replays=False)._while, loop, carry, constants)
            replays.advance(stage, _USUAL_TRIPS, lambda: _move(carry, whole()), used)
        else:
            most = replay.trips_between_waits(stage.seconds) if loop.idles else 1
            trips = min(LEAST_TRIPS, most, stage.most_trips)
            launch, blocks = partial(self._trips_in_place, loop.trip, carry, [], constants, trips), 1
            while True:
                for _ in range(blocks):
                    replays.advance(stage, trips, launch, used)
                if not carry[0]:
                    break
                blocks = min(2 * blocks, most // trips)
        _copy(operands[: loop.carries], carry[: loop.carries])
        return operands[: loop.carries]


def _has_run(loop: While) -> bool:
    return all(part.has_run for part in parts(loop) if isinstance(part, Block))


def _copy(targets: Tensors, values: Tensors) -> None:
    """Leaves out what is in its place already."""
    moved = [(target, value) for target, value in zip(targets, values) if target.data_ptr() != value.data_ptr()]
    copy_all([target for target, _ in moved], [value for _, value in moved])


def _move(homes: Tensors, values: Tensors) -> None:
    """As `_copy`, for carries that may have changed places. As bytes, all dtypes are copied by one kernel."""
    taken = set(map(id, homes))
    values = [
        value.clone() if id(value) in taken and value is not home else value for home, value in zip(homes, values)
    ]
    _copy([*map(_as_bytes, homes)], [*map(_as_bytes, values)])


def _as_bytes(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
