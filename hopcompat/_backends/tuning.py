"""Reshapes a loop for Inductor. A small step spends its time around its kernels, so this gives it fewer of them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.passes import extract
from hopcompat._ir.records import Loop, Run, inputs, nested, outputs, spec
from hopcompat._ir.tracer import call_in_trace, trace_pure

aten = torch.ops.aten

# Up to this many multiplications, a product costs less in a fused kernel than in a call to BLAS.
_SMALL_PRODUCT = 2**15
# A step whose tensors are all this small costs little beside the loop's own work on each trip.
_SMALL_TENSOR = 2**12
# How many operators an unrolled trip may have. Compile time grows with it.
_TRIP_BUDGET = 32


def stored(tensor: Tensor) -> Tensor:
    """The same tensor, which Inductor now keeps in memory and does not inline. Not for a view: it loses its offset."""
    tensor = tensor.contiguous()
    return tensor.as_strided(tensor.shape, tensor.stride())


def tuned(loop: Loop, operands: Sequence[Tensor], run: Run) -> tuple[Loop, list[Tensor]]:
    """An equal loop and its operands."""
    specs = [spec(node) for node in loop.step.nodes if "spec" in node.meta]
    if any(not isinstance(size, int) for like in specs for size in like.shape):
        return loop, list(operands)
    unroll = _steps_per_trip(loop)
    if all(like.device.type == "cpu" for like in specs):

        def apply(node: Node, target: Any, args: Any, kwargs: Any) -> Any:
            if target in (aten.mm.default, aten.addmm.default) and not kwargs:
                return _product(target, args, node.args[-2:])
            if target is aten.tanh.default and args[0].dtype == torch.float32:
                return _tanh(args[0])
            return target(*args, **kwargs)

        def step(arguments: list[Tensor]) -> list[Tensor]:
            return evaluate(loop.step, arguments, call_in_trace, apply=apply)

        loop = dataclasses.replace(loop, step=trace_pure([step], [*map(spec, inputs(loop.step))])[0][0])
    # A while loop may make no trip, and must then compute nothing that could fail.
    return _hoisted(dataclasses.replace(loop, unroll=unroll), operands, run) if loop.xs else (loop, list(operands))


def _steps_per_trip(loop: Loop) -> int:
    calls = [node for node in loop.step.nodes if node.op == "call_function"]
    work = [node for node in calls if hasattr(node.target, "is_view") and not node.target.is_view]
    sizes = [math.prod(spec(node).shape) for node in calls if "spec" in node.meta]
    on_cpu = all(spec(node).device.type == "cpu" for node in inputs(loop.step))
    if loop.unroll > 1 or not on_cpu or max(sizes, default=0) > _SMALL_TENSOR or any(n.target is nested for n in calls):
        return loop.unroll
    return 2 ** int(math.log2(min(8, max(1, _TRIP_BUDGET // max(1, len(work))))))


def _product(target: Any, args: Any, sources: Any) -> Tensor:
    *bias, a, b = args
    if a.dtype not in (torch.float32, torch.float64) or not 0 < a.numel() * b.shape[1] <= _SMALL_PRODUCT:
        return target(*args)
    # Inductor would otherwise compute the factors again for each element. A constant's copy is hoisted.
    a, b = (stored(t) if _is_computed(source) else t.contiguous() for t, source in zip((a, b), sources))
    # Four terms at a time, so that the additions do not all wait for one another.
    ways = 4 if a.shape[1] % 4 == 0 else 1
    terms = [a[:, way::ways].unsqueeze(2) * b[way::ways] for way in range(ways)]
    product = (terms[0] if ways == 1 else (terms[0] + terms[1]) + (terms[2] + terms[3])).sum(1)
    return product + bias[0] if bias else product


def _is_computed(node: Any) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and node.target is not aten.clone.default


def _tanh(x: Tensor) -> Tensor:
    """The rational approximation that Eigen and XLA use, good to a few units in the last place. It inlines."""
    x = x.clamp(-7.90531110763549805, 7.90531110763549805)
    square = x * x
    above: Any = -2.76076847742355e-16
    for term in (2.00018790482477e-13, -8.60467152213735e-11, 5.12229709037114e-08, 1.48572235717979e-05):
        above = above * square + term
    above = (above * square + 6.37261928875436e-04) * square + 4.89352455891786e-03
    below = ((1.19825839466702e-06 * square + 1.18534705686654e-04) * square + 2.26843463243900e-03) * square
    return x * above / (below + 4.89352518554385e-03)


def _invariant(loop: Loop) -> dict[Node, None]:
    """The nodes that have the same value on every trip, in order."""
    found = dict.fromkeys(inputs(loop.step)[loop.carries + loop.xs :])
    for node in loop.step.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        sources = node.all_input_nodes
        is_pure = node.op == "call_function" and node.target is not nested and not is_random
        if is_pure and sources and all(source in found for source in sources):
            found[node] = None
    return found


def _hoisted(loop: Loop, operands: Sequence[Tensor], run: Run) -> tuple[Loop, list[Tensor]]:
    """Compute before the loop what does not change in it. A view is free, and stays."""
    invariant, arguments = _invariant(loop), inputs(loop.step)
    stays = {node for node in loop.step.nodes if node not in invariant}
    for node in reversed(invariant):
        if getattr(node.target, "is_view", False) and stays.intersection(node.users):
            stays.add(node)
    moved = [n for n in invariant if n.op != "placeholder" and n not in stays and stays.intersection(n.users)]
    if not moved:
        return loop, list(operands)
    values = evaluate(extract(loop.step, arguments, moved), operands, run)
    step = extract(loop.step, arguments + moved, outputs(loop.step))
    return dataclasses.replace(loop, step=step), [*operands, *values]
