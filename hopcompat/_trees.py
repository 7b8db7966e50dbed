"""Pytrees in which every dataclass is a node, although the user has registered none."""

from __future__ import annotations

import dataclasses
import enum
import functools
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from hopcompat._compat import pytree

# A field that holds only these belongs to the structure.
_STATIC = (str, bytes, enum.Enum, torch.dtype, torch.device, type, types.FunctionType, torch.nn.Module)
# A dataclass, the names of the fields that are its children, and the other fields
_Context = tuple[type, tuple[str, ...], tuple[tuple[str, object], ...]]

_LEAVES = frozenset({Tensor, torch.nn.Parameter, type(None), bool, int, float})
_OTHER = "other"  # in the place of an outline


class _Fields:
    """Takes a dataclass's place while a tree is flattened. Unflattening gives the dataclass itself."""

    def __init__(self, instance: Any, is_leaf: Callable[[object], bool] | None) -> None:
        values = fields_of(instance)
        static = {name: value for name, value in values.items() if _is_static(value)}
        self.children = {name: _opened(value, is_leaf) for name, value in values.items() if name not in static}
        self.context: _Context = type(instance), tuple(self.children), tuple(static.items())


def fields_of(instance: Any) -> dict[str, object]:
    names = [field.name for field in dataclasses.fields(instance) if hasattr(instance, field.name)]
    return {**{name: getattr(instance, name) for name in names}, **getattr(instance, "__dict__", {})}


def _rebuilt(children: Iterable[object], context: _Context) -> object:
    kind, names, static = context
    instance: object = object.__new__(kind)  # `__post_init__` has had its turn.
    for name, value in (*zip(names, children), *static):
        object.__setattr__(instance, name, value)
    return instance


pytree.register_pytree_node(
    _Fields,
    lambda fields: (list(fields.children.values()), fields.context),
    _rebuilt,
    flatten_with_keys_fn=lambda fields: (
        [(pytree.GetAttrKey(name), child) for name, child in fields.children.items()],
        fields.context,
    ),
)


def _is_static(value: object) -> bool:
    leaves = pytree.tree_leaves(value)
    return len(leaves) > 0 and all([isinstance(leaf, _STATIC) for leaf in leaves])


def _is_dataclass(leaf: object) -> bool:
    if leaf is None or isinstance(leaf, (Tensor, int, float, *_STATIC)):
        return False
    return dataclasses.is_dataclass(leaf) and type(leaf) not in pytree.SUPPORTED_NODES


def _opened(tree: Any, is_leaf: Callable[[object], bool] | None = None) -> Any:
    def opens(leaf: object) -> bool:
        return _is_dataclass(leaf) and not (is_leaf is not None and is_leaf(leaf))

    if not any([opens(leaf) for leaf in pytree.tree_leaves(tree, is_leaf)]):
        return tree
    return pytree.tree_map(lambda leaf: _Fields(leaf, is_leaf) if opens(leaf) else leaf, tree, is_leaf=is_leaf)


def flatten(tree: Any, is_leaf: Callable[[object], bool] | None = None) -> tuple[list[Any], Any]:
    if is_leaf is None and not torch.compiler.is_dynamo_compiling():
        found: list[object] = []
        if (outline := _outline(tree, found)) is not _OTHER:
            return found, _structure(outline)
    leaves, structure = pytree.tree_flatten(tree, is_leaf)
    if any([_is_dataclass(leaf) for leaf in leaves]):
        return pytree.tree_flatten(_opened(tree, is_leaf), is_leaf)
    return leaves, structure


def _outline(tree: Any, found: list[object]) -> Hashable:
    """A key for the structure, if that is only tuples and lists. Pytrees would take a large part of a short call."""
    kind = type(tree)
    if kind in _LEAVES:
        found.append(tree)
        return None
    if kind is not tuple and kind is not list:
        return _OTHER
    parts = [_outline(part, found) for part in tree]
    return _OTHER if _OTHER in parts else (kind, *parts)


@functools.lru_cache(maxsize=1024)
def _structure(outline: Hashable) -> Any:
    """Equal structures are mostly one object, which a guard compares quickly."""

    def filled(part: Any) -> object:
        return part and part[0](map(filled, part[1:]))

    return pytree.tree_structure(filled(outline))


def unflatten(leaves: list[Any], structure: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling() and _is_flat(structure, len(leaves)):
        return pytree.SUPPORTED_NODES[structure.type].unflatten_fn(leaves, structure.context)
    return pytree.tree_unflatten(leaves, structure)


def _is_flat(structure: Any, leaves: int) -> bool:
    return bool(structure.num_children == structure.num_leaves == leaves == structure.num_nodes - 1)


def children(node: Any) -> list[Any] | None:
    """What a container holds directly. None for a leaf."""
    if _is_dataclass(node):
        return list(fields_of(node).values())
    return None if pytree.tree_is_leaf(node) else pytree.tree_leaves(node, lambda part: part is not node)


def containers(tree: Any) -> list[Any]:
    """Those in a tree, each before what it holds."""
    held = children(tree)
    return [] if held is None else [tree, *(inner for child in held for inner in containers(child))]


def leaves(tree: Any) -> list[Any]:
    return flatten(tree)[0]


def map_tensors(function: Callable[[Tensor], object], tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, function, _opened(tree))


def leaves_like(structure: Any, tree: Any, is_leaf: Callable[[object], bool] | None = None) -> list[Any] | None:
    """`tree`'s leaves in the order of `structure`, or None if it has another. A dict's order does not count."""
    found, actual = flatten(tree, is_leaf)
    if actual == structure:
        return found
    try:
        parts = structure.flatten_up_to(_opened(tree, is_leaf))
    except ValueError:
        return None
    return parts if len(parts) == len(found) and all([pytree.tree_is_leaf(part, is_leaf) for part in parts]) else None


def leaf_names(tree: Any, root: str) -> list[str]:
    return [root + pytree.keystr(path).replace("'", '"') for path, _ in pytree.tree_flatten_with_path(_opened(tree))[0]]
