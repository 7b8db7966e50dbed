"""The order in memory that the Python loop's results have. Back ends give contiguous ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from hopcompat._ir.layouts import CHANNELS_LAST, Order, order_of, stacked_order
from hopcompat._trace.session import Session
from hopcompat._trace.variables import Output, Role, Trace


def noted(session: Session, values: Mapping[Output, Tensor]) -> dict[Output, tuple[Order, Order]]:
    """For each carry and result of a traced function, its order before and after."""
    found: dict[Output, tuple[Order, Order]] = {
        output: (order_of(value), order_of(value)) for output, value in values.items() if isinstance(output, int)
    }
    for variable, held in session.stand_ins.items():
        if variable.role in (Role.CARRY, Role.REBOUND):
            found[variable] = order_of(held.tensor), order_of(values.get(variable, held.tensor))
    return found


def orders(
    traces: Sequence[Trace], outputs: Sequence[Output], repeats: bool, fills_lists: bool
) -> tuple[Order | None, ...]:
    """The order of each of `outputs`, or None if it is contiguous or depends on the side or the number of trips."""
    changes = [pair for trace in traces for pair in trace.orders.values() if pair[0] != pair[1]]
    # A convolution turns a contiguous start into channels-last for good. Other changes may go round in a cycle.
    settles = all(_is_contiguous(before) and after in CHANNELS_LAST for before, after in changes)

    def order(output: Output, trace: Trace) -> Order | None:
        if output not in trace.orders:
            return None
        before, after = trace.orders[output]
        if repeats and isinstance(output, int):
            return _of_rows(after, fills_lists) if settles else None
        return after if (before == after or settles or not repeats) and not _is_contiguous(after) else None

    found = [{order(output, trace) for trace in traces} for output in outputs]
    return tuple(options.pop() if len(options) == 1 else None for options in found)


def _of_rows(y: Order, fills_lists: bool) -> Order | None:
    if not fills_lists:
        return stacked_order([y], 0)
    items = stacked_order([tuple(dim - 1 for dim in y if dim)], 0)
    return items and (0, *(dim + 1 for dim in items))


def _is_contiguous(order: Order) -> bool:
    return order == tuple(range(len(order)))
