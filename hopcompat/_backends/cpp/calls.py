"""A call into torch from the compiled code, for an operator or a dtype that has no rule."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from hopcompat._compat import distributed
from hopcompat._ir import host_calls
from hopcompat._ir.collectives import is_collective
from hopcompat._ir.evaluate import conformed
from hopcompat._ir.records import Size, Spec
from hopcompat._ir.sizes import Symbols, resolve, resolved


@dataclass(frozen=True, eq=False)
class TorchCall:
    """C++ passes the address of contiguous memory for each of `node.all_input_nodes`, and then for each result."""

    node: Node
    specs: list[Spec]
    results: list[int | None]  # their positions in what the operator returns, or None for all of it
    sizes: list[sympy.Symbol]  # the local ones that it needs, whose values follow the addresses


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
        self._specs = [resolved(sizes, like) for like in call.specs]
        self._arguments: Any = map_aggregate(
            (call.node.args, call.node.kwargs),
            lambda value: resolve(sizes, value) if isinstance(value, Size) else value,
        )
        self._addresses = ctypes.c_size_t * len(call.specs)
        # The memory lasts only for this call, and an operator of the user's may keep what it is given.
        self._copies = not str(call.node.target).startswith(("aten.", "prims."))
        self._is_host_call = host_calls.is_host_call(call.node.target)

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
        tensors = [_tensor_at(address, like) for address, like in zip(where, self._specs)]
        given = {node: tensor.clone() if self._copies else tensor for node, tensor in zip(self._inputs, tensors)}
        loaded: Any = map_aggregate(self._arguments, lambda value: given[value] if isinstance(value, Node) else value)
        return loaded[0], loaded[1], tensors[len(given) :]


def _tensor_at(address: int, like: Spec) -> Tensor:
    if not math.prod(like.shape):
        return like.empty()
    return torch.frombuffer((ctypes.c_char * like.nbytes).from_address(address), dtype=like.dtype).view(like.shape)
