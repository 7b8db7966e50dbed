"""The short way through a kept program that no gradient passes: from the call's tensors straight to the C++.

`execute` decides on every call where each operand comes from and what becomes of each result. Here that is done once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hopcompat._backends.compilers import Code
from hopcompat._call import Tree
from hopcompat._context import switches
from hopcompat._ir.records import Branch
from hopcompat._program import originals
from hopcompat._program.compiled import CompiledPart
from hopcompat._program.execute import operand
from hopcompat._program.program import Arguments, Input, Part, Program
from hopcompat._program.write_back import write_back
from hopcompat._results import join
from hopcompat._trace.variables import Role

_GIVEN = (Role.CARRY, Role.REBOUND, Role.ROW, Role.CAPTURED)
_FIXED = (Role.CONSTANT, Role.SIZE, Role.CHECK)  # The code writes to no operand, so all calls can share these.


class _Step(NamedTuple):
    """One part. Its operands are positions in a list that starts as the call's tensors, and gains what is made."""

    makers: list[Callable[[list[Tensor]], Tensor]]  # of the operands that are not in the list yet
    operands: list[int]
    code: Code


class Direct:
    @classmethod
    def of(cls, program: Program, compiled: Sequence[CompiledPart], tracked: Sequence[bool]) -> Direct | None:
        """`tracked` says which of the call's tensors require grad. None if the program needs more than this does."""
        # A guard does not ask that of a place's tensor if the body only replaces it.
        may_track = any(tracked) or any(given.role is Role.REBOUND for given in program.inputs)
        may_track |= any(part.plan is not None for part in program.parts)
        is_plain = not (torch.is_grad_enabled() and may_track) and program.label != "associative_scan"
        if not is_plain or any(part.is_transformed or part.padding or any(part.orders) for part in program.parts):
            return None
        return cls(program, compiled, len(tracked)) if all(part.is_cpp for part in compiled) else None

    def __init__(self, program: Program, compiled: Sequence[CompiledPart], count: int) -> None:
        self._program, self._steps = program, list[_Step]()
        self._new: dict[Input, int] = {}
        self._returned: list[int] = []
        for part, code in zip(program.parts, compiled):
            sources = [self._source(part, given, used) for given, used in zip(part.inputs, part.used)]
            if isinstance(part.record, Branch):
                sources.insert(
                    0, _fixed(torch.zeros((), dtype=torch.int64)) if program.index is None else program.index
                )
            makers = [source for source in sources if not isinstance(source, int)]
            operands = [s if isinstance(s, int) else count + makers.index(s) for s in sources]
            self._steps.append(_Step(makers, operands, code.forward_code))
            results = list(enumerate(part.outputs, count + len(makers)))
            self._new.update({target: position for position, target in results if target is not None})
            self._returned = [position for position, target in results if target is None]
            count += len(makers) + len(results)
        has_more = program.assigned or program.finish or program.cause or (program.aliases and program.aliases.restores)
        is_pure = not has_more and self._new.keys() == set(program.carries)
        self._carries = [self._new[carry] for carry in program.carries] if is_pure else None

    def _source(self, part: Part, given: Input, used: bool) -> int | Callable[[list[Tensor]], Tensor]:
        if given in self._new:
            return self._new[given]
        make = partial(operand, given, used=used, part=part)
        if given.role is Role.ROW and isinstance(part.record, Branch):
            return lambda tensors: make(tensors)[0]
        if given.role in _GIVEN and given.sources:
            return given.sources[0]
        return _fixed(make([])) if given.role in _FIXED else make

    def run(self, arguments: Arguments, sizes: tuple[int, ...]) -> tuple[list[Tensor], Tree]:
        if switches.copied or arguments.places:
            originals.check(self._program, arguments)
        values = arguments.tensors.copy()
        at = values.__getitem__
        for makers, operands, code in self._steps:
            for make in makers:
                values.append(make(values))
            values += code([*map(at, operands)], sizes)
        returned = [*map(at, self._returned)]
        if self._carries is not None:
            return [*map(at, self._carries)], join(self._program.result, returned)
        return write_back(self._program, arguments, dict(zip(self._new, map(at, self._new.values()))), returned)


def _fixed(tensor: Tensor) -> Callable[[list[Tensor]], Tensor]:
    return lambda _: tensor
