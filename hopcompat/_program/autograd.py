"""Runs a part as one node of torch's autograd graph."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from hopcompat import _backends, _compat
from hopcompat._backends import copies
from hopcompat._compat import autograd, transforms
from hopcompat._context import switches
from hopcompat._errors import GradientError, fail, user_line
from hopcompat._ir import tracer
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.records import Branch, Count, Spec
from hopcompat._ir.sizes import Symbols, resolved_size, symbols_in
from hopcompat._program import absence, anomaly, lists, observed, transform_levels
from hopcompat._program.absence import Gradients
from hopcompat._program.program import Input, Part
from hopcompat._program.transformed import Operation, calling
from hopcompat._trace.gradients import backward
from hopcompat._trace.session import current_session
from hopcompat._trace.variables import Role
from hopcompat._transforms.vjp.masking import Masked, masked

Optionals = list[Tensor | None]


class Given(NamedTuple):
    """What a part's backward is called with."""

    operands: Optionals  # only those that it reads
    saved: list[Tensor]
    cotangents: Optionals
    checks_items: bool  # whether some rows of a list's cotangent may be absent

    @property
    def arguments(self) -> Optionals:
        return [*self.operands, *self.saved, *self.cotangents]


class Runner(Protocol):
    @property
    def reads_memory(self) -> bool:
        """Whether it only reads its tensors' memory, so that their autograd history makes no difference."""

    @property
    def symbols(self) -> Symbols:
        """The values that the part's symbols have in this call."""

    def forward(self, operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The record's results, and what backward needs beside the operands."""

    def backward(self, given: Given, length: Count) -> Gradients:
        """A gradient, or None, for each operand."""

    def operation(self, operands: Sequence[Tensor]) -> Operation:
        """The part, for every other derivative and for `vmap`."""

    def resolved(self, size: Count, operands: Sequence[Tensor]) -> Count:
        """The value in this call of one of the part's sizes."""


@dataclass(frozen=True)
class Uncompiled:
    """Hands records to the back end that suits what surrounds the call. Backward's are made anew each time."""

    part: Part
    reads_memory = False

    @property
    def symbols(self) -> Symbols:
        return {}

    def forward(self, operands: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        plan = self.part.plan
        return (_backends.run(self.part.record, operands), []) if plan is None else plan.forward(operands)

    def backward(self, given: Given, length: Count) -> Gradients:
        assert self.part.plan is not None
        if backward.is_being_traced():
            # Only the outermost backward knows which of these cotangents are present.
            return Gradients(self.part.plan.backward(given.operands, given.saved, given.cotangents, length))
        specs = [None if tensor is None else Spec.of(tensor) for tensor in given.arguments]
        graph, places = self.backward_graph(specs, length, given.checks_items, has_flags=_compat.runs_for_real())
        results = evaluate(graph, [tensor for tensor in given.arguments if tensor is not None], _backends.run)
        return Gradients(results[: len(given.operands)], results[-1] if places else None, places)

    def backward_graph(self, specs: list[Spec | None], length: Count, checks_items: bool, has_flags: bool) -> Masked:
        """`specs` are those of `Given.arguments`. The graph takes the tensors among them."""
        part, plan = self.part, self.part.plan
        assert plan is not None
        offset = int(isinstance(part.record, Branch))
        count, end = offset + len(part.inputs), len(specs) - len(part.outputs)

        def pullback(tensors: list[Tensor]) -> Optionals:
            rest = iter(tensors)
            arguments = [None if like is None else next(rest) for like in specs]
            saved = [tensor for tensor in arguments[count:end] if tensor is not None]
            return plan.backward(arguments[:count], saved, arguments[end:], length)

        (graph,), _ = tracer.trace_pure([pullback], [like for like in specs if like is not None])
        return masked(
            graph,
            sum(like is not None for like in specs[:end]),
            checks_items=checks_items,
            flagged=range(count if has_flags else 0),
            by_row=[offset + i for i, given in enumerate(part.inputs) if given.role is Role.LAYER or i in part.items],
        )

    def operation(self, operands: Sequence[Tensor]) -> Operation:
        specs = [Spec.of(operand) for operand in operands]
        return Operation(lambda: calling(self.part.marked(), specs))

    def resolved(self, size: Count, operands: Sequence[Tensor]) -> Count:
        return size if current_session() is not None else resolved_size(symbols_in([size], operands), size)


def run_with_gradients(
    part: Part, runner: Runner, operands: Sequence[Tensor], length: Count, tensors: Sequence[Tensor]
) -> list[Tensor]:
    """`tensors` are those of the call, among which is any state that backward writes."""
    state = {given: [tensors[position] for position in given.sources] for given in part.backward_state}
    if state and (session := current_session()) is not None:  # No mode would swap them in backward.
        state = {given: [*map(session.lift, held)] for given, held in state.items()}
    run = _Run(part, runner, length, user_line(), state, switches.trips_before)
    if not _compat.runs_for_real():
        return list(Lowered.apply(run, *operands))
    results = list(autograd.apply(Lowered, run, *operands))
    observed.watch(part, results, run.line)
    if torch.is_anomaly_enabled() and anomaly.is_on():
        anomaly.check_forward(part, runner.symbols, operands, results, run.first_trip)
    return results


def may_be_written(tensor: Tensor, role: Role | None) -> bool:
    """Whether it looks like state, which a Python loop's backward would not read again."""
    is_buffer = role is Role.CAPTURED and not isinstance(tensor, torch.nn.Parameter)
    if tensor.is_inference():
        return True
    if not _compat.requires_grad(tensor):
        return is_buffer or tensor.dim() <= 1
    return role is not Role.ROW and not tensor.is_leaf and _compat.version(tensor) > 0  # It has been written before.


@dataclass
class _Run:
    part: Part
    runner: Runner
    length: Count
    line: str
    state: dict[Input, list[Tensor]]  # what backward writes: one tensor, or one for each layer
    first_trip: int  # how many trips of the user's loop have run before


class Lowered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Run, *operands: Tensor) -> tuple[Tensor, ...]:
        assert run.part.plan is not None
        read = run.part.plan.operands_read
        given = [None] * (len(operands) - len(run.part.inputs)) + [*run.part.inputs]
        kept = [_snapshot(tensor, i, given[i]) if i in read else None for i, tensor in enumerate(operands)]
        # `torch.compile` moves a copy that forward does not use into backward, which is after the write.
        used = [t if k is None else k for t, k in zip(operands, kept)] if _compat.is_compiling() else operands
        results, saved = run.runner.forward(_detached(run.runner, used))
        results = run.part.laid_out(results)
        ctx.run, ctx.count, ctx.others = run, len(operands), {}
        if transforms.has_saved_tensor_hooks():  # They decide what stays in memory, and check no versions.
            kept = [tensor if snapshot is None else snapshot for tensor, snapshot in zip(operands, kept)]
        elif tracer.current() is not None or not _compat.is_tracing():
            ctx.others = _for_higher_orders(operands, kept, given)
        ctx.save_for_backward(*kept, *saved)
        ctx.set_materialize_grads(False)
        ctx.hooks = {i: weakref.ref(hooks) for i, t in enumerate(operands) if (hooks := autograd.hooks_of(t))}
        ctx.mark_non_differentiable(*[result for result, flag in zip(results, run.part.differentiable) if not flag])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if not _compat.is_profiling():
            return None, *_compat.without_dynamo(_backward, ctx, cotangents)
        with _compat.profiled(f"hopcompat: the backward of {ctx.run.part.title}"):
            return None, *_compat.without_dynamo(_backward, ctx, cotangents)


_compat.never_a_frame(Lowered.backward)


def _backward(ctx: Any, cotangents: Sequence[Tensor | None]) -> Optionals:
    run: _Run = ctx.run
    if (watch := getattr(ctx, "watch", None)) is not None:
        cotangents = watch.cotangents(cotangents)
    given = [cotangent if flag else None for cotangent, flag in zip(cotangents, run.part.differentiable)]
    if all([cotangent is None for cotangent in given]):
        return [None] * ctx.count
    if run.part.failure is not None:
        raise copy.copy(run.part.failure)  # The traceback would keep this call's tensors in the program.
    saved, others, needed = ctx.saved_tensors, ctx.others, ctx.needs_input_grad[1:]
    if not transforms.keeps_graph():
        ctx.others = {}
    is_batched = any([transforms.is_legacy_batched(cotangent) for cotangent in given if cotangent is not None])
    # A body may take a gradient through an earlier loop, whose compiled code cannot be traced.
    is_traced_anew = tracer.current() is not None and not isinstance(run.runner, Uncompiled)

    def all_operands() -> list[Tensor]:
        return [_unchanged(run, *others[i]) if i in others else saved[i] for i in range(ctx.count)]

    if torch.is_grad_enabled() or _compat.is_transformed() or is_batched or is_traced_anew:
        operands: Any = all_operands()
        gradients = transform_levels.gradients(run.runner.operation(operands), needed, operands, given)
        return absence.delivered(ctx, gradients, needed, ctx.hooks)
    assert run.part.plan is not None
    read = run.part.plan.operands_read
    saved = _detached(run.runner, saved)
    operands = [saved[i] if i in read else None for i in range(ctx.count)]
    if not run.runner.reads_memory:
        given = [cotangent if cotangent is None else _resolved(cotangent.detach()) for cotangent in given]
    for target, state in run.state.items():
        given[run.part.outputs.index(target)] = torch.stack(state) if target.role is Role.LAYER else state[0].clone()
    checks_items = run.part.has_items and lists.has_absent_rows()
    arguments = Given(operands, list(saved[ctx.count :]), given, checks_items)
    gradients = run.runner.backward(arguments, run.length)
    if torch.is_anomaly_enabled() and anomaly.is_on():
        found = [value for value, is_needed in zip(gradients.values, needed) if is_needed]
        anomaly.check_backward(run.part, run.runner.symbols, all_operands, given, found, run.first_trip)
    for target, state in run.state.items():
        if (new := gradients.values[ctx.count - len(run.part.inputs) + run.part.inputs.index(target)]) is not None:
            for tensor, value in zip(state, new.unbind() if target.role is Role.LAYER else [new]):
                tensor.copy_(value)
    if (session := current_session()) is not None:
        for gradient in [gradient for gradient in gradients.values if gradient is not None]:
            session.marks.stop(gradient)
    return absence.delivered(ctx, gradients, needed, ctx.hooks, run.part.items)


def _detached(runner: Runner, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return tensors if runner.reads_memory else [tensor if tensor is None else tensor.detach() for tensor in tensors]


def _resolved(cotangent: Tensor) -> Tensor:
    """Compiled code may be handed a negative or conjugate view, and read its memory. An operator's call resolves it."""
    is_compiled = _compat.is_compiling() and tracer.current() is None and cotangent.device.type != "xla"
    return copies.opaque(cotangent, -1) if is_compiled else cotangent


def _snapshot(tensor: Tensor, position: int, given: Input | None) -> Tensor:
    """Backward must not see a later write to state. In a trace a copy costs nothing."""
    if tracer.current() is not None:
        return tensor.clone()
    if _compat.is_compiling() and not (tensor.requires_grad and tensor.is_leaf):
        # `torch.compile` would save the input in the place of a plain copy, and then overwrite it.
        return copies.opaque(tensor.detach(), position)
    if given is not None and given.is_written:  # `bind` has copied it.
        return tensor
    if given is not None and given.is_written_later:
        return tensor.clone()
    return tensor.clone() if may_be_written(tensor, None if given is None else given.role) else tensor


def _for_higher_orders(
    operands: Sequence[Tensor], kept: Optionals, given: Sequence[Input | None]
) -> dict[int, tuple[Tensor, int]]:
    """The operands that only `create_graph` needs, with the versions that autograd would always check."""
    others = {}
    for position, (tensor, snapshot, source) in enumerate(zip(operands, kept, given)):
        if snapshot is None and not tensor.requires_grad:
            is_start = source is not None and source.role in (Role.CARRY, Role.REBOUND) and not source.is_written
            tensor = tensor.clone() if is_start else _snapshot(tensor, position, source)
        if snapshot is None or (tensor.requires_grad and snapshot is not tensor):
            others[position] = tensor, _compat.version(tensor)
    return others


def _unchanged(run: _Run, tensor: Tensor, version: int) -> Tensor:
    if _compat.version(tensor) != version:
        fail(
            GradientError,
            "A tensor that went into this loop or branch has been written in place since, and `create_graph=True` "
            "runs it again.\nPass the loop a `.clone()` of that tensor.",
            run.line,
        )
    return tensor
