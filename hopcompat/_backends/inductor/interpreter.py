"""Does planned work, with the control flow in Python."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from hopcompat._backends.inductor import replay
from hopcompat._backends.inductor.plan import Block, Chain, Copy, Scan, Switch, While, Work
from hopcompat._ir.sizes import Symbols, resolved

Tensors = list[Tensor]

# A shorter loop would not win back the copies to a CUDA graph's buffers.
LEAST_TRIPS = 4


class Interpreter:
    def __init__(self, sizes: Symbols) -> None:
        self.sizes = sizes

    def run(self, work: Work, operands: Tensors) -> Tensors:
        match work:
            case Block():
                results = list(work.call([*operands, *self.sizes.values()]))
                for position, operand in work.overwrites.items():
                    results.insert(position, operands[operand])
                return results
            case Chain():
                values = list(operands)
                for stage, reads in work.stages:
                    values += self.run(stage, [values[i] for i in reads])
                return [values[i] for i in work.results]
            case Copy():
                return [operand.clone() for operand in operands]
            case While():
                return self.repeat(work, operands[: work.carries], [operands[i] for i in work.constants])
            case Scan():
                return self.scan(work, operands)
            case Switch():
                return self.run(work.branches[int(operands[0])], operands[1:])

    def trips(self, trip: Chain, carry: Tensors, stacks: Tensors, constants: Tensors, count: int) -> Tensors:
        for i in range(count):
            carry = self.run(trip, [*carry, *(stack[i] for stack in stacks), *constants])[: len(carry)]
        return carry

    def repeat(self, loop: While, carry: Tensors, constants: Tensors) -> Tensors:
        made = 0
        while carry[0]:
            if made == LEAST_TRIPS and loop.replays and (stage := loop.replays.stage(carry + constants, self.sizes)):
                return self.repeat_staged(loop, stage, carry + constants)
            carry, made = self.run(loop.trip, carry + constants), made + 1
        return carry

    def repeat_staged(self, loop: While, stage: replay.Stage, operands: Tensors) -> Tensors:
        trips = partial(self.trips, loop.trip)
        with stage.lock:
            loaded = stage.load(operands)
            carry, constants = loaded[: loop.carries], loaded[loop.carries :]
            while carry[0]:
                stage.advance(trips, carry, constants, 1)
            return stage.unload(carry)

    def scan(self, loop: Scan, operands: Tensors) -> Tensors:
        carry, constants = operands[: loop.carries], [operands[i] for i in loop.constants]
        length, rows = operands[loop.carries].shape[0], [resolved(self.sizes, like) for like in loop.rows]
        ys = [like.stacked(length).empty() for like in rows[: len(rows) - len(loop.sources)]]
        if length >= LEAST_TRIPS and loop.replays and (stage := loop.replays.stage(carry + constants, self.sizes)):
            return self.scan_staged(loop, stage, operands, ys) + ys
        for start, stop in replay.blocks(length, replay.trips_in_a_block(rows)):
            stacks = [y[start:stop] for y in ys] + [source.rows(operands, start, stop) for source in loop.sources]
            carry = self.trips(loop.trip, carry, stacks, constants, stop - start)
        return carry + ys

    def scan_staged(self, loop: Scan, stage: replay.Stage, operands: Tensors, ys: Tensors) -> Tensors:
        trips = partial(self.trips, loop.trip)
        with stage.lock:
            loaded = stage.load(operands[: loop.carries] + [operands[i] for i in loop.constants])
            carry, constants = loaded[: loop.carries], loaded[loop.carries :]
            for start, stop in replay.blocks(operands[loop.carries].shape[0], stage.most_trips):
                count = stop - start
                for rows, source in zip(stage.rows[len(ys) :], loop.sources):
                    rows[:count] = source.rows(operands, start, stop)
                stage.advance(trips, carry, constants, count)
                for rows, y in zip(stage.rows, ys):
                    y[start:stop] = rows[:count]
            return stage.unload(carry)
