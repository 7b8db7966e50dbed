"""What a body returns beside its carry: a pytree of tensors and Nones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hopcompat import _trees
from hopcompat._compat import pytree
from hopcompat._errors import CarryError, describe, fail
from hopcompat._trees import leaf_names, leaves_like

# Which leaves are tensors, and the tree around them
Layout = tuple[list[bool], Any]


_BARE: Layout = [True], None  # Pytrees take microseconds, which shows on a short loop.


def split(tree: Any) -> tuple[list[Tensor], Layout]:
    if isinstance(tree, Tensor):
        return [tree], _BARE
    leaves, structure = _trees.flatten(tree)
    return [leaf for leaf in leaves if leaf is not None], ([leaf is not None for leaf in leaves], structure)


def join(layout: Layout, tensors: Sequence[Tensor]) -> Any:
    if layout[1] is None:
        return tensors[0]
    rest = iter(tensors)
    return _trees.unflatten([next(rest) if present else None for present in layout[0]], layout[1])


def same_type(a: Any, b: Any, any_sizes: bool = False) -> bool:
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return a is b
    return a.dtype == b.dtype and a.device == b.device and (a.dim() == b.dim() if any_sizes else a.shape == b.shape)


def sketch(tree: Any) -> str:
    """A pytree with each leaf's type in its place."""
    leaves, structure = _trees.flatten(tree)
    if any([_is_custom(part) for part in _trees.flatten(tree, _is_custom)[0]]):
        return ", ".join([f"{name}: {describe(leaf)}" for name, leaf in zip(leaf_names(tree, ""), leaves)])
    return repr(pytree.tree_unflatten([describe(leaf) for leaf in leaves], structure)).replace("'", "")


def _is_custom(part: object) -> bool:
    """Whether it is a container that may take nothing but tensors."""
    return not isinstance(part, (tuple, list, dict)) and type(part) in pytree.SUPPORTED_NODES


def _stacks_with(a: Any, b: Any) -> bool:
    return same_type(a, b) or (
        isinstance(a, Tensor) and isinstance(b, Tensor) and (a.shape, a.device) == (b.shape, b.device)
    )


def conform(first: Any, other: Any, labels: tuple[str, str], any_dtype: bool = False, any_sizes: bool = False) -> Any:
    """`other` in the structure of `first`, whose types it must have. `labels` says where each comes from."""
    agree = _stacks_with if any_dtype else lambda a, b: same_type(a, b, any_sizes)
    expected, structure = _trees.flatten(first)
    leaves = leaves_like(structure, other)
    if leaves is not None and all([agree(a, b) for a, b in zip(expected, leaves)]):
        return pytree.tree_unflatten(leaves, structure)
    if leaves is None:
        rows = [("result", sketch(first), sketch(other))]
    else:
        triples = zip(leaf_names(first, "result"), expected, leaves)
        rows = [(name, describe(a), describe(b)) for name, a, b in triples if not agree(a, b)]
    listing = "".join([f"  `{name}`\n    {labels[0]}: {a}\n    {labels[1]}: {b}\n" for name, a, b in rows])
    fail(
        CarryError,
        f"{labels[0]} and {labels[1]} return different things.\n{listing}"
        "They must agree in structure, shape, dtype and device. Cast, pad or reshape one to match the other.",
    )
