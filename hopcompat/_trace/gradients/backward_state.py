"""State that a body's backward writes, as an observer of gradients does.

Such a tensor has no gradient, so its place among the cotangents is free. Backward takes the tensor's value there, hands
it from trip to trip, and returns the last value in the place of a gradient.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node as AutogradNode

from hopcompat import _compat
from hopcompat._compat import autograd
from hopcompat._errors import GradientError, Peel, fail
from hopcompat._ir.cotangents import written
from hopcompat._state.snapshot import Snapshot
from hopcompat._trace import side_effects
from hopcompat._trace.gradients import backward
from hopcompat._trace.session import Session
from hopcompat._trace.variables import Role, Trace, Variable

_OUTSIDE = (Role.CAPTURED, Role.LAYER, Role.ROW)


class Writes:
    """Tells which of the user's tensors have been written since it last did."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._values: dict[Variable, Tensor] = {}
        self.take()

    def take(self) -> list[Variable]:
        before, stand_ins = self._values, {v: held for v, held in self._session.stand_ins.items() if v.role in _OUTSIDE}
        self._values = {variable: self._session.unwrap(held.tensor) for variable, held in stand_ins.items()}
        return [v for v, value in self._values.items() if value is not before.get(v, stand_ins[v].start)]


def check(state: Iterable[Variable]) -> None:
    for variable in state:
        if variable.role is Role.ROW or variable.requires_grad:
            fail(
                GradientError,
                f"The body's backward writes to `{variable.name}`, which is scanned or requires grad.\n"
                "Write to a buffer that the body closes over.",
            )


@contextlib.contextmanager
def refusing_python_effects(roots: Sequence[object], nodes: Sequence[AutogradNode]) -> Iterator[None]:
    """What a backward does to Python objects would happen once, while it is traced."""
    custom = [node for node in nodes if backward.is_user_s(node)]
    if not custom:
        yield
        return
    held = [value for node in custom for value in (autograd.function_of(node), *vars(node).values())]
    snapshot = Snapshot([*roots, *held])
    try:
        with snapshot.watching():
            yield
    finally:
        changes = [change for change in snapshot.restore() if not side_effects.is_memo(change)]
    if changes:
        fail(
            GradientError,
            f"The body's backward changes `{changes[0].name}` in Python. It is traced once, and does not run for each "
            "trip.\nKeep that in a tensor, and write it in place: `amax.copy_(torch.maximum(amax, new))`.",
        )


@contextlib.contextmanager
def carrying(
    session: Session, trace: Trace, state: Sequence[Variable], nodes: Sequence[AutogradNode]
) -> Iterator[None]:
    """The backward that is traced in here starts from given values of `state`. Its last values count as gradients."""
    for variable, held in list(session.stand_ins.items()):
        if variable.role in (Role.CHECK, Role.SEED):  # The first trace of backward may have moved these.
            value = session.recorder.laid_out_as(held.start, held.start)
            session.recorder.bind(value, trace.outputs.get(variable, held.node))
            _overwrite(session, held.tensor, _compat.FunctionalTensor.to_functional(value))
    tensors = {variable: session.stand_in(variable) for variable in state}
    for variable, tensor in tensors.items():
        trace.outputs.setdefault(variable, session.stand_ins[variable].node)
        start = session.stand_in(seed := Variable(Role.CARRY, "cotangent", variable.spec))
        trace.cotangents[variable] = session.stand_ins.pop(seed).node
        _overwrite(session, tensor, start)
    writes, latest = Writes(session), {variable: tensor.clone() for variable, tensor in tensors.items()}

    def after(node: AutogradNode, _: backward.Optionals, cotangents: backward.Optionals) -> None:
        for variable in [variable for variable in writes.take() if variable in tensors]:
            _check_first_trip(session, node)
            if backward.is_user_s(node):  # A nested loop or branch has done this itself.
                causes = [cotangent for cotangent in cotangents if cotangent is not None]
                _overwrite(session, tensors[variable], written(tensors[variable], latest[variable], *causes))
            latest[variable] = tensors[variable].clone()
        writes.take()

    with contextlib.ExitStack() as stack:
        for node in filter(autograd.is_custom, nodes):
            stack.callback(node.register_hook(lambda *given, node=node: after(node, *given)).remove)
        yield
    trace.gradients.update({variable: session.node(value) for variable, value in latest.items()})


def _overwrite(session: Session, tensor: Tensor, value: Tensor) -> None:
    with torch.no_grad(), _compat.preserve_version((tensor,)):
        tensor.copy_(value)
    if (node := session.node(tensor)).target is torch.ops.aten.copy.default:
        node.update_arg(0, node.args[1])  # The graph need not compute what was there.


def _check_first_trip(session: Session, writer: AutogradNode) -> None:
    """One graph serves all trips, but Python runs no backward for a call whose arguments do not require grad yet."""
    leaves = {id(getattr(node, "variable", None)) for node in backward.nodes_behind([writer])}
    sources = [variable for variable, held in session.stand_ins.items() if id(held.leaf) in leaves]
    late = [v for v in sources if isinstance(v.source, Tensor) and not session.scope.tracked(v.source).requires_grad]
    if late and (len(late) == len(sources) or not backward.is_user_s(writer)):
        fail(
            GradientError,
            f"The body's backward writes state only once `{late[0].name}` requires grad, which it does not at first.\n"
            "Start it with `.requires_grad_()`, or run the first trips before the loop.",
            peel=Peel.TRACED,
        )
