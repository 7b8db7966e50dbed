"""The gradient of a table that is looked up with `sparse=True`.

Graphs hold dense tensors. So the gradient goes to a collector, which has one more column than the table to count the
lookups of each row, and is made sparse after the loop. The count matters: an optimizer also moves a row whose gradient
is zero.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._trace.session import Session, current_session
from hopcompat._trace.variables import Role, Variable


def look_up(session: Session, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """`F.embedding` or `F.embedding_bag`."""
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    if given.get("sparse"):
        given["sparse"] = False
        if not session.marks.is_transformed and (collector := _collector_in(session, given["weight"])) is not None:
            given["weight"] = _Diverted.apply(given["weight"].detach(), collector, given["input"], given["padding_idx"])
    return function(**given)


def collector(table: Tensor) -> Tensor:
    """The operand for a variable of the role `COLLECTOR`."""
    if (enclosing := current_session()) is not None:
        found = _collector_in(enclosing, enclosing.lift(table))
        if found is not None:
            return found
    return _Collected.apply(table)


def _collector_in(session: Session, table: Tensor) -> Tensor | None:
    variable = session.variable_of(table)
    if variable is None or variable.role is not Role.CAPTURED or not variable.requires_grad:
        return None
    rows, columns = variable.spec.shape
    spec = variable.spec._replace(shape=(rows, columns + 1))
    new = Variable(Role.COLLECTOR, variable.name, spec, variable.source, requires_grad=True, is_leaf=True)
    return session.stand_in(session.scope.by_key.setdefault((Role.COLLECTOR, variable), new))


class _Diverted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, collector: Tensor, indices: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.padding = padding
        return table.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        indices, rows = ctx.saved_tensors[0].flatten().long(), gradient.shape[0]
        counted = torch.ones_like(indices) if ctx.padding is None else indices != ctx.padding % rows
        counts = gradient.new_zeros(rows).index_add(0, indices, counted.to(gradient.dtype))
        return None, torch.cat([gradient, counts.unsqueeze(1)], 1), None, None


class _Collected(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return table.new_zeros(()).expand(table.shape[0], table.shape[1] + 1)

    @staticmethod
    def backward(ctx: Any, collected: Tensor | None) -> Tensor | None:
        if collected is None:
            return None
        gradient = collected[:, :-1]
        if collected.device.type == "xla" or current_session() is not None:
            return gradient
        if _compat.is_tracing():
            message = "Under `torch.compile`, a table that a body looks up with `sparse=True` gets a dense gradient."
            warnings.warn(message, stacklevel=1)
            return gradient
        rows = collected[:, -1].nonzero().flatten()
        # On torch 2.11, `torch.sparse_coo_tensor` warns about its checks whatever it is passed.
        return torch.ops.aten.embedding_sparse_backward(gradient[rows], rows, gradient.shape[0], -1, False)
