"""No kept program is trusted until it has matched Python.

    real trips of the body  --trips.py--  the program's graphs  --code.py--  the compiled code

Both comparisons are made in the first call, and again when each of the program's symbols first has another value.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from hopcompat import _reporting
from hopcompat._backends.compilers import Compiler, Fastest
from hopcompat._call import Request
from hopcompat._context import switches
from hopcompat._ir.host_calls import may_repeat
from hopcompat._ir.records import Loop, Record, all_nodes
from hopcompat._ir.sizes import resolved_size
from hopcompat._ir.specialize import specialized_record
from hopcompat._program.autograd import Runner
from hopcompat._program.compiled import Bound, CompiledPart
from hopcompat._program.guard import Match
from hopcompat._program.program import Part
from hopcompat._program.sizes import Sizes
from hopcompat._program.stage import Staged, title_of
from hopcompat._program.validation.code import Checked
from hopcompat._program.validation.comparison import Mismatch
from hopcompat._program.validation.interpreter import TRIPS
from hopcompat._program.validation.probe import Inconclusive, Probe
from hopcompat._program.validation.sandbox import is_plain, validating
from hopcompat._program.validation.trips import compare_trips

__all__ = ["Inconclusive", "Mismatch", "Validation", "time_for"]

_LEAST_SECONDS = 0.1


def time_for(seconds: float) -> float:
    """How long a comparison may take, for a program that took this long to make. One that takes longer is cut short."""
    return max(seconds / 20, _LEAST_SECONDS)


class Validation:
    """What has been validated of one program."""

    def __init__(self, staged: Staged, symbols: Sizes, length: torch.SymInt | None, has_floats: bool) -> None:
        """`length` is the symbol for a scan's length, if the body knows nothing of it.

        `has_floats` says that some Python floats have become inputs, which is blamed as a symbol is.
        """
        self._program, self._symbols, self._has_floats = staged.program, symbols, has_floats
        self._length = None if length is None else symbols.position(length)
        # The twins of the user's tensors have no autograd history for such a body to read.
        self._can_run_body = not staged.readings
        self._compiler: Compiler | None = None
        self._seconds = _LEAST_SECONDS
        self.sizes: tuple[int, ...] | None = None  # the values of the symbols in the first validated call
        self._unvaried: list[int] = []  # the positions of those that have had no other value
        self.may_blame_symbols = False  # whether a program for fixed sizes may be right where this one was wrong

    def start_over(self, compiler: Compiler) -> None:
        self._compiler, self.sizes = compiler, None

    def allow_for(self, seconds: float) -> None:
        self._seconds = time_for(seconds)

    def is_due(self, sizes: tuple[int, ...]) -> bool:
        if (first := self.sizes) is not None and all([sizes[i] == first[i] for i in self._unvaried]):
            return False
        if not switches.validates:
            self._note(sizes)
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return switches.validates and not switches.in_sandbox and not is_capturing

    def _note(self, sizes: tuple[int, ...]) -> None:
        if (first := self.sizes) is None:
            self._unvaried, self.sizes = list(range(len(sizes))), sizes
        else:
            self._unvaried = [i for i in self._unvaried if sizes[i] == first[i]]

    @contextlib.contextmanager
    def of(self, request: Request, match: Match, parts: Sequence[CompiledPart]) -> Iterator[list[Runner]]:
        """Compares the graphs with Python, and gives the runners that will compare the code with the graphs."""
        program, runners = self._program, []
        if self._is_possible(match):
            values = dict(zip(self._symbols.symbols, match.sizes))
            records = [specialized_record(part.record, values) if values else part.record for part in program.parts]
            self.may_blame_symbols = self._has_floats or len(values) > (self._length is not None and self.sizes is None)
            if self._can_run_body:
                call = request.build()
                with _reporting.step("validating", "Validated", title_of(call)), validating():
                    compare_trips(
                        call, program, match.arguments, records, Probe(self._seconds), partial(resolved_size, values)
                    )
            self.may_blame_symbols = False
            runners = [self._runner(*triple, match.sizes) for triple in zip(parts, program.parts, records)]
        yield runners
        self._note(match.sizes)

    def _is_possible(self, match: Match) -> bool:
        parts = self._program.parts
        if any(part.is_transformed for part in parts) or not all(map(is_plain, match.arguments.tensors)):
            return False
        return all(may_repeat(node.target) for part in parts for node in all_nodes(part.record))

    def _runner(self, compiled: CompiledPart, part: Part, record: Record, sizes: tuple[int, ...]) -> Runner:
        compiler = self._compiler
        choice = compiler.choice(compiled.forward_graph) if isinstance(compiler, Fastest) else None
        if choice not in ("C++", "Inductor"):
            return Bound(compiled, sizes)
        short = None
        if isinstance(record, Loop) and not record.xs:
            short = sizes
        elif self._length is not None:
            short = tuple([TRIPS if position == self._length else size for position, size in enumerate(sizes)])
            short = short if self._symbols.admit(short) else None
        subject = f"The code that was compiled for `{self._program.label}` differs from its graph"
        return Checked(compiled, sizes, part, record, subject, self._seconds, short)
