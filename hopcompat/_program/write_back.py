"""The end of a call: its checks, and the new state into the user's tensors and objects."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from hopcompat import _compat, _context
from hopcompat._assertions import ensure
from hopcompat._call import Peeled, Tree
from hopcompat._interop import export_buffers
from hopcompat._ir import tracer
from hopcompat._ir.records import Loop
from hopcompat._program import aliases, layer_rows, transform_state
from hopcompat._program.program import Arguments, Input, Program
from hopcompat._results import join, same_type
from hopcompat._staging import identity
from hopcompat._staging.identity import WROTE_START
from hopcompat._state.paths import Slot
from hopcompat._state.types import NUMBER, Type
from hopcompat._trace.numbers import named
from hopcompat._trace.randomness import generator
from hopcompat._trace.session import Session
from hopcompat._trace.side_effects import state_of
from hopcompat._trace.variables import Role


def write_back(
    program: Program, arguments: Arguments, new: dict[Input, Tensor], returned: list[Tensor]
) -> tuple[list[Tensor], Tree]:
    """Returns the user's own carries, and the functions' result."""
    if program.cause is None:
        carries, result = _write_back(program, arguments, new, returned)
        return carries, result if program.finish is None else program.finish(result, arguments.objects)
    before = [(slot, slot.get()) for slot in arguments.places]
    written = [arguments.tensors[i] for target in new if target.role is Role.CAPTURED for i in target.sources]
    copies = [] if _compat.is_tracing() else [tensor.detach().clone() for tensor in written]

    def undo() -> None:
        for slot, value in before:
            slot.set(value)
        for tensor, copy in zip(written, copies):
            tensor.detach().copy_(copy)

    pairs = zip(before, program.assigned)
    met = tuple(state_of(slot.name, value) for (slot, value), assigned in pairs if assigned.results is not None)
    met += (WROTE_START,) if program.aliases is not None and program.aliases.writes_start else ()
    carries, result = _write_back(program, arguments, new, returned)
    return carries, Peeled(result, program.cause, met, undo)


def _write_back(
    program: Program, arguments: Arguments, new: dict[Input, Tensor], returned: list[Tensor]
) -> tuple[list[Tensor], Tree]:
    tensors = arguments.tensors
    # A failed check leaves the model as it was.
    for target, value in new.items():
        if target.role is Role.CHECK and target.literal is not None:
            ensure(value, *target.literal)
    is_transformed = _compat.is_transformed()
    if is_transformed:
        transform_state.check_state(program, arguments, new)
    pending: dict[bool, tuple[list[Tensor], list[Tensor]]] = {False: ([], []), True: ([], [])}
    for target, value in new.items():
        if target.role is Role.SEED:
            generator.pass_on(target.literal, value)
        elif target.role is Role.CAPTURED or target.role is Role.LAYER:
            written = [tensors[position] for position in target.sources]
            if is_transformed:
                for tensor, row in zip(written, value.unbind() if target.role is Role.LAYER else [value]):
                    transform_state.write(target.name, tensor, row, target.is_quiet)
                continue
            if target.role is Role.LAYER and layer_rows.is_opaque(value) and not _tracked([value, *written]):
                with _compat.preserve_version(tuple(written)) if target.is_quiet else contextlib.nullcontext():
                    layer_rows.scatter(written, value)
                continue
            pending[target.is_quiet][0].extend(written)
            pending[target.is_quiet][1].extend(value.unbind() if target.role is Role.LAYER else [value])
    for quiet, (written, values) in pending.items():
        if written:
            _write(written, values, quiet)
    if isinstance(enclosing := tracer.current(), Session):
        # To the body around us, the writer is not our `copy_` but what the user wrote.
        for target in [target for target in new if target.role is Role.CAPTURED]:
            enclosing.writes[_compat.storage_of(enclosing.lift(tensors[target.sources[0]]))][-1:] = target.writes
        late = [tensors[i] for given in program.inputs if given.is_read_late for i in given.sources]
        enclosing.history.note_operator(map(enclosing.lift, late))

    def unchanged(carry: Input) -> Tensor:
        tensor = tensors[carry.sources[0]]
        return tensor.clone() if carry.role is Role.CARRY else tensor

    carries = [new[carry] if carry in new else unchanged(carry) for carry in program.carries]
    if program.aliases is not None:
        outputs = aliases.restored(program, tensors, new, [*carries, *returned], functools.partial(_write, quiet=False))
        carries, returned = outputs[: len(carries)], outputs[len(carries) :]
    result = join(program.result, returned)
    if not arguments.places:
        return carries, result
    count = sum(carry.role is Role.CARRY for carry in program.carries)
    result, produced = result if program.assigned[-1].results is not None else (result, [])
    held, taken, is_real = iter(carries[count:]), count, _compat.runs_for_real()
    for slot, (held_type, positions) in zip(arguments.places, program.assigned):
        if positions is None and held_type.form.leaves == (NUMBER,) and program.carries[taken] not in new and is_real:
            next(held)  # A number that was only read stays as it is.
        else:
            _assign(slot, held_type, held if positions is None else (produced[i] for i in positions))
        taken += len(held_type.specs) if positions is None else 0
        if identity.is_followed() and _may_skip(program):
            identity.note_rebuilt(slot.name, slot.get())
    return carries[:count], result


def _may_skip(program: Program) -> bool:
    """Whether the data decide if an assignment in it happens."""
    records = [part.record for part in program.parts]
    return any(not record.xs if isinstance(record, Loop) else len(record.graphs) > 1 for record in records)


def _assign(slot: Slot, held_type: Type, tensors: Iterator[Tensor]) -> None:
    value, is_lost = held_type.form.build(tensors, named(slot.name)), _context.loses_assignments()
    if is_lost and slot.is_buffer and same_type(slot.get(), value):
        export_buffers.assign(slot.get(), value, slot.set)
        return
    if is_lost and (held_type.kinds or slot.is_buffer):
        what = "the type of the buffer" if slot.is_buffer else "the Python number"
        warnings.warn(
            f"A loop or branch changes {what} `{slot.name}`. The exported program forgets that, and the model may be "
            "left without a value there. `hopcompat.export` checks that no later call reads it, and changes nothing.",
            stacklevel=2,
        )
    slot.set(value)


def _tracked(tensors: list[Tensor]) -> bool:
    return any([tensor.requires_grad for tensor in tensors])


def _write(targets: list[Tensor], values: list[Tensor], quiet: bool) -> None:
    # An earlier call of the same BatchNorm has saved its buffers for backward.
    hidden = tuple([t for t in targets if not t.is_inference()]) if quiet and not _compat.is_exporting() else ()
    if isinstance(enclosing := tracer.current(), Session):
        hidden = tuple(map(enclosing.lift, hidden))
    with _compat.preserve_version(hidden) if hidden else contextlib.nullcontext():
        are_plain = not any([t.requires_grad or t.is_conj() or t.is_neg() for t in targets]) and not _tracked(values)
        if are_plain and not _compat.is_tracing() and values[0].device.type != "xla":
            _compat.copy_all(targets, values)
            return
        for target, value in zip(targets, values, strict=True):
            if target.requires_grad and target.is_leaf:
                # Not `no_grad`: export loses nested subgraphs when it meets a change of grad mode.
                target, value = target.detach(), value.detach()
            torch.ops.aten.copy_.default(target, value)
