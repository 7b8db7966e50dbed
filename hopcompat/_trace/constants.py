"""Decides a condition while tracing, if it depends only on small tensors that no trip changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from hopcompat import _compat
from hopcompat._compat.export import constant_value
from hopcompat._ir.evaluate import evaluate
from hopcompat._ir.passes import extract, reads
from hopcompat._ir.records import Size, inputs
from hopcompat._ir.simplify import is_pure
from hopcompat._state import footprint
from hopcompat._trace.session import Session
from hopcompat._trace.variables import Role, Variable

_MOST_CALLS = 32
_MOST_ELEMENTS = 4096


class NotConstant(BaseException):
    """The trace has gone on to write a tensor that it took for a constant."""


class _Computed(NamedTuple):
    """A value of a trace. Each operand is one of the trace around it, or the position of a real tensor."""

    graph: Graph
    operands: tuple[_Computed | int, ...]

    def value(self, tensors: Sequence[Tensor]) -> Tensor:
        operands = [tensors[part] if isinstance(part, int) else part.value(tensors) for part in self.operands]
        return evaluate(self.graph, operands, lambda record, operands: [])[0]

    @property
    def key(self) -> str:
        return f"{self.graph}{[part if isinstance(part, int) else part.key for part in self.operands]}"

    def truth(self, *tensors: Tensor) -> bool:
        with _compat.outer_modes_off(), _compat.disable_autocast():
            return bool(self.value(tensors))


def decided(session: Session, condition: Tensor) -> bool | None:
    """None if the condition may change. A kept program's guard computes it again, and asks for the same answer."""
    search = _Search()
    with session.bookkeeping():
        computed = search.computed(session, session.node(condition))
    if computed is None:
        return None
    answer = computed.truth(*search.tensors)
    for owner, variable in search.variables:
        owner.assumed.add(variable)
    for ran in footprint.active():
        ran.decisions.append(footprint.Decision(computed.truth, search.tensors, answer, computed.key))
    return answer


def _has_symbols(node: Node) -> bool:
    sizes = node.meta["spec"].shape if "spec" in node.meta else ()
    arguments = _compat.pytree.tree_leaves((node.args, node.kwargs), lambda leaf: isinstance(leaf, Size))
    return any(type(size) is not int for size in sizes) or any(isinstance(leaf, Size) for leaf in arguments)


class _Search:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.variables: list[tuple[Session, Variable]] = []

    def computed(self, session: Session, node: Node) -> _Computed | None:
        graph = session.recorder.graph
        given, read = inputs(graph), reads(graph, [node])
        arguments = [given[position] for position in sorted(read)]
        part = extract(graph, arguments, [node])
        calls = [call for call in part.nodes if call.op == "call_function"]
        if len(calls) > _MOST_CALLS or not all(map(is_pure, calls)) or any(map(_has_symbols, part.nodes)):
            return None
        variables = {held.node: variable for variable, held in session.stand_ins.items()}
        operands = [self._operand(session, variables.get(argument)) for argument in arguments]
        known = tuple(operand for operand in operands if operand is not None)
        return _Computed(part, known) if len(known) == len(operands) else None

    def _operand(self, session: Session, variable: Variable | None) -> _Computed | int | None:
        if variable is None or variable.role is not Role.CAPTURED:
            return None
        self.variables.append((session, variable))
        outer: Session | None = session
        while outer is not None and (outer := outer.scope.enclosing) is not None:
            if outer.owns(variable.source):
                node = outer.recorder.node(_compat.inner_fake(variable.source))
                return None if _compat.version(variable.source) else self.computed(outer, node)
            self.variables.append((outer, outer.scope.captured(variable.source)))
        tensor = constant_value(variable.source) if _compat.is_fake(variable.source) else variable.source
        if tensor is None or _compat.is_func_wrapper(tensor) or tensor.numel() > _MOST_ELEMENTS:
            return None
        self.tensors.append(tensor)
        return len(self.tensors) - 1
