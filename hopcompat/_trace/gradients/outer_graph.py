"""`torch.autograd.grad` in a body, through a graph that was built before the loop.

A stand-in has no history. So the gradient is taken up to the stand-ins, and then on through the graphs of the tensors
that they stand for. What those graphs have saved becomes an input like any closed-over tensor.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from hopcompat import _compat
from hopcompat._errors import GradientError, fail, user_line
from hopcompat._trace.gradients.subgraphs import Between
from hopcompat._trace.session import Session
from hopcompat._trace.variables import Role, Variable

_ADVICE = "Build that graph in the body, with `torch.func.vjp`."
# The tensors whose graphs a gradient could have gone through, and those that it was taken for
Reading = tuple[list[Tensor], list[Tensor]]

_thread = threading.local()


@contextlib.contextmanager
def noting() -> Iterator[list[Reading]]:
    """A kept program must look at these graphs again in each call. Those of nested bodies count too."""
    readings: list[Reading] = []
    outer = getattr(_thread, "readings", [])
    _thread.readings = readings
    try:
        yield readings
    finally:
        _thread.readings = outer
        outer += readings


class OuterGraphs(TorchFunctionMode):
    """It must see the user's tensors, before any mode swaps them."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._saved: set[Variable] = set()  # what only those graphs have read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad and any(map(self._is_outside, args[1])):
            return self._grad(*args, **kwargs)
        return func(*args, **(kwargs or {}))

    def _is_outside(self, value: object) -> bool:
        return isinstance(value, Tensor) and not self._session.owns(value)

    def _grad(self, outputs: Sequence[Any], inputs: Sequence[Any], **options: Any) -> tuple[Tensor | None, ...]:
        session, wanted = self._session, [*filter(self._is_outside, inputs)]
        for output in filter(self._is_outside, outputs):
            session.lift(output)
        known = set(session.stand_ins)
        roots = [
            v.source for v in session.stand_ins if v.role is Role.CAPTURED and v.requires_grad and v not in self._saved
        ]
        with _compat.disable_torch_function():
            graph = Between(roots, wanted)
            if not any(map(_compat.is_fake, wanted)):
                getattr(_thread, "readings", []).append((roots, wanted))
        if not graph.nodes:
            return torch.autograd.grad(outputs, inputs, **options)
        if graph.is_compiled:
            session.refuse(GradientError, f"The body takes a gradient through the result of compiled code.\n{_ADVICE}")
        lenient = {**options, "allow_unused": True, "materialize_grads": False}
        found = torch.autograd.grad(outputs, [*inputs, *roots], **lenient)
        further = dict(zip(map(id, wanted), _through(graph, found[len(inputs) :], options["is_grads_batched"])))
        self._saved |= {v for v in session.stand_ins.keys() - known if id(v.source) not in session.scope.names}
        if options["create_graph"] and torch.is_grad_enabled():
            sources = [tensor for tensor in (*roots, *found[len(inputs) :]) if tensor is not None]
            further = {key: g if g is None else _Final.apply(user_line(), g, *sources) for key, g in further.items()}
        return tuple(_total(value, near, further.get(id(value)), options) for value, near in zip(inputs, found))


def _through(graph: Between, cotangents: Sequence[Tensor | None], is_batched: bool) -> list[Tensor | None]:
    """For each wanted tensor, its gradient from the other roots."""
    found: list[Tensor | None] = []
    for end in graph.ends:
        starts = [(edge, c) for edge, c in zip(graph.starts, cotangents) if edge not in (None, end) and c is not None]
        if end is None or not starts:
            found.append(None)
            continue
        edges, seeds = [GradientEdge(*edge) for edge, _ in starts], [cotangent for _, cotangent in starts]
        options: Any = {"retain_graph": True, "allow_unused": True, "is_grads_batched": is_batched}
        found += torch.autograd.grad(edges, [GradientEdge(*end)], seeds, **options)
    return found


def _total(wanted: Tensor, near: Tensor | None, far: Tensor | None, options: dict[str, Any]) -> Tensor | None:
    if near is not None or far is not None:
        return far if near is None else near if far is None else near + far
    if not options["allow_unused"]:
        raise RuntimeError("One of the differentiated tensors is not used in the graph. Set `allow_unused=True`.")
    return torch.zeros_like(wanted) if options["materialize_grads"] else None


class _Final(torch.autograd.Function):
    """The value is right. Its derivative would have to lead into the earlier graph."""

    @staticmethod
    def forward(ctx: Any, line: str, gradient: Tensor, *sources: Tensor) -> Tensor:
        ctx.line = line
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        message = "A gradient that a body takes through a graph from before the loop has no derivative of its own."
        fail(GradientError, f"{message}\n{_ADVICE}", ctx.line)
