"""Watches autograd while a body's backward is traced, to note what the pure graph of that backward would not show."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node as AutogradNode
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from hopcompat import _compat
from hopcompat._compat import autograd
from hopcompat._ir.cotangents import caused_by
from hopcompat._ir.tracer import map_tensors
from hopcompat._trace.session import Session, current_session

Optionals = tuple[Tensor | None, ...]

_differentiating: set[Session] = set()


def is_being_traced() -> bool:
    """Whether this thread is tracing a body's own backward, as opposed to a gradient that the body takes."""
    return current_session() in _differentiating


def is_user_s(node: AutogradNode) -> bool:
    """Whether it runs the backward of a `Function` that is not ours."""
    function = autograd.function_of(node)
    return function is not None and not function.__module__.startswith("hopcompat.")


def nodes_behind(roots: Iterable[AutogradNode | None]) -> list[AutogradNode]:
    pending, seen = list(roots), dict[AutogradNode, None]()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = None
            pending.extend(following for following, _ in node.next_functions)
    return list(seen)


@contextlib.contextmanager
def noting_causes(session: Session, nodes: Sequence[AutogradNode], cotangents: Iterable[Node]) -> Iterator[None]:
    """In here, each gradient that one of `nodes` gives depends on that node's cotangents in the graph too.

    It need not by its value: `round` has a gradient of zeros, and a custom backward may return anything.
    """
    causes = _Causes(session, cotangents)
    with contextlib.ExitStack() as stack:
        for node in nodes:
            if autograd.function_of(node) is None:
                stack.callback(node.register_hook(partial(causes.after, False)).remove)
            elif is_user_s(node):
                if "torch_xla" in sys.modules:
                    stack.enter_context(autograd.wrapped(node, partial(_with_stand_ins, session)))
                stack.callback(node.register_prehook(causes.before_custom).remove)
                stack.callback(node.register_hook(partial(causes.after, True)).remove)
        _differentiating.add(session)
        stack.callback(_differentiating.remove, session)
        yield


def _with_stand_ins(session: Session, backward: Callable[..., object], *cotangents: object) -> object:
    """No torch function mode is on in backward. torch_xla would then write a stand-in into the user's own tensor."""
    with _StandIns(session):
        return backward(*cotangents)


class _StandIns(TorchFunctionMode):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if not self._session.internal and current_session() is self._session:
            args, kwargs = map_tensors(self._lift, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _lift(self, tensor: Tensor) -> Tensor:
        return tensor if _compat.is_fake(tensor) else self._session.lift(tensor)


class _Causes:
    def __init__(self, session: Session, cotangents: Iterable[Node]) -> None:
        self._session, self._linear = session, set(cotangents)
        self._scanned = next(iter(reversed(session.recorder.graph.nodes)))

    def before_custom(self, cotangents: Optionals) -> Optionals:
        """A `Function` that gets one cotangent gets zeros for the others."""
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        return cotangents if len(given) < 2 else tuple(c if c is None else caused_by(c, *given) for c in cotangents)

    def after(self, is_custom: bool, gradients: Optionals, cotangents: Optionals) -> Optionals:
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        return tuple(
            gradient
            if gradient is None or (not is_custom and self._is_linear(gradient))
            else caused_by(gradient, *given)
            for gradient in gradients
        )

    def _is_linear(self, tensor: Tensor) -> bool:
        node = self._session.node(tensor)
        while self._scanned.next.op != "root":
            self._scanned = self._scanned.next
            if not self._linear.isdisjoint(self._scanned.all_input_nodes):
                self._linear.add(self._scanned)
        return node in self._linear
