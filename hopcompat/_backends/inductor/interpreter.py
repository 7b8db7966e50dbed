"""Does planned work, with the control flow in Python."""

from __future__ import annotations

from torch import Tensor

from hopcompat._backends.inductor.plan import Block, Chain, Copy, Scan, Switch, While, Work
from hopcompat._ir.sizes import Symbols, resolved

Tensors = list[Tensor]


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
                return self.repeat(work.trip, operands[: work.carries], operands[work.carries :], None)
            case Scan():
                n, stacks = work.carries, [resolved(self.sizes, like).empty() for like in work.stacks]
                carry = [work.counter.zeros(), *stacks, *operands[:n]]
                carry = self.repeat(work.trip, carry, operands[n:], operands[n].shape[0])
                return carry[1 + len(stacks) :] + carry[1 : 1 + len(stacks)]
            case Switch():
                return self.run(work.branches[int(operands[0])], operands[1:])

    def repeat(self, trip: Chain, carry: Tensors, rest: Tensors, count: int | None) -> Tensors:
        """`count` trips, or with None as many as the first carry asks for."""
        trips = 0
        while carry[0] if count is None else trips < count:
            carry, trips = self.run(trip, carry + rest), trips + 1
        return carry
