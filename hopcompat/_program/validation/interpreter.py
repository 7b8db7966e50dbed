"""Runs graphs and records with Python's own control flow, one operator at a time."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.records import Branch, Record, Sized, result_specs
from hopcompat._ir.specialize import specialized_scope
from hopcompat._program.program import Input
from hopcompat._program.validation.probe import Probe

TRIPS = 3  # how many of a loop's are compared


@contextlib.contextmanager
def interpreting(probe: Probe) -> Iterator[None]:
    with probe.restoring_generators(), torch.no_grad(), _compat.disable_autocast(), probe:
        yield


def run(record: Record, operands: Sequence[Tensor], most_trips: int | None = None) -> list[Tensor]:
    if isinstance(record, Sized):
        return evaluate(specialized_scope(record, operands[0]), operands[1:], run)
    if isinstance(record, Branch):
        return evaluate(record.graphs[int(operands[0])], operands[1:], run)
    end = record.carries + record.xs
    carry, xs, rows = list(operands[: record.carries]), operands[record.carries : end], []
    for trip in itertools.islice(range(len(xs[0])) if xs else itertools.count(), most_trips):
        if not xs and not carry[0]:
            break
        results = evaluate(record.step, [*carry, *(x[trip] for x in xs), *operands[end:]], run)
        carry = results[: record.carries]
        rows.append(results[record.carries :])
    if not rows:
        return carry + [like.zeros() for like in result_specs(record, operands)[record.carries :]]
    return carry + [torch.stack(column) for column in zip(*rows)]


def label(given: Input) -> str:
    """An input's name in a message."""
    return "the end of the loop" if given.name in ("(predicate)", "(wanted)", "(a flag)") else f"`{given.name}`"
