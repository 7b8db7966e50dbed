"""Gathers the layers' tensors into one, and scatters them back.

Inductor would generate a kernel for each layer's copy, and compile time would grow with depth after all. So under
`torch.compile` each direction is one opaque call. An exported program gets stock operators.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hopcompat import _torch
from hopcompat._ir import tracer


def is_opaque(like: Tensor) -> bool:
    return _torch.is_compiling() and tracer.current() is None and like.device.type != "xla"


def gather(rows: Sequence[Tensor]) -> Tensor:
    return _operators()[0](list(rows)) if is_opaque(rows[0]) else torch.stack(list(rows))


def scatter(rows: Sequence[Tensor], stacked: Tensor) -> None:
    """The opaque form, for values that no gradient flows through."""
    _operators()[1](list(rows), stacked)


@cache
def _operators() -> tuple[Any, Any]:
    def copy(rows: list[Tensor], stacked: Tensor) -> None:
        _torch.copy_all([row.data for row in rows], stacked.unbind())

    stack = torch.library.custom_op(
        "hopcompat::gather_rows",
        lambda rows: torch.stack(rows).contiguous(),
        mutates_args=(),
        schema="(Tensor[] rows) -> Tensor",
    )
    stack.register_fake(lambda rows: rows[0].new_empty((len(rows), *rows[0].shape)))
    stack.register_autograd(lambda _, gradient: list(gradient.unbind()))
    unstack = torch.library.custom_op(
        "hopcompat::scatter_rows", copy, mutates_args=("rows",), schema="(Tensor(a!)[] rows, Tensor stacked) -> ()"
    )
    return stack, unstack
