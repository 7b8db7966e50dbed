"""What goes round a loop, and how its type may change in the first trips."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from hopcompat import _trees
from hopcompat._call import Tree
from hopcompat._compat import pytree
from hopcompat._errors import FIXED_SIZES, GROWS, CarryError, Peel, describe, fail
from hopcompat._operators import values
from hopcompat._results import same_type, sketch
from hopcompat._trees import leaf_names, leaves_like

_STRUCTURE = "(structure)"


class Carry:
    """A tuple of pytrees. `roots` gives, when asked, the user's name for each.

    Each of its tensors may change its shape or dtype once. With `keeps_types`, only one that starts as a number may.
    """

    def __init__(
        self,
        parts: Sequence[Tree],
        device: torch.device,
        body: str,
        roots: Callable[[], list[str]],
        beside: Tree = None,
        keeps_types: bool = False,
    ) -> None:
        """`beside` holds the loop's other tensors."""
        self._device, self._body, self._roots, self._keeps_types = device, body, roots, keeps_types
        self._changed: tuple[str, ...] = ()
        self.initial = tuple(parts)
        self._leaves = self._as_given = list(self.initial)
        self._structure: Any = None  # not needed for bare tensors, unless the body returns something else
        self.flat = True
        for part in self.initial:
            self.flat = self.flat and isinstance(part, Tensor)
        if self.flat:
            self.tensors: list[Tensor] = list(self.initial)
            return
        self._leaves, self._structure = _trees.flatten(self.initial)
        self._as_given = self._leaves
        if not all([leaf is None or isinstance(leaf, Tensor) for leaf in self._leaves]):
            is_double = _are_doubles([*self._leaves, *_trees.leaves(beside)])
            self.initial = tuple([values.tensors_only(p, device, name, is_double) for p, name in zip(parts, roots())])
            self._leaves = _trees.leaves(self.initial)
        self.flat = all([isinstance(part, Tensor) for part in self.initial])
        self.tensors = [leaf for leaf in self._leaves if leaf is not None]

    @property
    def given(self) -> tuple[object, ...]:
        """All that a trace depends on."""
        return None if self.flat else self._structure, len(self._leaves), *self._leaves

    def names(self) -> list[str]:
        if torch.compiler.is_dynamo_compiling():
            return [f"carry {position}" for position in range(len(self.tensors))]
        return [name for name, leaf in zip(self._leaf_names(), self._leaves) if leaf is not None]

    def pack(self, tensors: Sequence[Tensor]) -> tuple[Tree, ...]:
        if self.flat:
            return tuple(tensors)
        rest = iter(tensors)
        return _trees.unflatten([None if leaf is None else next(rest) for leaf in self._leaves], self._structure)

    def conformed(self, parts: tuple[Tree, ...]) -> tuple[Tree, ...]:
        """`parts`, in this carry's containers."""
        return self.pack(self.unpack(parts))

    def unpack(self, parts: tuple[Tree, ...]) -> list[Tensor]:
        """The tensors of what a trip returned, which must have this carry's types."""
        leaves = self._leaves_of(parts)
        if leaves is None or not self._keeps(leaves, _sizes_may_vary()):
            self._refuse(parts, None if self._forbidden(parts) else Peel.TRACED)
        return [leaf for leaf in leaves if leaf is not None]

    def returned(self, parts: tuple[Tree, ...]) -> tuple[Tree, ...]:
        """What a trip returned, of any types, with tensors for its numbers."""
        leaves = self._leaves_of(parts)
        parts = parts if leaves is None else pytree.tree_unflatten(leaves, self._tree())
        if all([leaf is None or isinstance(leaf, Tensor) for leaf in leaves or _trees.leaves(parts)]):
            return parts
        return tuple([values.tensors_only(part, self._device, name) for part, name in zip(parts, self._roots())])

    def following(self, parts: tuple[Tree, ...]) -> Carry:
        """The carry for the trip after the one that returned `parts`."""
        if self._keeps(self._leaves_of(parts), any_sizes=True):
            changes = []
        elif self._forbidden(parts):
            self._refuse(parts, None)
        else:
            changes = [name for name, old, _, _ in self._changes(parts) if old is not None]
        other = Carry(self.returned(parts), self._device, self._body, self._roots, None, self._keeps_types)
        other._changed = (*self._changed, *changes)
        if len(other._as_given) == len(self._as_given):
            other._as_given = self._as_given
        return other

    def is_widened_by(self, parts: tuple[Tree, ...]) -> bool:
        pairs = zip(self._leaves, self._leaves_of(parts) or (), self._as_given)
        return any(
            [
                isinstance(given, Tensor) and isinstance(new, Tensor) and is_widened(old, new)
                for old, new, given in pairs
            ]
        )

    def _keeps(self, leaves: list[Any] | None, any_sizes: bool = False) -> bool:
        return leaves is not None and all([same_type(old, new, any_sizes) for old, new in zip(self._leaves, leaves)])

    def _tree(self) -> Any:
        return pytree.tree_structure(self.initial) if self._structure is None else self._structure

    def _leaves_of(self, parts: tuple[Tree, ...]) -> list[Any] | None:
        leaves = leaves_like(self._tree(), parts)
        return None if leaves is None else [values.like(old, new) for old, new in zip(self._leaves, leaves)]

    def _leaf_names(self) -> list[str]:
        return [name for part, root in zip(self.initial, self._roots()) for name in leaf_names(part, root)]

    def _changes(self, parts: tuple[Tree, ...]) -> list[tuple[str, object, object, object]]:
        """Each with its name, the old and the new leaf, and the leaf that the loop was given."""
        leaves = self._leaves_of(parts)
        if leaves is None:
            # A None that gives way to a tree changes no tensor.
            tensors = set(self.names())
            grown = {name for part, root in zip(parts, self._roots()) for name in leaf_names(part, root)}
            return [(_STRUCTURE, None if tensors <= grown and len(tensors) < len(self._leaves) else self, None, None)]
        rows = zip(self._leaf_names(), self._leaves, leaves, self._as_given)
        return [row for row in rows if not same_type(row[1], row[2])]

    def _forbidden(self, parts: tuple[Tree, ...]) -> bool:
        if torch.compiler.is_dynamo_compiling() or len(parts) != len(self.initial):
            return True
        return any([self._forbids(*change) for change in self._changes(parts)])

    def _forbids(self, name: str, old: object, new: object, given: object) -> bool:
        if old is not None and name in self._changed:
            return True
        if not isinstance(old, Tensor) or not isinstance(new, Tensor):
            return self._keeps_types
        if same_type(old, new, any_sizes=True) and not is_widened(old, new):
            return False
        if not values.is_number(given):
            return self._keeps_types or old.device != new.device
        # The first trip has computed with too few digits.
        return values.is_rounded(given) and not _are_doubles([old]) and _are_doubles([new])

    def _refuse(self, parts: tuple[Tree, ...], peel: Peel | None) -> NoReturn:
        if self._leaves_of(parts) is not None:
            fail(CarryError, "\n".join([self._problem(*row[:3]) for row in self._changes(parts)]), None, peel)
        one = len(self.initial) == 1 == len(parts)
        before, after = (sketch(tree[0] if one else tree) for tree in (self.initial, parts))
        fail(
            CarryError,
            f"{self._body} changed the structure of the carry `{', '.join(self._roots())}`.\n"
            f"  before: {before}\n  after:  {after}\nReturn the same containers, with the same keys and lengths.",
            peel=peel,
        )

    def _problem(self, name: str, old: object, new: object) -> str:
        if not isinstance(old, Tensor) or not isinstance(new, Tensor):
            fix = "Start it as a tensor, and return a tensor of the same type."
        elif old.dim() != new.dim():
            fix = "Give it back with the dimensions that it had, or start it with those that it gets."
        elif is_widened(old, new) and name not in self._changed:
            fix = (
                f"Broadcasting widens it: start it at its full size, `{name}.expand({', '.join(map(str, new.shape))})`."
            )
        elif old.shape != new.shape:
            fix = f"{FIXED_SIZES} {GROWS}"
        elif old.dtype != new.dtype:
            fix = f"Cast it back in the body, `{name}.to({old.dtype})`, or start it as {new.dtype}."
        else:
            fix = f"Move it back in the body, `{name}.to('{old.device}')`, or start it on {new.device}."
        return (
            f"{self._body} changed the carry `{name}`{' again' if name in self._changed else ''}.\n"
            f"  before: {describe(old)}\n  after:  {describe(new)}\n"
            f"A carry keeps its dtype, its device and its number of dimensions. {fix}"
        )


def is_widened(old: Tensor, new: Tensor) -> bool:
    """Whether broadcasting may be what has made `new` of `old`."""
    return (
        old.dim() == new.dim()
        and old.shape != new.shape
        and all([before in (1, after) for before, after in zip(old.shape, new.shape)])
    )


def _sizes_may_vary() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False
    from hopcompat._trace.session import sizes_may_vary

    return sizes_may_vary()


def _are_doubles(leaves: list[object]) -> bool:
    """Whether there are tensors with fractions, and all of them have 64 bits for those."""
    dtypes = [t.dtype for t in leaves if isinstance(t, Tensor) and (t.is_floating_point() or t.is_complex())]
    return len(dtypes) > 0 and all([dtype in (torch.float64, torch.complex128) for dtype in dtypes])
