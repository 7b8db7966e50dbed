"""Items of a list that differ in size. Each is a row of one padded tensor, with its size beside it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hopcompat import _compat, _trees
from hopcompat._compat import pytree
from hopcompat._compat.symbolic import assume, size_of
from hopcompat._ir import slices
from hopcompat._ir.records import Count
from hopcompat._state import local_sizes
from hopcompat._state.numbers import as_tensor
from hopcompat._trace.session import current_session

_CPU = torch.device("cpu")


@dataclass(eq=False)
class Ragged:
    """A tensor that is the first `size` slices of `padded`. Put together again as a pytree, it is that tensor."""

    padded: Any
    size: Any
    dim: int


def _rebuilt(children: Any, dim: int) -> Tensor | Ragged:
    padded, size = children
    if not isinstance(padded, Tensor):
        return Ragged(padded, size, dim)
    if (session := current_session()) is not None:
        return padded.narrow(dim, 0, session.size_of(size, most=padded.shape[dim]))
    assume((count := size.item()) >= 0, "A size is negative.")
    return slices.Part(dim, 0, count).of(padded) if _compat.is_tracing() else padded.narrow(dim, 0, count).contiguous()


pytree.register_pytree_node(
    Ragged,
    lambda ragged: ([ragged.padded, ragged.size], ragged.dim),
    _rebuilt,
    flatten_with_keys_fn=lambda r: ([(pytree.SequenceKey(0), r.padded), (pytree.SequenceKey(1), r.size)], r.dim),
)


def largest(size: Count) -> Count | None:
    """What a size that the running trace computes can be at most. None for any other, or if nothing bounds it."""
    session = current_session()
    own = [] if session is None else [local_sizes.expression(size) for size, _ in session.sizes]
    if isinstance(size, int) or local_sizes.used_by(size).isdisjoint(own):
        return None
    most = local_sizes.bound(size.node.shape_env, size.node.expr, upper=True)
    return None if most is None else size_of(size.node.shape_env, most)


def with_fixed_shapes(item: object) -> object:
    """`item`, with a `Ragged` for each tensor that has one size which varies."""
    session = current_session()
    if session is None or not session.sizes:
        return item

    def fixed(leaf: object) -> object:
        bounds = {dim: largest(size) for dim, size in enumerate(leaf.shape)} if isinstance(leaf, Tensor) else {}
        varying = [(dim, most) for dim, most in bounds.items() if most is not None]
        if not isinstance(leaf, Tensor) or len(varying) != 1:
            return leaf
        ((dim, most),) = varying
        return Ragged(slices.padded(leaf, dim, most), as_tensor(leaf.shape[dim], _CPU), dim)

    leaves, structure = _trees.flatten(item)
    new = [*map(fixed, leaves)]
    return item if all(a is b for a, b in zip(leaves, new)) else structure.unflatten(new)


def dim_of(structure: Any) -> int | None:
    """The dimension that varies, if this is the structure of one `Ragged`."""
    return structure.context if structure is not None and structure.type is Ragged else None
