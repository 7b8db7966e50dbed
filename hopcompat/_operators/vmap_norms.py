"""Norms in Python code that takes a gradient under torch's own `vmap`.

Torch's batching rules give a norm's weight a gradient whose own derivative is wrong. Applied as a product after the
norm, the weight gets a right one. `_transforms/norms.py` mends the same fault in a lowered body.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hopcompat._compat.transforms import in_vmap, inside_grad_levels

# For each norm, the position of its weight. The bias comes next.
_WEIGHTS: dict[object, int] = {
    **dict.fromkeys((F.layer_norm, torch.layer_norm), 2),
    **dict.fromkeys((F.batch_norm, F.instance_norm), 3),
    **dict.fromkeys((torch.batch_norm, torch.instance_norm), 1),
}


def mended() -> contextlib.AbstractContextManager[object]:
    """Only code inside a `torch.func.grad` or `vjp` pays for it."""
    return inside_grad_levels(_WeightsApart) if in_vmap() else contextlib.nullcontext()


class _WeightsApart(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (position := _WEIGHTS.get(func)) is None:
            return func(*args, **(kwargs or {}))
        args, kwargs = list(args), dict(kwargs or {})
        weight, bias = _taken(args, kwargs, position, "weight"), _taken(args, kwargs, position + 1, "bias")
        plain = result = func(*args, **kwargs)
        shape = [-1, *[1] * (plain.dim() - 2)] if func not in (F.layer_norm, torch.layer_norm) else None
        if weight is not None:
            result = result * (weight if shape is None else weight.reshape(shape))
        if bias is not None:
            result = result + (bias if shape is None else bias.reshape(shape))
        return result.to(plain.dtype)


def _taken(args: list[Any], kwargs: dict[str, Any], position: int, name: str) -> Tensor | None:
    """The argument, in whose place None is left."""
    if position < len(args):
        value, args[position] = args[position], None
    else:
        value, kwargs[name] = kwargs.get(name), None
    return value
