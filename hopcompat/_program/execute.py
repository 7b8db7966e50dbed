"""One call of a program: bind its operands, run its records, and write the state back."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hopcompat import _compat
from hopcompat._assertions import ensure
from hopcompat._backends.stock import export
from hopcompat._call import Paused, Tree
from hopcompat._errors import StateError, fail
from hopcompat._ir.records import Branch, Loop, Record, all_nodes, is_random
from hopcompat._program import absence, layer_rows, observed, originals, stale, transform_levels
from hopcompat._program.autograd import Runner, Uncompiled, may_be_written, run_with_gradients
from hopcompat._program.program import Arguments, Input, Part, Program
from hopcompat._program.write_back import write_back
from hopcompat._staging.padding import NO_BOUND
from hopcompat._trace.randomness import generator, random
from hopcompat._trace.rules import sparse
from hopcompat._trace.session import current_session
from hopcompat._trace.variables import Role

Values = dict[Input, Tensor]


def execute(program: Program, arguments: Arguments, runners: Sequence[Runner] = ()) -> tuple[list[Tensor], Tree]:
    """The final carries, and the functions' result: stacked for a scan. `runners` has one for each part, or none."""
    if program.label == "associative_scan":
        refuse_effects(program)
    originals.check(program, arguments)
    new, returned = results_of(program, arguments, runners)
    paused = _paused(program, new)
    carries, result = write_back(program, arguments, new, returned)
    return carries, result if paused is None else paused


def _paused(program: Program, new: Values) -> Paused | None:
    """In a trace nobody can call the loop again, so it must have ended."""
    part = program.parts[-1] if program.parts else None
    if part is None or part.padding is None or part.padding.wanted is None:
        return None
    wanted = next(value for given, value in new.items() if given is part.outputs[part.padding.wanted])
    if not _compat.runs_for_real():
        ensure(~wanted, f"The loop has made more trips than were foreseen. {NO_BOUND.format(part.padding.growing)}")
        return None
    test = program.parts[0]
    is_pure = all(given is None or given.name.startswith("(") for given in test.outputs) and not _draws(test.record)
    return Paused(int(part.padding.trips), is_pure) if wanted else None


def results_of(program: Program, arguments: Arguments, runners: Sequence[Runner] = ()) -> tuple[Values, list[Tensor]]:
    """The new values, and what the functions return. Nothing is written."""
    new: Values = {}
    returned: list[Tensor] = []
    for part, runner in zip(program.parts, runners or [Uncompiled(part) for part in program.parts]):
        operands, record = bind(program, part, arguments.tensors, new), part.record
        length = operands[record.carries].shape[0] if isinstance(record, Loop) and record.xs else 0
        if part.padding is None:
            results = run(part, runner, operands, length, arguments.tensors)
        else:
            resolve = partial(runner.resolved, operands=operands)
            buffers = run(part, runner, part.padding.padded(operands, resolve), length, arguments.tensors)
            results = part.padding.cut(buffers, resolve)
            for position in part.padding.extents:
                results[position] = observed.watched_front(buffers[position], results[position])
        if isinstance(record, Loop) and torch.is_grad_enabled():
            results = _unless_idle(part, record, operands, results, arguments.tensors, new)
        new.update({target: result for target, result in zip(part.outputs, results) if target is not None})
        for target in [target for target in part.backward_state if not target.is_written]:
            del new[target]
        returned = [result for target, result in zip(part.outputs, results) if target is None]
    return new, returned


def changed_state(program: Program) -> str | None:
    """Something that the program writes or assigns, in the words of an error."""
    for given in program.inputs:
        if given.role is Role.REBOUND or (given.is_written and given.role in (Role.CAPTURED, Role.LAYER)):
            return f"`{given.name}`"
    return "an attribute or a variable" if program.assigned else None


def refuse_effects(program: Program) -> None:
    """An `associative_scan` calls its function in no fixed order, and no fixed number of times."""
    if (name := changed_state(program)) is not None:
        fail(StateError, f"combine_fn changes {name}, and `associative_scan` has no order.\nUse `scan`.")
    is_seeded = any(given.role is Role.SEED for given in program.inputs)
    if is_seeded or any(part.record.once("draws", partial(_draws, part.record)) for part in program.parts):
        fail(StateError, "combine_fn draws random numbers.\nDraw them first and pass them in `xs`, or use `scan`.")


def _draws(record: Record) -> bool:
    return any(is_random(node) and random.draws(node.target, node.args, node.kwargs) for node in all_nodes(record))


def bind(program: Program, part: Part, tensors: list[Tensor], new: Values) -> list[Tensor]:
    """The part's operands. `new` has what earlier parts changed."""
    operands = [
        new[given] if given in new else operand(given, tensors, used, part) if source is None else tensors[source]
        for given, used, source in zip(part.inputs, part.used, part.as_given)
    ]
    if not isinstance(part.record, Branch):
        return operands
    # A scan's first trip, when it is peeled
    operands = [tensor[0] if given.role is Role.ROW else tensor for given, tensor in zip(part.inputs, operands)]
    return [torch.zeros((), dtype=torch.int64) if program.index is None else tensors[program.index], *operands]


def operand(given: Input, tensors: list[Tensor], used: bool, part: Part) -> Tensor:
    dtype, device = given.spec.dtype, given.spec.device
    if given.role is Role.LAYER:
        return layer_rows.gather([tensors[position] for position in given.sources])
    if given.role is Role.CONSTANT:
        return torch.tensor(given.literal, dtype=dtype, device=device).reshape(given.spec.shape)
    if given.role is Role.ROW and not given.sources:  # numbers in which layers differ
        return torch.tensor(given.literal, dtype=dtype, device=device).reshape(len(given.literal), *given.spec.shape)
    if given.role is Role.SEED:
        return generator.first_seed(given.literal, device)
    if given.role is Role.SIZE:
        return given.spec.zeros()
    if given.role is Role.CHECK:
        return torch.ones((), dtype=dtype, device=device)
    tensor = tensors[given.sources[0]]
    if given.role is Role.COLLECTOR:
        return sparse.collector(tensor)
    if given.role is Role.REBOUND and not used and not _hands_on_starts(part, tensors):
        return tensor.detach()  # Its graph may be freed before this one is, as that of a `weight_norm`'s weight is.
    if given.role is Role.REBOUND and part.plan is not None and tensor.grad_fn is not None and _compat.runs_for_real():
        tensor = stale.without_freed_graph(tensor, given.name)
    # Backward reads the value from before the write-back.
    if part.is_transformed and torch.is_grad_enabled():
        is_copied = given.is_written or given.role in (Role.CARRY, Role.REBOUND) or may_be_written(tensor, given.role)
    else:
        is_copied = given.is_written and part.plan is not None
    return tensor.clone() if is_copied else tensor


def _hands_on_starts(part: Part, tensors: list[Tensor]) -> bool:
    """Whether only a graph will know if this loop makes a trip, so that its backward must allow for none."""
    if not isinstance(part.record, Loop) or (current_session() is None and not part.is_transformed):
        return False
    rows = [tensors[given.sources[0]] for given in part.inputs if given.role is Role.ROW and given.sources]
    return not part.record.xs or any(statically_known_true(row.shape[0] == 0) for row in rows)


def _unless_idle(
    part: Part, loop: Loop, operands: list[Tensor], results: list[Tensor], tensors: list[Tensor], new: Values
) -> list[Tensor]:
    """A loop that has made no trip hands on its starts with their gradients, also those that a trip would drop."""
    dropped = {}
    for position, given in enumerate(part.inputs[: loop.carries]):
        is_cut = part.plan is None or (given.role is Role.REBOUND and not part.used[position])
        if is_cut and given.role in (Role.CARRY, Role.REBOUND):
            start = new[given] if given in new else tensors[given.sources[0]]
            dropped.update({position: start} if start.requires_grad else {})
    if not dropped or not _compat.runs_for_real() or part.is_transformed:
        return results
    is_idle = not len(operands[loop.carries]) if loop.xs else absence.can_be_read(operands[0]) and not operands[0]
    return [dropped[i].clone() if is_idle and i in dropped else result for i, result in enumerate(results)]


def run(part: Part, runner: Runner, operands: list[Tensor], length: int, tensors: list[Tensor]) -> list[Tensor]:
    if part.is_transformed:
        return part.laid_out(transform_levels.apply(runner.operation(operands), operands))
    if (session := current_session()) is None:
        return _untransformed(part, runner, operands, length, tensors)
    operation = runner.operation(operands)
    return session.marks.nested(
        lambda: operation.graph, operands, lambda: _untransformed(part, runner, operands, length, tensors)
    )


def _untransformed(
    part: Part, runner: Runner, operands: list[Tensor], length: int, tensors: list[Tensor]
) -> list[Tensor]:
    if part.plan is not None:
        return run_with_gradients(part, runner, operands, length, tensors)
    if _compat.is_exporting():
        # The program of a frozen model may yet be given an input that requires grad. That must not reach its state.
        is_frozen = not any([operand.requires_grad for operand in operands])
        state = [target is not None and target.role in (Role.CAPTURED, Role.LAYER) for target in part.outputs]
        kept = [flag or (is_frozen and not is_state) for flag, is_state in zip(part.differentiable, state)]
        results = [
            r if keep or not r.is_floating_point() else r.detach() for r, keep in zip(runner.forward(operands)[0], kept)
        ]
        returned = {} if is_frozen else {i: result for i, result in enumerate(results) if not state[i]}
        guarded = export.refusing_late_gradients(part.record, operands, returned)
        results = [guarded.get(i, result) for i, result in enumerate(results)]
        return part.laid_out(results) if export.has_backward() else results  # ONNX has no layouts.
    results = runner.forward([operand.detach() if operand.requires_grad else operand for operand in operands])[0]
    results = part.laid_out(results)
    draft = None if (session := current_session()) is None else session.scope.draft
    return results if draft is None else draft.tied(results, part.differentiable, operands)
