"""A record in an exported program, which torch runs, differentiates and compiles long after we have seen it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hopcompat import _compat
from hopcompat._backends import copies
from hopcompat._backends.copies import fresh
from hopcompat._backends.stock import as_floats, gradients
from hopcompat._backends.stock.operators import Operators, cond
from hopcompat._compat import export as export_compat
from hopcompat._compat.symbolic import new_symbols_forgotten
from hopcompat._context import switches
from hopcompat._errors import TraceError, fail
from hopcompat._ir import scans
from hopcompat._ir.records import Loop, Record, Size, Spec, all_nodes, outputs, result_specs, spec
from hopcompat._ir.sizes import resolve, resolved, symbols

aten = torch.ops.aten

# The positions of the statistics for which an operator refuses a tensor that requires grad
_STATISTICS = {
    aten._native_batch_norm_legit_functional.default: (3, 4),
    aten._native_batch_norm_legit_no_training.default: (3, 4),
    aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default: (1, 2),
    aten.fake_quantize_per_channel_affine_cachemask.default: (1, 2),
    aten._fused_moving_avg_obs_fq_helper_functional.default: (3, 4, 5, 6),
}

_for_onnx = ContextVar("for_onnx", default=False)


@contextlib.contextmanager
def for_onnx() -> Iterator[None]:
    """What is exported inside has no backward, and its scans must not be given an empty sequence."""
    token = _for_onnx.set(True)
    try:
        yield
    finally:
        _for_onnx.reset(token)


def is_for_onnx() -> bool:
    return _for_onnx.get()


def has_backward() -> bool:
    """Whether someone may call backward through the program that is being exported."""
    return not is_for_onnx() and not torch.onnx.is_in_onnx_export()


def _has_while_loops() -> bool:
    return switches.export is None or switches.export.while_loops


def run(record: Record, operands: Sequence[Tensor]) -> list[Tensor]:
    # An attribute or a global is still a real tensor, which `scan` cannot trace. A call makes it a constant.
    operands = [tensor if _compat.is_fake(tensor) else aten.alias(tensor) for tensor in operands]
    operators = Exported(symbols(record, operands))
    if not has_backward():
        return operators.run(record, operands)
    operands = [*map(copies.unfoldable, operands)]
    operators = replace(operators, counts=not _scan_survives_grad(operators, record, operands))
    results = operators.run(record, operands)
    redraws = operators.counts or export_compat.scan_backward_redraws()
    for position in gradients.misleading_results(record, operands, scans_redraw=redraws):
        results[position] = gradients.refusing_backward(results[position], operands)
    return results


def refusing_late_gradients(
    record: Record, operands: Sequence[Tensor], results: dict[int, Tensor]
) -> dict[int, Tensor]:
    """`results`, by their positions. Backward raises where it would fail an operand that had no grad at export."""
    if not results or not has_backward():
        return results
    lost = gradients.lost_operands(record, operands, results)
    return {position: gradients.refusing_backward(result, lost[position]) for position, result in results.items()}


@dataclass(frozen=True)
class Exported(Operators):
    counts: bool = False  # whether every scan becomes a `while_loop`

    def loop(self, loop: Loop, operands: Sequence[Tensor]) -> list[Tensor]:
        if has_backward() and as_floats.has_complex(loop):
            return as_floats.run_on_pairs(loop, operands, super().loop)
        return super().loop(loop, operands)

    def branch(self, graphs: Sequence[Graph], index: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        is_flag = [spec(node).dtype == torch.bool for node in outputs(graphs[0])]
        if not has_backward() or len(graphs) == 1 or all(is_flag) or not any(is_flag):
            return super().branch(graphs, index, operands)
        results = super().branch([*map(as_floats.without_booleans, graphs)], index, operands)
        return [result != 0 if flag else result for result, flag in zip(results, is_flag)]

    def while_loop(self, loop: Loop, operands: Sequence[Tensor]) -> list[Tensor]:
        """In AOTInductor the results of no trips are the inputs themselves, and it reuses both's memory (2.16)."""
        if not _has_while_loops():
            return self._as_scan(loop, operands)

        def repeat(*args: Any) -> Sequence[Tensor]:
            return Operators.while_loop(self.inside(args), loop, self.split(args)[0])

        def skip(*args: Any) -> Sequence[Tensor]:
            return [*map(fresh, args[: loop.carries])]

        args = (*operands, *self.sizes.values())
        return cond(operands[0].clone(), repeat, skip, args, [*map(Spec.of, operands[: loop.carries])])

    def _as_scan(self, loop: Loop, operands: Sequence[Tensor]) -> list[Tensor]:
        if loop.most_trips is None:
            fail(
                TraceError,
                "With `while_loops=False` each loop needs a bound on its trips, and this one has none.\n"
                "Write it as `for _ in range(limit)` with a `break`, or give `while_loop` its `max_steps`.",
            )
        steps = torch.arange(torch.sym_max(resolve(self.sizes, loop.most_trips), 2), device=operands[0].device)
        return self.scan(scans.skipping(loop), [*operands[: loop.carries], steps, *operands[loop.carries :]])

    def counted_scan(self, loop: Loop, operands: Sequence[Tensor]) -> list[Tensor]:
        if not _has_while_loops():
            fail(
                TraceError,
                "This loop needs torch's `while_loop`: the data decides its length, or an input requires grad.\n"
                "Loop over a tensor of fixed length, and detach the inputs. Or leave `while_loops=False` out.",
            )
        return super().counted_scan(loop, operands)

    def scan(self, loop: Loop, operands: Sequence[Tensor]) -> list[Tensor]:
        if self.counts:
            return self.counted_scan(loop, operands)
        if is_for_onnx() and not isinstance(operands[loop.carries].shape[0], int):
            return self._scan_unless_empty(loop, operands)
        if export_compat.scan_backward_cuts_carries():
            operands = [*self.first_carries(operands[: loop.carries], operands), *operands[loop.carries :]]
        return super().scan(loop, operands)

    def _scan_unless_empty(self, loop: Loop, operands: Sequence[Tensor]) -> list[Tensor]:
        """ONNX Runtime's `Scan` raises on a sequence without rows."""

        def repeat(*args: Any) -> Sequence[Tensor]:
            return Operators.scan(self.inside(args), loop, self.split(args)[0])

        def skip(*args: Any) -> Sequence[Tensor]:
            ys = [resolved(self.inside(args).sizes, like) for like in result_specs(loop, args)[loop.carries :]]
            return [*map(fresh, args[: loop.carries]), *(like.zeros() for like in ys)]

        # As a tensor, because export takes every dynamic size to be at least 2.
        has_rows = torch.scalar_tensor(operands[loop.carries].shape[0], dtype=torch.int64) > 0
        specs = [resolved(self.sizes, like) for like in result_specs(loop, operands)]
        return cond(has_rows, repeat, skip, (*operands, *self.sizes.values()), specs)

    def first_carries(self, carries: Sequence[Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
        return gradients.requiring_grad_with(carries, operands) if has_backward() else list(carries)

    def contiguous(self, xs: Tensor) -> Tensor:
        return xs if is_for_onnx() else fresh(xs)  # The program may be given other strides than the example has.

    def apply(self, node: Node, target: Any, args: Any, kwargs: Any) -> Any:
        if target is aten.add.Tensor and isinstance(start := node.args[1], Size) and not is_for_onnx():
            # AOTInductor may run a write before the `.item()` that says where to (2.13).
            offset, symbol = start.value.node.expr.as_coeff_Add()
            if symbol in self.values and args[0].dtype == torch.int64 and not kwargs:
                return args[0] + (self.values[symbol].to(args[0].device) + int(offset))
        if target in _STATISTICS:  # Every float that a stock loop carries or returns requires grad.
            args = [arg.detach() if i in _STATISTICS[target] else arg for i, arg in enumerate(args)]
        if target is aten.copy.default and has_backward():  # It has no derivative.
            return fresh(args[1].to(args[0].device, args[0].dtype).expand(args[0].shape))
        return target(*args, **kwargs)


def _scan_survives_grad(operators: Exported, record: Record, operands: Sequence[Tensor]) -> bool:
    """Whether the exported program could be called with grad enabled, if it held stock `scan`s.

    That operator traces its backward during the forward pass, and raises on an integer carry or on BatchNorm.
    """
    records = [record, *(node.meta["record"] for node in all_nodes(record) if "record" in node.meta)]
    if not any(isinstance(r, Loop) and r.xs for r in records) or not any(t.requires_grad for t in operands):
        return True
    if any(isinstance(r, Loop) and r.xs for r in records[1:]):
        return False  # An inner scan is not tried until the program runs.
    mode, specs = _compat.fake_mode(), [(Spec.of(tensor), tensor.requires_grad) for tensor in operands]
    with (
        _compat.outer_modes_off(),
        mode,
        new_symbols_forgotten(mode.shape_env),
        torch.enable_grad(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        try:
            operators.run(record, [like.zeros().requires_grad_(flag) for like, flag in specs])
        except Exception:
            return False
    return True
