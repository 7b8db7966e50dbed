"""Which objects belong to one layer alone. A body that reaches a layer a second way can tell it from the others."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from torch import Tensor, nn

from hopcompat._state.snapshot import Snapshot


class Reach:
    """Objects go by their ids. A layer that the stack holds twice has nothing to itself."""

    def __init__(self, layers: Sequence[object], arguments: object) -> None:
        self._closures = {key: Snapshot([root]) for key, root in {id(r): r for r in (*layers, arguments)}.items()}
        self._reached = {key: _reached(closure) for key, closure in self._closures.items()}
        self._counts = collections.Counter(key for root in (*layers, arguments) for key in self._reached[id(root)])

    def knows(self, key: int) -> bool:
        return self._counts[key] > 0

    def is_shared(self, key: int) -> bool:
        return self._counts[key] > 1

    def is_private(self, key: int, layers: Sequence[object]) -> bool:
        """Whether it is one of `layers` alone that leads to the object."""
        return not self.is_shared(key) and any(key in self._reached[id(layer)] for layer in layers)

    def private_tensors(self, layers: Sequence[object]) -> list[Tensor]:
        return [t for layer in layers for t in self._closures[id(layer)].tensors if not self.is_shared(id(t))]

    def separates(self, pairs: dict[int, object]) -> bool:
        """Whether nothing else leads to the parts in which two layers are not one and the same."""
        distinct = [(ours, id(theirs)) for ours, theirs in pairs.items() if ours != id(theirs)]
        return not any(self.is_shared(key) for pair in distinct for key in pair)


def _reached(closure: Snapshot) -> set[int]:
    attributes = [vars(value) for value in closure.objects if isinstance(value, nn.Module)]
    return {*closure.names, *closure.keys, *map(id, attributes)}
