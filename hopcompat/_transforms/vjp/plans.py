"""Chooses how a record is run forward and then backward."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Graph

from hopcompat._ir.collectives import communicates
from hopcompat._ir.records import Branch, Record, inputs, spec
from hopcompat._transforms.vjp.branch import Recomputed
from hopcompat._transforms.vjp.loop import Checkpointed, Stacked
from hopcompat._transforms.vjp.schedule import DEFAULT_CHECKPOINTS

Plan = Stacked | Checkpointed | Recomputed


def make_plan(record: Record, vjps: Sequence[Graph], checkpoints: int | None, saves_residuals: bool) -> Plan:
    """Each of `vjps` maps a graph's inputs, then one cotangent for each output, to one gradient for each input."""
    if isinstance(record, Branch):
        return Recomputed(record, vjps)
    if record.xs and checkpoints is None:
        # All processes must choose alike, however each of them runs the loop.
        return Stacked(record, vjps[0], saves_residuals or communicates(record))
    is_on_gpu = spec(inputs(record.step)[0]).device.type == "cuda"
    return Checkpointed(record, vjps[0], checkpoints or DEFAULT_CHECKPOINTS, in_segments=saves_residuals and is_on_gpu)
