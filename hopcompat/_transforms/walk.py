"""Every transform goes through a marked graph inside a trace, and has a rule for each kind of node."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from hopcompat import _compat
from hopcompat._ir import tracer
from hopcompat._ir.evaluate import ANY_STRIDES, conformed
from hopcompat._ir.marks import Rule, marked
from hopcompat._ir.records import Record, Size, inputs, nested, outputs, spec

aten = torch.ops.aten

V = TypeVar("V")
Operator = Callable[..., Any]


class Walk(Generic[V]):
    """A transform holds a `V` for each tensor. Each rule gives one, or None, for each of its node's results."""

    def call(self, node: Node, arguments: list[V]) -> Sequence[V | None]:
        """`arguments` are for `node.all_input_nodes`."""
        raise NotImplementedError

    def record(self, node: Node, record: Record, operands: list[V]) -> Sequence[V]:
        raise NotImplementedError

    def mark(self, rule: Rule, arguments: list[V]) -> Sequence[V]:
        raise NotImplementedError

    def __call__(self, graph: Graph, arguments: Sequence[V]) -> list[V]:
        """An output that is None stays so."""
        values: dict[Any, Any] = {None: None, **dict(zip(inputs(graph), arguments, strict=True))}
        for node in graph.nodes:
            if node.op != "call_function":
                continue
            if node.target is operator.getitem:
                values[node] = values[node.args[0]][node.args[1]]
            elif node.target in (aten.detach.default, aten.alias.default):
                values[node] = values[node.args[0]]
            elif node.target is nested:
                values[node] = self.record(node, node.meta["record"], [values[source] for source in node.args])
            elif node.target is marked:
                values[node] = self.mark(node.meta["rule"], [values[source] for source in node.args])
            else:
                results = self.call(node, [values[source] for source in node.all_input_nodes])
                values[node] = results[0] if "spec" in node.meta else results
        return [values[node] for node in outputs(graph)]


def called(node: Node, tensors: Sequence[Tensor], target: Operator | None = None) -> list[Tensor | None]:
    """The results of `node`'s operator, or of `target`, with `tensors` for `node.all_input_nodes`."""
    given = dict(zip(node.all_input_nodes, tensors, strict=True))

    def load(argument: Any) -> Any:
        if isinstance(argument, Node):
            return given[argument]
        return argument.value if isinstance(argument, Size) else argument

    args, kwargs = conformed(node, map_aggregate(node.args, load), map_aggregate(node.kwargs, load))
    own: Any = node.target
    results = (target or ANY_STRIDES.get(own, own))(*args, **kwargs)
    return [results] if isinstance(results, Tensor) else [r if isinstance(r, Tensor) else None for r in results]


def _copy(old: Tensor, new: Tensor, non_blocking: bool = False) -> Tensor:
    return new.to(old.device, old.dtype).expand(old.shape).clone()


def _evaluating_batch_norm(*args: Any) -> Any:
    return _compat.decomposition_table[aten._native_batch_norm_legit_functional.default](*args[:5], False, *args[5:])[
        :3
    ]


def _log_sigmoid_backward(gradient: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return gradient * (-x).sigmoid()


def _in_parts(scatter: Operator, base: Tensor, part: Tensor, *where: object) -> Tensor:
    return torch.complex(scatter(base.real, part.real, *where), scatter(base.imag, part.imag, *where))


# Torch has no derivative for these, and none for the scatters of complex numbers.
_SCATTERS = (aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default)
_SPELLED_OUT: dict[object, Operator] = {
    aten.copy.default: _copy,
    aten._native_batch_norm_legit_no_training.default: _evaluating_batch_norm,
    aten.log_sigmoid_backward.default: _log_sigmoid_backward,  # with respect to its buffer
}
# Its formulas for these are right only up to the second order.
_NORMS = (
    *(aten._native_batch_norm_legit.no_stats, aten._native_batch_norm_legit_functional.default),
    *(aten.native_layer_norm.default, aten.native_group_norm.default),
)


def transformable(node: Node) -> Operator | None:
    """What to call under one of torch's transforms in the place of `node`'s operator, if anything."""
    if node.target in _SCATTERS and spec(node).dtype.is_complex:
        return partial(_in_parts, node.target)
    return _compat.decomposition_table[node.target] if node.target in _NORMS else _SPELLED_OUT.get(node.target)


class _WithoutChecks(_compat.TorchDispatchMode):
    """Derivatives of a matrix's inverse check again that it has one."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if func is aten._linalg_check_errors.default else func(*args, **(kwargs or {}))


class Functional:
    """Torch's own rules may write in place. In here, that becomes pure calls of the running trace."""

    def __init__(self) -> None:
        current = tracer.current()
        assert current is not None
        self._lift, self._mode = current.lift, _compat.FunctionalTensorMode()

    @contextlib.contextmanager
    def of(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Yields what stands for `tensors`. Results leave through `plain`."""
        lifted = [self._lift(tensor) for tensor in tensors]
        with (
            _compat.disable_torch_function(),
            _compat.enable_python_dispatcher(),
            torch.autograd.set_multithreading_enabled(False),
            self._mode,
            _WithoutChecks(),
        ):
            yield [_compat.FunctionalTensor.to_functional(tensor) for tensor in lifted]


def plain(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if tensor is None else _compat.FunctionalTensor.from_functional(tensor) for tensor in tensors]
