"""Hands autograd None for the gradients that turn out to be absent, as if it had never come to those operands."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from hopcompat import _compat
from hopcompat._compat import autograd, transforms
from hopcompat._program import lists

Optionals = Sequence[Tensor | None]
Table = Callable[[], autograd.Hooks | None]  # a weak reference to a tensor's hooks


class Gradients(NamedTuple):
    """What a part's backward gives. A gradient that is absent for these data is zeros, and its flag is false."""

    values: Optionals
    flags: Tensor | None = None
    places: Mapping[int, int | slice] = {}  # for an operand, where its flag is, or those of its layers


def delivered(
    node: Node, gradients: Gradients, needed: Sequence[bool], hooks: Mapping[int, Table], items: Container[int] = ()
) -> list[Tensor | None]:
    """What `node` returns. It waits for the device once at most.

    `hooks` are those of its operands, and `items` has the positions of those whose rows are the items of a list.
    """
    values = [value if is_needed else None for value, is_needed in zip(gradients.values, needed)]
    if not _compat.runs_for_real() or _compat.in_func_transform():
        return values  # A graph has no None that depends on the data, and `torch.func` gives zeros for None.
    places = [(position, place) for position, place in gradients.places.items() if needed[position]]
    if places and gradients.flags is not None and can_be_read(gradients.flags):
        if gradients.flags.device.type == "xla":  # Reading one tensor would compute all that leads to it twice.
            sys.modules["torch_xla"].sync()
        flags = gradients.flags.tolist()
        for position, place in places:
            if not any(rows := flags[place] if isinstance(place, slice) else [flags[place]]):
                values[position] = None
            elif not all(rows) and position in items and (value := values[position]) is not None:
                values[position] = lists.without_rows(value, rows) if value.is_floating_point() else value
            elif not all(rows) and (stack := node.next_functions[position][0]) is not None:
                _drop_layers(stack, rows)
    if absent := [position for position, value in enumerate(values) if value is None and needed[position]]:
        following = node.next_functions
        _pass_over([following[i][0] for i in absent], [table for i in absent if i in hooks and (table := hooks[i]())])
    return values


def can_be_read(flags: Tensor) -> bool:
    is_captured = flags.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (is_captured or flags.is_meta or transforms.is_legacy_batched(flags) or _compat.is_func_wrapper(flags))


def _drop_layers(stack: Node, present: Sequence[bool]) -> None:
    """`stack` hands each layer its row of the gradient."""

    def drop(rows: Optionals, _: Optionals) -> Optionals:
        handle.remove()
        return tuple(row if is_present else None for row, is_present in zip(rows, present, strict=True))

    handle = stack.register_hook(autograd.outside_dynamo(drop))
    _pass_over([layer for (layer, _), is_present in zip(stack.next_functions, present) if not is_present], [])


def _pass_over(starts: Iterable[Node | None], tables: list[autograd.Hooks]) -> None:
    """The engine still visits these nodes and all behind them, which Python's backward may never have come to.

    Torch's own nodes pass None on. But a hook would be called with None, and a custom backward with zeros.
    """
    pending, seen = list(starts), set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        pending.extend([following for following, _ in node.next_functions])
        if autograd.is_custom(node):
            if _skip_if_unreached not in (notes := autograd.notes_on(node)):
                hook = autograd.outside_dynamo(partial(_skip_if_unreached, weakref.ref(node)))
                notes[_skip_if_unreached] = node.register_prehook(hook)
        elif isinstance(leaf := getattr(node, "variable", None), Tensor) and (table := autograd.hooks_of(leaf)):
            tables.append(table)
    for table in tables:
        _spare_from_none(table)


def _skip_if_unreached(node: Callable[[], Node | None], cotangents: Optionals) -> None:
    if (found := node()) is not None and all([cotangent is None for cotangent in cotangents]):
        autograd.skip_once(found)


def _spare_from_none(table: autograd.Hooks) -> None:
    """Until the running backward ends, these hooks are called only if there is a gradient."""
    plain = {
        key: hook
        for key, hook in table.items()
        if not autograd.is_torchs_hook(hook)
        and not isinstance(hook, autograd.OwnHook)
        and getattr(hook, "func", 0) is not _if_any
    }

    def restore() -> None:
        table.update({key: hook for key, hook in plain.items() if key in table})

    if plain:
        table.update({key: partial(_if_any, hook) for key, hook in plain.items()})
        autograd.after_backward(restore)


def _if_any(hook: autograd.Hook, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else hook(gradient)
