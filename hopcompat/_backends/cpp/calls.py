"""A call into torch from the compiled code, for an operator or a dtype that has no rule."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from hopcompat._backends.cpp.dispatcher import Memory, description
from hopcompat._compat import distributed
from hopcompat._ir import host_calls
from hopcompat._ir.collectives import is_collective
from hopcompat._ir.evaluate import conformed
from hopcompat._ir.layouts import Order, dense_strides
from hopcompat._ir.records import Size, Spec
from hopcompat._ir.sizes import Symbols, resolve, resolved


@dataclass(frozen=True, eq=False)
class TorchCall:
    """C++ passes an address for each of `node.all_input_nodes`, laid out by `orders_of`, and then for each result."""

    node: Node
    specs: list[Spec]
    results: list[int | None]  # their positions in what the operator returns, or None for all of it
    sizes: list[sympy.Symbol]  # the local ones that it needs, whose values follow the addresses


def orders_of(node: Node) -> dict[Node, Order]:
    """How its kernel expects its tensors to lie in memory."""
    return dict(_expected(node))


def _expected(node: Any) -> Iterator[tuple[Node, Order]]:
    for key, noted in node.meta.get("orders", {}).items():
        value = node.args[key] if isinstance(key, int) else node.kwargs[key]
        pairs = zip(value, noted) if isinstance(noted, list) else [(value, noted)]
        yield from ((source, order) for source, order in pairs if order and isinstance(source, Node))


def bound(call: TorchCall, sizes: Symbols) -> Callable[[int, dict[BoundCall, Any]], None]:
    if not call.sizes:
        return BoundCall(call, sizes)
    words = ctypes.c_int64 * (len(call.specs) + len(call.sizes))

    @functools.lru_cache(maxsize=16)
    def at(*values: int) -> BoundCall:
        return BoundCall(call, sizes | dict(zip(call.sizes, values)))

    return lambda addresses, _: at(*words.from_address(addresses)[len(call.specs) :])(addresses, {})


class BoundCall:
    """A `TorchCall` at given sizes."""

    def __init__(self, call: TorchCall, sizes: Symbols) -> None:
        self._call, self._inputs = call, call.node.all_input_nodes
        orders, specs = orders_of(call.node), [resolved(sizes, like) for like in call.specs]
        noted = [*map(orders.get, self._inputs), *[None] * len(call.results)]
        self._memory = [
            Memory(position, like.dtype, like.shape, dense_strides(like.shape, order or tuple(range(len(like.shape)))))
            for position, (like, order) in enumerate(zip(specs, noted))
        ]
        self._arguments: Any = map_aggregate(
            (call.node.args, call.node.kwargs),
            lambda value: resolve(sizes, value) if isinstance(value, Size) else value,
        )
        self._addresses = ctypes.c_size_t * len(call.specs)
        # The memory lasts only for this call, and an operator of the user's may keep what it is given.
        self._copies = not str(call.node.target).startswith(("aten.", "prims."))
        self._is_host_call = host_calls.is_host_call(call.node.target)
        # A tensor that it is given twice may be expected in two orders.
        is_laid_out = len(set(_expected(call.node))) == len(orders)
        results = {at or 0: memory for at, memory in zip(call.results, self._memory[len(self._inputs) :])}
        given = dict(zip(self._inputs, self._memory))
        self.description = description(call.node.target, *self._arguments, given, results) if is_laid_out else None

    def __call__(self, addresses: int, kept: dict[BoundCall, Any]) -> None:
        """`kept` lasts for one run of the compiled code, in which most calls get the same memory each time."""
        where = self._addresses.from_address(addresses)[:]
        if self._is_host_call:
            self._deliver(where)
            return
        if self not in kept or kept[self][0] != where or self._copies:
            kept[self] = where, *self._bind(where)
        _, args, kwargs, targets = kept[self]
        node: Any = self._call.node
        args, kwargs = conformed(node, args, kwargs)
        result = node.target(*args, **kwargs)
        if is_collective(node):  # It is still being written.
            result = distributed.wait(result)
        for position, target in zip(self._call.results, targets):
            value = result if position is None else result[position]
            target.copy_(value.to_dense() if value.layout != torch.strided else value)

    def _deliver(self, where: Sequence[int]) -> None:
        """It skips torch's dispatcher, which takes longer than a short step does."""
        count = ctypes.c_int64.from_address(where[0]).value
        _, action, values = self._arguments[0]
        host_calls.deliver(count, action, self._bind(where)[0][2] if values else ())
        ctypes.c_int64.from_address(where[-1]).value = count + 1

    def _bind(self, where: Sequence[int]) -> tuple[Any, Any, list[Tensor]]:
        tensors = [_tensor_at(address, like) for address, like in zip(where, self._memory)]
        given = {node: tensor.clone() if self._copies else tensor for node, tensor in zip(self._inputs, tensors)}
        loaded: Any = map_aggregate(self._arguments, lambda value: given[value] if isinstance(value, Node) else value)
        return loaded[0], loaded[1], tensors[len(given) :]


def _tensor_at(address: int, like: Memory) -> Tensor:
    if not (count := math.prod(like.shape)):
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")
    memory = (ctypes.c_char * (count * like.dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=like.dtype).as_strided(like.shape, like.strides)
