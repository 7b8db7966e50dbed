"""The places where torch's own layers read a tensor as a Python value, each kept in the graph another way.

A number is answered with a token, and the call that receives the token gets the tensor. A condition is answered with
what it nearly always is, and the graph asserts that it was.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hopcompat import _compat
from hopcompat._errors import TraceError, describe
from hopcompat._state import footprint
from hopcompat._trace.frames import caller, is_about_to_raise, is_asked_for_truth
from hopcompat._trace.numbers import Number
from hopcompat._trace.session import Session
from hopcompat._trace.variables import Role

_INT_TOKEN = -(2**31) + 7
_QUANTIZATION = "torch.ao.quantization"


def _is_token(value: Any) -> bool:
    return (isinstance(value, float) and math.isnan(value)) or (isinstance(value, int) and value == _INT_TOKEN)


def refuse_unused_token(session: Session) -> None:
    if session.escaped is not None:
        session.refuse(
            TraceError,
            "A BatchNorm subclass reads `float(num_batches_tracked)` for something other than the momentum of "
            "`F.batch_norm`.\nKeep the count a tensor: `self.num_batches_tracked.float()`.",
        )


class Escapes:
    def __init__(self, session: Session) -> None:
        self._session = session

    def handlers(self) -> dict[Any, Callable[..., Any]]:
        return {
            Tensor.__float__: self._float,
            Tensor.__int__: self._int,
            Tensor.__bool__: self._bool,
            Tensor.item: self._item,
            Tensor.__format__: lambda tensor, _: f"<{describe(tensor)}>",
            **dict.fromkeys((torch.equal, Tensor.equal), self._equal),
            **dict.fromkeys((torch.allclose, Tensor.allclose), self._allclose),
            **dict.fromkeys((torch.is_nonzero, Tensor.is_nonzero), self._truth),
            F.batch_norm: self._batch_norm,
            torch.batch_norm: self._raw_batch_norm,
            torch.tensor: self._tensor,
        }

    def _hold(self, tensor: Tensor) -> None:
        refuse_unused_token(self._session)
        self._session.escaped = tensor.clone()

    def _take(self) -> Tensor:
        tensor, self._session.escaped = self._session.escaped, None
        assert tensor is not None
        return tensor

    def _float(self, tensor: Tensor) -> float:
        frame = caller()
        layer = frame.f_locals.get("self")
        count = getattr(layer, "num_batches_tracked", None) if isinstance(layer, _compat.BatchNorm) else None
        if _in_qparams(frame) or (count is not None and self._session.lift(count) is tensor):
            self._hold(tensor)
            return math.nan
        return math.nan if is_about_to_raise() else float(tensor)

    def _int(self, tensor: Tensor) -> int:
        if not _in_qparams(caller()):
            return int(tensor)
        self._hold(tensor)
        return _INT_TOKEN

    def _tensor(self, data: Any, *args: Any, **kwargs: Any) -> Tensor:
        if self._session.escaped is not None and isinstance(data, list) and len(data) == 1 and _is_token(data[0]):
            return self._take().detach().reshape(1).to(device=kwargs.get("device"), dtype=kwargs.get("dtype"))
        return torch.tensor(data, *args, **kwargs)

    def _raw_batch_norm(self, input: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Tensor:
        if self._session.escaped is None:
            return torch.batch_norm(input, weight, bias, mean, var, *rest)
        return self._batch_norm(input, mean, var, weight, bias, *rest[:3])

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """With `momentum=None` the layer passes `1 / float(num_batches_tracked)`."""
        if self._session.escaped is None or not _is_token(momentum):
            return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
        count = self._take()
        batch = torch.zeros_like(running_mean), torch.ones_like(running_var)
        output = F.batch_norm(input, *batch, weight, bias, training, 1.0, eps)
        for running, value in zip((running_mean.data, running_var.data), batch):
            running.add_((value - running) / count)
        return output

    def _item(self, tensor: Tensor) -> Any:
        """A stand-in's `__bool__` calls `item`."""
        if tensor.numel() == 1 and not is_asked_for_truth() and is_about_to_raise():
            return Number(tensor.detach().reshape(()), describe(tensor))
        return self._bool(tensor) if tensor.dtype == torch.bool or is_asked_for_truth() else tensor.item()

    def _truth(self, tensor: Tensor) -> bool:
        if tensor.numel() != 1:
            raise RuntimeError(f"The truth of a tensor ({describe(tensor)}) is ambiguous. Use `.any()` or `.all()`.")
        answer = self._session.ask(tensor)
        return bool(tensor.item()) if answer is None else answer

    def _equal(self, input: Tensor, other: Tensor) -> bool:
        return input.shape == other.shape and self._truth((input == other).all())

    def _allclose(self, *args: Any, **kwargs: Any) -> bool:
        return self._truth(torch.isclose(*args, **kwargs).all())

    def _bool(self, tensor: Tensor) -> bool:
        frame = caller()
        if not frame.f_globals.get("__name__", "").startswith(_QUANTIZATION):
            return self._truth(tensor)
        module = frame.f_locals.get("self")
        if frame.f_code.co_name == "check_min_max_valid":
            # `min <= max` is asserted, and `min == inf` or `min > max` is tested, depending on the release.
            answer = self._last_operator(tensor) in ("le", "all")
            return self._assume(tensor, answer, "A quantization observer in the body has no valid range.")
        if frame.f_code.co_name == "forward" and hasattr(module, "fake_quant_enabled"):
            message = "A FakeQuantize in the body was switched on or off after it was traced."
            return self._assume(tensor, self._switch(tensor), message)
        if frame.f_code.co_name == "forward" and hasattr(module, "averaging_constant"):
            return self._start_average(module, frame.f_locals["x"])
        return self._truth(tensor)

    def _start_average(self, observer: Any, x: Tensor) -> bool:
        """A moving-average observer asks if this is its first batch. Started at that batch, it need not know."""
        low, high = self._session.lift(observer.min_val), self._session.lift(observer.max_val)
        first = (low == math.inf) & (high == -math.inf)
        low.copy_(torch.where(first, x.amin(), low))
        high.copy_(torch.where(first, x.amax(), high))
        return False

    def _last_operator(self, tensor: Tensor) -> str:
        target: Any = self._session.node(tensor).target
        return str(target.overloadpacket.__name__)

    def _switch(self, condition: Tensor) -> bool:
        """The value of `flag[0] == 1`. Export has only a fake flag, which counts as on."""
        node: Any = self._session.node(condition)
        while node.op != "placeholder":
            node = node.args[0]
        variable = next(variable for variable, held in self._session.stand_ins.items() if held.node is node)
        flag = variable.source[0] if variable.role is Role.LAYER else variable.source
        if _compat.is_fake(flag):
            return True
        for ran in footprint.active():
            ran.fetched.add(id(flag))
        with _compat.outer_modes_off():
            return bool(flag[0] == 1)

    def _assume(self, condition: Tensor, answer: bool, message: str) -> bool:
        _compat.assert_async(condition if answer else ~condition, message)
        return answer


def _in_qparams(frame: FrameType) -> bool:
    """An observer makes its scale and zero point 1-d with `torch.tensor([float(scale)])`."""
    return frame.f_code.co_name == "_calculate_qparams" and frame.f_globals["__name__"].startswith(_QUANTIZATION)
