"""Gives a program's results the identities that they have in Python."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from hopcompat import _compat, _context
from hopcompat._program.program import Input, Program
from hopcompat._staging import identity
from hopcompat._staging.flow import TRIPS, Aliases, Origin

Write = Callable[[list[Tensor], list[Tensor]], None]


def restored(
    program: Program, tensors: list[Tensor], new: dict[Input, Tensor], outputs: list[Tensor], write: Write
) -> list[Tensor]:
    """`outputs`, with the object itself in the place of each copy that is surely one."""
    aliases = program.aliases
    assert aliases is not None
    starts = [tensors[carry.sources[0]] for carry in program.carries]
    objects = {Origin("start", carry): starts[carry] for carry in aliases.shared}
    objects |= {Origin("outside", i): tensors[at] for i, at in enumerate(aliases.outside) if at is not None}
    if identity.is_followed():
        _note_candidates(aliases, objects, outputs)
    if not aliases.restores:
        return outputs
    selector = _selector(program, aliases, tensors, new)
    outcomes = _outcomes(aliases, selector)
    if aliases.buffers:
        buffers = sorted(aliases.buffers)
        write([starts[carry] for carry in buffers], [_final(aliases, carry, selector, outputs) for carry in buffers])
    if _context.loses_assignments():  # An exported buffer takes its value by a write, so it keeps its own tensor.
        return outputs
    results, firsts = list(outputs), dict[Hashable, int]()
    for position in sorted(range(len(outcomes[0])), key=lambda position: position not in aliases.shared):
        found = [objects.get(outcome[position]) for outcome in outcomes]  # type: ignore[call-overload]
        label = tuple([outcome[position] if held is None else id(held) for outcome, held in zip(outcomes, found)])
        first = firsts.setdefault(label, position)
        if position in aliases.shared | aliases.tracked and found[0] is not None and len(set(label)) == 1:
            is_detached = position in aliases.buffers and outputs[position].requires_grad < found[0].requires_grad
            results[position] = found[0].detach() if is_detached and torch.is_grad_enabled() else found[0]
        elif first in aliases.shared or not aliases.repeats:
            results[position] = results[first]
    return results


def _selector(program: Program, aliases: Aliases, tensors: list[Tensor], new: dict[Input, Tensor]) -> object:
    """The number of trips or the branch that was taken: an int if Python can know it, or else a tensor or None."""
    value: object
    if not aliases.repeats:
        value = 0 if program.index is None or len(set(aliases.flows)) == 1 else tensors[program.index]
    elif aliases.length is not None:
        value = tensors[aliases.length].shape[0]
    else:
        value = next((count for given, count in new.items() if given.name == TRIPS), None)
    is_real = _compat.runs_for_real() and not _compat.is_transformed()
    if not isinstance(value, Tensor) or not is_real:
        return value
    return int(value) if value.device.type != "xla" or aliases.tracked else value  # Only a gradient is worth the wait.


def _outcomes(aliases: Aliases, selector: object) -> Sequence[Sequence[Hashable]]:
    """The origins of the outputs, for each way in which the call may have gone."""
    if not aliases.repeats:
        return [
            flow.exact for flow in (aliases.flows[selector : selector + 1] if type(selector) is int else aliases.flows)
        ]
    (flow,) = aliases.flows
    if type(selector) is int and not flow.may_skip:
        return [flow.after(selector)]
    is_sure = aliases.makes_a_trip or (aliases.length is not None and not flow.may_skip)
    return [flow.after(trips) for trips in range(int(is_sure), flow.horizon)]


def _final(aliases: Aliases, buffer: int, trips: object, outputs: list[Tensor]) -> Tensor:
    """The last value of the tensor with which this carry started."""
    (flow,) = aliases.flows

    def after(count: int) -> Tensor:
        held = flow.after(count)
        return next(outputs[carry] for carry in aliases.buffers if held[carry] == ("start", buffer))

    if type(trips) is int:
        return after(trips)
    value = after(0)
    for phase in range(1, flow.period):
        count = trips if isinstance(trips, Tensor) else torch.scalar_tensor(trips, dtype=torch.int64)  # type: ignore[arg-type]
        value = torch.where(count.to(value.device) % flow.period == phase, after(phase), value)
    return value


def _note_candidates(aliases: Aliases, objects: dict[Origin, Tensor], outputs: list[Tensor]) -> None:
    """Tell the trace around the call what each result may be."""
    made: dict[Hashable, object] = {}

    def candidate(side: int, origin: Origin) -> object:
        return objects[origin] if origin in objects else made.setdefault((side, origin), object())

    is_skipping = not aliases.repeats and identity.is_skipping()
    flows = aliases.flows[:1] if is_skipping else aliases.flows
    for position, output in enumerate(outputs[: len(flows[0].exact)]):
        if aliases.repeats:
            unchanged = [] if aliases.length is not None else [Origin("start", position)]
            candidates = [candidate(0, origin) for origin in (*flows[0].reach(position), *unchanged)]
        else:
            candidates = [
                candidate(side, origin) for side, flow in enumerate(flows) for origin in flow.possible[position]
            ]
        taken = candidate(-1, flows[0].exact[position]) if is_skipping else None
        identity.note_candidates(output, candidates, taken)
