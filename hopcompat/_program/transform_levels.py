"""Applies an operation to tensors that are batched, dual or tracked, by taking off one level at a time.

Each level, from the innermost, turns the operation into another, which is applied to what that level has wrapped.
Plain autograd and `forward_ad` are the last level.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from hopcompat import _compat
from hopcompat._compat import transforms
from hopcompat._compat.transforms import Level
from hopcompat._errors import TraceError, fail
from hopcompat._ir.records import Spec, is_inexact
from hopcompat._program import absence
from hopcompat._program.absence import Gradients
from hopcompat._program.transformed import Operation, Partial
from hopcompat._trace.session import current_session
from hopcompat._transforms.dependence import Flags

Optionals = list[Tensor | None]


def apply(operation: Operation, operands: Sequence[Tensor], is_below: bool = False) -> list[Tensor]:
    """`is_below` says that a level has been taken off."""
    if (session := current_session()) is not None:
        operands = [session.lift(operand) for operand in operands]
    operands = [transforms.without_dead_wrapper(operand) for operand in operands]
    level = transforms.innermost_level()
    if level is None:
        if any(map(transforms.is_legacy_batched, operands)):
            return _with_legacy_lanes(operation, operands)
    elif session is None and _compat.is_exporting():
        fail(TraceError, "Export cannot follow a `torch.func` transform into a loop.\nPut the transform inside a body.")
    elif level.kind == "Vmap":
        return _with_lanes(operation, operands, level)
    elif level.kind == "Functionalize":
        fail(
            TraceError,
            "The `torch.func` transform `functionalize` cannot take a lowered loop.\nUse `hopcompat.functionalize`.",
        )
    else:
        operands = [level.lift(operand) for operand in operands]
    return _differentiably(operation, operands, level, is_plain=level is None and not is_below)


def gradients(operation: Operation, wanted: Flags, operands: Sequence[Tensor], cotangents: Optionals) -> Gradients:
    """Backward, where forward saved nothing for it."""
    return _pulled(operation.backward(operands, wanted, _given(cotangents)), operands, cotangents)


def _given(tensors: Sequence[Tensor | None]) -> Flags:
    return tuple([tensor is not None for tensor in tensors])


def _spread(partial: Partial, operands: Sequence[Tensor], seeds: Optionals) -> Optionals:
    given = [*operands, *[seed for seed in seeds if seed is not None]]
    return partial.spread(apply(partial.operation, given) if any(partial.present) else [])


def _pulled(partial: Partial, operands: Sequence[Tensor], cotangents: Optionals) -> Gradients:
    results = _spread(partial, operands, cotangents)
    return Gradients(results[:-1], results[-1], partial.places) if partial.places else Gradients(results)


def _with_lanes(operation: Operation, operands: Sequence[Tensor], level: Level) -> list[Tensor]:
    tensors, dims = zip(*map(level.unbatch, operands))
    with level.left():
        if all([dim is None for dim in dims]):
            return apply(operation, tensors, is_below=True)
        batched, made = operation.vmap(operands, dims, level.lanes)
        results = apply(batched, tensors, is_below=True)
    return [*map(level.batch, results, made)]


def _with_legacy_lanes(operation: Operation, operands: Sequence[Tensor]) -> list[Tensor]:
    level, *others = {transforms.legacy_level(operand) for operand in operands if transforms.is_legacy_batched(operand)}
    if level is None or others:
        fail(TraceError, "`is_grads_batched` and `vectorize` do not nest around a lowered loop.\nUse `torch.vmap`.")
    tensors, dims = zip(*[transforms.legacy_unbatch(operand, level) for operand in operands])
    batched, made = operation.vmap(operands, dims, tensors[dims.index(0)].shape[0])
    results = apply(batched, tensors)
    return [transforms.legacy_batch(result, dim, level) for result, dim in zip(results, made)]


def _differentiably(
    operation: Operation, operands: Sequence[Tensor], level: Level | None, is_plain: bool
) -> list[Tensor]:
    values, tangents = _unpacked(operands)
    wanted = tuple([operand.requires_grad for operand in operands])
    is_tracked = torch.is_grad_enabled() and any(wanted) and any(operation.differentiable(wanted))
    pushed: list[Any] = []
    if any(_given(tangents)):
        if _compat.is_tracing() and _compat.fake_mode() is None:  # There torch's operators return fake tensors.
            fail(TraceError, "`torch.func.linearize` cannot trace a loop or a branch.\nUse `torch.func.jvp`.")
        pushed = _spread(operation.jvp(values, _given(tangents), with_values=not is_tracked), values, tangents)
        # Torch gives a tangent its value's strides by a call that XLA lacks under `vmap`.
        pushed = [t.contiguous() if t is not None and t.device.type == "xla" else t for t in pushed]
    if is_tracked:  # Backward must meet the operands' tangents again, so they stay on.
        # `torch.func` always passes `create_graph`. Plain autograd tracks a gradient that will be differentiated.
        may_save = not pushed and current_session() is None
        saves = may_save and (operation.saves or (is_plain and operation.can_save(operands, wanted)))
        return _tracked(_Call(operation, wanted, level, pushed, saves), operands)
    if not pushed:
        return _below(operation, operands, level)
    count = len(pushed) // 2
    return [v if t is None else forward_ad.make_dual(v, t) for v, t in zip(pushed[:count], pushed[count:])]


def _unpacked(operands: Sequence[Tensor]) -> tuple[list[Tensor], Optionals]:
    if not _compat.in_dual_level() or not transforms.forward_mode_is_on():
        return list(operands), []
    pairs = [forward_ad.unpack_dual(operand) if is_inexact(operand) else (operand, None) for operand in operands]
    return [o if t is None else v for o, (v, t) in zip(operands, pairs)], [tangent for _, tangent in pairs]


def _below(operation: Operation, operands: Sequence[Tensor], level: Level | None) -> list[Tensor]:
    """The results, as constants to this level."""
    if level is not None:
        unwrapped = [level.unwrap(operand) for operand in operands]
        with level.left():
            results = apply(operation, unwrapped, is_below=True)
        return [level.wrap(result) for result in results]
    if (session := current_session()) is not None:
        return session.marks.nested(lambda: operation.graph, operands, lambda: operation.run(operands))
    return operation.run([operand.detach() for operand in operands])


class _Call:
    def __init__(
        self, operation: Operation, wanted: Flags, level: Level | None, tangents: Optionals, saves: bool
    ) -> None:
        """`tangents` has one, or None, for each result. It is empty if no operand has any."""
        self.operation, self.wanted, self.level, self.tangents = operation, wanted, level, tangents
        self.count = len(operation.differentiable(wanted))  # of the results
        self.saves, self.forward_mode = saves, transforms.forward_mode_is_on()


def _tracked(call: _Call, operands: Sequence[Tensor]) -> list[Tensor]:
    def run() -> list[Tensor]:
        with transforms.one_level_functions():
            return list(_Tracked.apply(call, *operands)[: call.count])

    if call.level is None and (session := current_session()) is not None:
        return session.marks.nested(lambda: call.operation.graph, operands, run)
    return run()


class _Tracked(transforms.OneLevelFunction):
    """What it saves is among its results, so that backward can be differentiated."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *operands: Tensor) -> tuple[Tensor, ...]:
        operation = call.operation.saving(operands, call.wanted) if call.saves else call.operation
        with torch.enable_grad(), transforms.set_forward_mode(call.forward_mode):
            results = _below(operation, operands, call.level)
        flags = operation.differentiable(call.wanted)
        ctx.call = call
        ctx.save_for_backward(*operands, *results[call.count :])
        ctx.set_materialize_grads(False)
        for position, (result, tangent) in enumerate(zip(results, call.tangents)):
            if tangent is None and flags[position]:  # Torch takes no None for it.
                call.tangents[position] = Spec.of(result).zeros()
        triples = zip_longest(results, flags, call.tangents)
        ctx.mark_non_differentiable(*[result for result, flag, tangent in triples if not flag and tangent is None])
        return tuple(results)

    @staticmethod
    def jvp(ctx: Any, *_: Tensor | None) -> tuple[Tensor | None, ...]:
        tangents, ctx.call.tangents = ctx.call.tangents, []
        return tuple(tangents)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_compat.without_dynamo(_delivered, ctx, list(cotangents))


_compat.never_a_frame(_Tracked.backward)


def _delivered(ctx: Any, cotangents: Optionals) -> Optionals:
    return absence.delivered(ctx, _backward(ctx.call, ctx.saved_tensors, cotangents), ctx.needs_input_grad[1:], {})


def _backward(call: _Call, saved: Sequence[Tensor], cotangents: Optionals) -> Gradients:
    operation, wanted, operands = call.operation, call.wanted, saved[: len(call.wanted)]
    if not call.saves:
        return gradients(operation, wanted, operands, cotangents)
    if any(_given(cotangents[call.count :])):  # Backward was differentiated, and had read what forward saved.
        return gradients(operation.saving(operands, wanted), wanted, operands, cotangents)
    return _pulled(operation.resumed(operands, wanted, _given(cotangents[: call.count])), saved, cotangents)
