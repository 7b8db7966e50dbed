"""Calls in a traced backward that say when a cotangent is absent, which is when autograd would have None.

Each returns its first argument, and leaves a node whose target is the function itself. `vjp/presence.py` reads those
nodes and takes them out, so no back end and no other transform sees one.

A list that a loop fills is one tensor with a row for each item, so its cotangent cannot be None for some items alone.
Their rows hold negative zeros instead: sums and copies keep those, and adding anything else to one overwrites it.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from hopcompat._ir import tracer

ABSENT_ROW = -0.0


def absent(zeros: Tensor) -> Tensor:
    """These zeros stand for None."""
    return _noted(absent, zeros)


def caused_by(value: Tensor, *cotangents: Tensor) -> Tensor:
    """`value` is present whenever one of `cotangents` is, whatever it was computed from."""
    return _noted(caused_by, value, *cotangents)


def written(new: Tensor, old: Tensor, *cotangents: Tensor) -> Tensor:
    """State is `new` if one of `cotangents` is present, since only then does the backward that writes it run."""
    return _noted(written, new, old, *cotangents)


def only_if(cotangent: Tensor, flag: Tensor) -> Tensor:
    """This cotangent is absent where the boolean `flag` is false, and is zeros then."""
    return _noted(only_if, cotangent, flag)


def of_item(cotangent: Tensor) -> Tensor:
    """This is the cotangent of a list's item, so it may be an `ABSENT_ROW`."""
    return _noted(of_item, cotangent)


def with_absent_rows(cotangent: Tensor) -> Tensor:
    """This is the cotangent of a list, and some of its rows may be an `ABSENT_ROW`."""
    return _noted(with_absent_rows, cotangent)


def has_cotangent(row: Tensor) -> Tensor:
    """Whether it is anything but an `ABSENT_ROW`."""
    return ((row != 0) | (row.reciprocal() > 0)).any()


NOTES = (absent, caused_by, written, only_if, of_item, with_absent_rows)


def _noted(note: Callable[..., Tensor], value: Tensor, *others: Tensor) -> Tensor:
    if (trace := tracer.current()) is None:
        return value
    arguments = tuple(trace.node(tensor) for tensor in (value, *others))
    node = trace.node(result := value.clone())
    node.target, node.args, node.kwargs = note, arguments, {}
    node.meta.pop("orders", None)
    return result
