"""Sees the body's Python-level calls to torch: swaps in stand-ins, and replaces the calls that would read a value."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hopcompat._errors import GradientError, Peel, StateError, TraceError, describe
from hopcompat._ir.strided import Window
from hopcompat._ir.tracer import map_tensors
from hopcompat._trace.rules import attention, cells, recurrent, searches, sparse
from hopcompat._trace.rules.escapes import Escapes
from hopcompat._trace.session import Session
from hopcompat._trace.variables import Role, Variable

_PROPERTIES: Any = Tensor
_ACCUMULATES = (
    "`.backward()` in a lowered body would add to `.grad` once, not once a trip.\n"
    "Take the gradient with `torch.func.grad` and carry it."
)


class Calls(TorchFunctionMode):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._offsets_read: set[Variable | None] = set()
        self._handlers: dict[Any, Callable[..., Any]] = {
            **Escapes(session).handlers(),
            Tensor.backward: lambda *_, **__: session.refuse(GradientError, _ACCUMULATES),
            torch.autograd.backward: lambda *_, **__: session.refuse(GradientError, _ACCUMULATES),
            Tensor.register_hook: self._register_hook,
            Tensor.register_post_accumulate_grad_hook: self._register_hook,
            Tensor.retain_grad: self._register_hook,
            Tensor.storage_offset: self._storage_offset,
            Tensor.nonzero: partial(searches.nonzero, session),
            torch.nonzero: partial(searches.nonzero, session),
            Tensor.numpy: self._leave_torch,
            Tensor.__array__: self._leave_torch,
            _PROPERTIES.grad.__get__: self._get_grad,
            _PROPERTIES.grad.__set__: self._set_grad,
            _PROPERTIES.data.__set__: self._set_data,
            F.embedding: partial(sparse.look_up, session, F.embedding),
            F.embedding_bag: partial(sparse.look_up, session, F.embedding_bag),
            attention.fused: attention.attention,
            **recurrent.handlers(session),
            **{solve: partial(_solve, solve) for solve in (torch.linalg.solve, torch.linalg.solve_ex)},
            torch.lstm_cell: cells.lstm_cell,
            torch.gru_cell: cells.gru_cell,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._session.recorder.paused:
            return func(*args, **(kwargs or {}))
        originals: dict[int, Tensor] = {}
        arguments: list[Tensor] = []

        def lift(tensor: Tensor) -> Tensor:
            stand_in = self._session.lift(tensor)
            if stand_in is not tensor:
                originals[id(stand_in)] = tensor
            arguments.append(stand_in)
            return stand_in

        args, kwargs = map_tensors(lift, args), map_tensors(lift, kwargs or {})
        history, name = self._session.history, getattr(func, "__name__", "")
        if name.startswith("as_strided") and name != "as_strided_scatter":
            self._note_window(*args, **kwargs)
        began = history.clock
        result = self._handlers.get(func, func)(*args, **kwargs)
        history.note_call(name, arguments, result, began)
        # `self.count += 1` assigns what `add_` returns, and that must be the user's own tensor.
        return originals.get(id(result), result)

    def _storage_offset(self, tensor: Tensor) -> int | torch.SymInt:
        self._offsets_read.add(self._session.owner_of(tensor))
        return tensor.storage_offset()

    def _note_window(self, input: Tensor, size: Any, stride: Any, storage_offset: Any = None, **_: Any) -> None:
        """A stand-in starts its memory. The tensor that it stands for may not, and a row's place changes each trip."""
        session = self._session
        if (variable := session.owner_of(input)) is None:
            owner = Window.of(input)
        else:
            owner = Window.of(session.stand_ins[variable].tensor)
            if storage_offset is not None and variable.is_offset and variable not in self._offsets_read:
                session.refuse(
                    TraceError,
                    f"`as_strided` counts its `storage_offset` from the start of the memory that `{variable.name}` is "
                    "a part of, which a lowered body does not have.\n"
                    "Leave it out, or count from the tensor's own: `x.storage_offset() + n`.",
                )
        offset = input.storage_offset() if storage_offset is None else storage_offset
        session.history.windows.append((owner, Window(size, stride, offset)))

    def _register_hook(self, tensor: Tensor, *_: Any) -> Any:
        variable = self._session.variable_of(tensor)
        self._session.refuse(
            GradientError,
            f"The body registers a gradient hook on {f'`{variable.name}`' if variable else 'a tensor'}. It would run "
            "once, while tracing, and not once a trip.\n"
            "Register hooks on parameters before the loop, or change the gradient with an `autograd.Function`.",
        )

    def _leave_torch(self, tensor: Tensor, *_: Any, **__: Any) -> Any:
        self._session.refuse(
            TraceError,
            f"The body turns a tensor ({describe(tensor)}) into a NumPy array, which a graph cannot hold.\n"
            "Use torch's operators, or return the tensor and convert it after the loop.",
        )

    def _get_grad(self, tensor: Tensor) -> Tensor | None:
        variable = self._session.variable_of(tensor)
        return variable.source.grad if variable and variable.role is Role.CAPTURED else tensor.grad

    def _set_grad(self, tensor: Tensor, value: Tensor | None) -> None:
        if variable := self._session.variable_of(tensor):
            self._session.refuse(
                StateError,
                f"The body assigns `{variable.name}.grad`, which cannot be carried.\n"
                "Take the gradient with `torch.func.grad` and carry it, or write it in place with `copy_`.",
            )
        tensor.grad = value

    def _set_data(self, tensor: Tensor, value: Tensor) -> None:
        variable = self._session.variable_of(tensor)
        name = variable.name if variable else "tensor"
        if variable is None or variable.role is not Role.CAPTURED or describe(value) != describe(tensor):
            self._session.refuse(
                StateError,
                f"The body assigns `{name}.data`.\n  before: {describe(tensor)}\n  after:  {describe(value)}\n"
                "That works for a closed-over tensor that keeps its type. Otherwise write `.data.copy_(...)`.",
                Peel.RUN if isinstance(tensor, torch.nn.Parameter) and variable is None else None,
            )
        # Views of the old data keep the old values, so the write goes to a copy.
        with torch.enable_grad():
            fresh = tensor.clone()
        fresh.data.copy_(value.detach())
        self._session.stand_ins[variable].tensor = fresh


def _solve(solve: Callable[..., Any], A: Tensor, *args: Any, **kwargs: Any) -> Any:
    """On 2.9 torch factors the transpose of a contiguous matrix, and its backward counts on that. No back end does."""
    return solve(A.mT.contiguous().mT if A.dim() > 1 else A, *args, **kwargs)
