"""A tangent that a body makes itself is no output of its graph, so it would be dropped without a word."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from hopcompat._compat import in_dual_level
from hopcompat._errors import GradientError, fail


def refuse_tangents(tensors: Iterable[tuple[str, Tensor]]) -> None:
    for name, tensor in tensors if in_dual_level() else ():
        if unpack_dual(tensor).tangent is not None:
            fail(
                GradientError,
                f"`{name}` leaves the body with a tangent that `make_dual` gave it there.\n"
                "Call `make_dual` before the loop, or return both parts of `unpack_dual`.",
            )
