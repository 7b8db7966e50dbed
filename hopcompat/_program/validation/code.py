"""Holds a part's compiled code against its graph, for the first few trips."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hopcompat import _reporting
from hopcompat._backends import cpp
from hopcompat._ir.records import Loop, Record, has_draws
from hopcompat._program.compiled import Bound
from hopcompat._program.program import Part
from hopcompat._program.validation.comparison import Mismatch, first_fault, shown, unique
from hopcompat._program.validation.interpreter import TRIPS, interpreting, label, run
from hopcompat._program.validation.probe import Probe
from hopcompat._program.validation.sandbox import validating
from hopcompat._trace.randomness.generator import default_generators
from hopcompat._trace.variables import Role


@dataclass
class Checked(Bound):
    """A runner that compares its results before it hands them on.

    C++ that can be stopped after a few trips makes such a run first. Otherwise the real run is compared: all
    of it if it is that short, or else the first rows of its outputs.
    """

    source: Part
    record: Record  # at the sizes of this call
    subject: str
    seconds: float
    short_sizes: tuple[int, ...] | None  # those of a short run, if the loop's length is open

    def forward(self, operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        code = cpp.code_of(self.part.forward_graph)
        if code is not None and self.short_sizes is not None and isinstance(self.record, Loop):
            rows = range(self.record.carries, self.record.carries + self.record.xs)
            if not rows or len(operands[rows[0]]) > TRIPS:
                with self._validating():
                    short = [operand[:TRIPS] if i in rows else operand for i, operand in enumerate(operands)]
                    self._compare(short, self._short_run(code, short, self.short_sizes), is_short=True)
                return super().forward(operands)
        results, saved = super().forward(operands)
        with self._validating():
            self._compare(operands, results, is_short=False)
        return results, saved

    @contextlib.contextmanager
    def _validating(self) -> Iterator[None]:
        with _reporting.step("validating", "Validated", f"the code of {self.source.title}"), validating():
            yield

    def _short_run(self, code: cpp.Compiled, operands: list[Tensor], sizes: tuple[int, ...]) -> list[Tensor]:
        probe = Probe(self.seconds)
        probe.save_generators(default_generators() if has_draws(self.record) else ())
        limit = TRIPS if isinstance(self.record, Loop) and not self.record.xs else -1
        with probe.restoring_generators(), torch.no_grad():
            return code(operands, sizes, limit)[: len(self.source.outputs)]

    def _compare(self, operands: Sequence[Tensor], results: list[Tensor], is_short: bool) -> None:
        record = self.record

        def interpreted(probe: Probe) -> dict[str, object]:
            with interpreting(probe):
                return self._named(run(record, operands, TRIPS))

        if isinstance(record, Loop) and record.xs:
            results = [result if i < record.carries else result[:TRIPS] for i, result in enumerate(results)]
        actual, expected = self._named(results), interpreted(probe := Probe(self.seconds))
        if isinstance(record, Loop) and not is_short:
            goes_on = len(operands[record.carries]) > TRIPS if record.xs else next(iter(expected.values()))
            for carry in self._named(results[: record.carries]) if goes_on else ():
                del actual[carry], expected[carry]
        name = first_fault(expected, actual, interpreted, probe, is_compiled=True)
        if name is not None:
            values = shown(("torch's operators", "the compiled code"), expected[name], actual[name])
            raise Mismatch.of(self.subject, f"in {name}.\n{values}")

    def _named(self, results: list[Tensor]) -> dict[str, object]:
        """What backward writes is among the outputs, but forward gives it no value."""
        part = self.source
        return unique(
            ("its output" if target is None else label(target), result)
            for target, result in zip(part.outputs, results)
            if target not in part.backward_state and (target is None or target.role is not Role.COLLECTOR)
        )
