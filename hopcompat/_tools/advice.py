"""What costs a compiled loop its time or its memory, and what to change. It is judged from the graphs alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from hopcompat._backends.cpp.values import ARITHMETIC
from hopcompat._ir.editing import results_of
from hopcompat._ir.host_calls import is_host_call
from hopcompat._ir.records import Loop, all_nodes, spec
from hopcompat._ir.sizes import example
from hopcompat._program.stage import Lowering
from hopcompat._tools.table import short

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default, aten.convolution.default)
# A product of this many multiplications takes as long as a hundred small calls from Python.
_LARGE_PRODUCT = 10**7
_MUCH_MEMORY = 2**28  # bytes


def advice(lowering: Lowering, torch_calls: Sequence[Node], saved_bytes: int) -> tuple[str, ...]:
    """`torch_calls` are those that the C++ would make."""
    if not isinstance(record := lowering.record, Loop):
        return ()
    found = [*map(_for_call, torch_calls), *_for_products(all_nodes(record))]
    if lowering.plan is not None and not record.xs:
        found.append(
            "Backward runs the trips of a while loop again from a few saved states. More `checkpoints` make that "
            "quicker, and a loop of known length needs none."
        )
    if saved_bytes > _MUCH_MEMORY and lowering.call.checkpoints is None:
        found.append(f"Backward keeps {saved_bytes >> 20:,} MiB. `scan(..., checkpoints=k)` keeps only `k` states.")
    return tuple(dict.fromkeys(found))


def _named(node: Node) -> str:
    return f"`{node.target}`" + (f" at {short(line)}" if (line := node.meta.get("line")) else "")


def _for_call(node: Node) -> str:
    if is_host_call(node.target):
        return "Each print, log line or step of a bar returns to Python. Make it on fewer trips, or after the loop."
    dtypes = {spec(tensor).dtype for tensor in (*node.all_input_nodes, *results_of(node))} - ARITHMETIC.keys()
    if torch.float16 in dtypes:
        return f"{_named(node)} is a call into torch, as all arithmetic in float16 is. Use float32 or bfloat16."
    return (
        f"{_named(node)} is a call into torch, and as slow as in Python. Move it out of the loop, or write it with "
        "arithmetic, reductions and indexing."
    )


def _for_products(nodes: Sequence[Node]) -> Iterator[str]:
    work = {node: _multiplications(node) for node in nodes if node.target in _PRODUCTS}
    if (total := sum(work.values())) >= _LARGE_PRODUCT:
        largest = max(work, key=work.__getitem__)
        yield (
            f"A trip makes {total / 1e6:,.0f} million multiplications in products, {work[largest] / total:.0%} of them "
            f"in {_named(largest)}. Torch is about as quick at those, so only more threads or smaller layers gain much."
        )


def _multiplications(node: Node) -> int:
    shapes = [[*map(example, spec(factor).shape)] for factor in node.args if isinstance(factor, Node)]
    results = math.prod(map(example, spec(node).shape))
    if node.target is not aten.convolution.default:
        return results * shapes[-2][-1]
    return (math.prod(shapes[0]) if node.args[6] else results) * math.prod(shapes[1][1:])
