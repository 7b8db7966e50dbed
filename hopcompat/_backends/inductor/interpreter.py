"""Does planned work, with the control flow in Python."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor

from hopcompat._backends.inductor.plan import Block, Chain, Copy, Scan, Switch, While, Work
from hopcompat._ir.records import Spec
from hopcompat._ir.sizes import Symbols, resolved

Tensors = list[Tensor]

# From this many bytes on, a tensor asks for huge pages.
_HUGE = 2**22


class Interpreter:
    """`run` only moves references about. The other methods touch memory, and a subclass may record them instead."""

    def __init__(self, sizes: Symbols) -> None:
        self.sizes = sizes

    def run(self, work: Work, operands: Tensors) -> Tensors:
        match work:
            case Block():
                results = list(self.call(work, operands))
                for position, operand in work.overwrites.items():
                    results.insert(position, operands[operand])
                return results
            case Chain():
                values = list(operands)
                for stage, reads in work.stages:
                    values += self.run(stage, [values[i] for i in reads])
                return [values[i] for i in work.results]
            case Copy():
                return [self.copy(operand) for operand in operands]
            case While():
                return self.repeat(work.trip, operands[: work.carries], operands[work.carries :], None)
            case Scan():
                n, stacks = work.carries, [self.empty(resolved(self.sizes, like)) for like in work.stacks]
                carry = [self.zeros(work.counter), *stacks, *operands[:n]]
                carry = self.repeat(work.trip, carry, operands[n:], operands[n].shape[0])
                return carry[1 + len(stacks) :] + carry[1 : 1 + len(stacks)]
            case Switch():
                return self.switch(work.branches, operands[0], operands[1:])

    def call(self, block: Block, operands: Tensors) -> Sequence[Tensor]:
        return block.call([*operands, *self.sizes.values()])

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def empty(self, like: Spec) -> Tensor:
        tensor = like.empty()
        if tensor.is_cpu and tensor.nbytes >= _HUGE and sys.platform == "linux":
            # As NumPy does. Filling a long scan's outputs is otherwise mostly page faults.
            start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
            _madvise()(start, tensor.data_ptr() + tensor.nbytes - start, mmap.MADV_HUGEPAGE)
        return tensor

    def zeros(self, like: Spec) -> Tensor:
        return like.zeros()

    def repeat(self, trip: Chain, carry: Tensors, rest: Tensors, count: int | None) -> Tensors:
        """`count` trips, or with None as many as the first carry asks for."""
        trips = 0
        while carry[0] if count is None else trips < count:
            carry, trips = self.run(trip, carry + rest), trips + 1
        return carry

    def switch(self, branches: Sequence[Chain], index: Tensor, operands: Tensors) -> Tensors:
        return self.run(branches[int(index)], operands)


@cache
def _madvise() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )
