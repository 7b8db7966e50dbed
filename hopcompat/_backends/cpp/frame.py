"""The values of one graph while its code is written, and which memory that code may overwrite."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from hopcompat import _compat
from hopcompat._backends.cpp.code import Code
from hopcompat._backends.cpp.dims import Shape
from hopcompat._backends.cpp.nests import store
from hopcompat._backends.cpp.schedule import order_for
from hopcompat._backends.cpp.values import Buffer, Value, View, disturbs, is_cheap, permuted, reads, try_reshaped
from hopcompat._ir.layouts import Order
from hopcompat._ir.records import spec

aten = torch.ops.aten

_PUT_BACK = {aten.select.int: aten.select_scatter.default, aten.slice.Tensor: aten.slice_scatter.default}


def _place(node: Node) -> str:
    arguments = _compat.bound_arguments(node.target, node.args, node.kwargs)
    return str([value for value in arguments.values() if not isinstance(value, Node)])


class Frame:
    """A buffer may be overwritten if this frame owns it and no value in `live` reads it."""

    def __init__(self, code: Code, owned: Iterable[View]) -> None:
        self.code = code
        self.live: dict[Node, Value] = {}  # what a later node reads
        self.owned: set[Buffer | None] = {view.buffer for view in owned}
        self.destinations: dict[Node, View] = {}  # where a value must end up, and nothing else is meanwhile
        self.bordered: dict[Node, View] = {}  # copies that the rolls of a value share

    def shape(self, node: Node) -> Shape:
        return self.code.dims.shape(spec(node))

    def new(self, dtype: torch.dtype, shape: Shape, order: Order | None = None) -> View:
        view = self.code.new(dtype, shape, order)
        self.owned.add(view.buffer)
        return view

    def order_for(self, shape: Shape, value: Value | None = None) -> Order:
        return order_for(self.code, shape, value)

    def new_for(self, value: Value, shape: Shape | None = None) -> View:
        """Memory in the order that suits `value`, with its shape or a padded one."""
        return self.new(value.dtype, shape or value.shape, self.order_for(value.shape, value))

    def room_for(self, node: Node, order: Order | None = None) -> View:
        """Memory for a node's value: contiguous, or in this order."""
        if order is not None and order != tuple(sorted(order)):
            return self.new(spec(node).dtype, self.shape(node), order)
        destination = self.destinations.get(node)
        if destination is not None and destination.is_contiguous:
            return destination
        return self.new(spec(node).dtype, self.shape(node))

    def copy(self, value: Value, target: View | None = None) -> View:
        target = target or self.new(value.dtype, value.shape)
        store(self.code, target, value)
        return target

    def in_memory(self, value: Value) -> View:
        return value if isinstance(value, View) and value.buffer is not None else self.copy(value)

    def cheap(self, value: Value) -> Value:
        """`value` in a form that may be read many times over."""
        return value if is_cheap(value) else self.copy(value, self.new_for(value))

    def cheap_view(self, value: Value) -> View:
        """`in_memory`, in any order."""
        return value if isinstance(value, View) and value.buffer is not None else self.copy(value, self.new_for(value))

    def contiguous(self, value: Value) -> View:
        return value if isinstance(value, View) and value.is_contiguous else self.copy(value)

    def in_order(self, value: Value, order: Order | None) -> View:
        """`value` in memory that it fills, in this order or else contiguous."""
        if order is None:
            return self.contiguous(value)
        is_so = isinstance(value, View) and permuted(value, order).is_contiguous
        return self.in_memory(value) if is_so else self.copy(value, self.new(value.dtype, value.shape, order))

    def reshaped(self, value: Value, shape: Shape) -> Value:
        result = try_reshaped(value, shape) or try_reshaped(self.copy(value), shape)
        assert result is not None
        return result

    def is_read(self, buffer: Buffer | None) -> bool:
        return any(reads(value, buffer) for value in self.live.values())

    def take(self, value: Value, others: list[Value], despite: Sequence[Node] = ()) -> View | None:
        """`value` as memory that may be overwritten, unless a copy of it costs less.

        What reads that memory, in `live` or in `others`, is replaced by a copy. The nodes in `despite` are not.
        """
        if not isinstance(value, View) or value.buffer not in self.owned or value.repeats_elements:
            return None
        nodes = [node for node, live in self.live.items() if node not in despite and reads(live, value.buffer)]
        positions = [i for i, other in enumerate(others) if reads(other, value.buffer)]
        readers = [self.live[node] for node in nodes] + [others[i] for i in positions]
        hint = self.code.dims.hint
        if readers and sum(hint(*reader.shape) for reader in readers) >= hint(*value.shape):
            return None
        for node in nodes:
            self.live[node] = self.copy(self.live[node])
        for i in positions:
            others[i] = self.copy(others[i])
        return value

    def written_back(self, update: Any) -> list[Node]:
        """The tensors that wait only for `update`, which changes a part of them, to be put back in its place.

        `cache[layer][i] = row` is traced so. To write the part where it lies gives the whole its next value early.
        """
        wholes: list[Node] = []
        part, new = update.args[0], update
        while len(new.users) == 1 and part.target in _PUT_BACK:
            (new,), whole = new.users, part.args[0]
            if new.target is not _PUT_BACK[part.target] or new.args[0] is not whole or _place(new) != _place(part):
                break
            if any(user > update and user is not new for user in whole.users):
                break
            wholes.append(part := whole)
        return wholes

    def move(self, targets: Sequence[View], values: Sequence[Value]) -> None:
        """Write all `values` as if at once. They may read the `targets`."""
        pending = [(target, value) for target, value in zip(targets, values, strict=True) if target != value]
        while pending:
            is_free = (
                not any(reads(value, target.buffer) for other, value in pending if other is not target)
                for target, _ in pending
            )
            target, value = pending.pop(next((i for i, free in enumerate(is_free) if free), 0))
            pending = [(other, self.copy(rest) if reads(rest, target.buffer) else rest) for other, rest in pending]
            store(self.code, target, self.copy(value) if disturbs(target, value) else value)
