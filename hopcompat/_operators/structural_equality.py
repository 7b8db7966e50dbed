"""Whether two layers hold the same, and which part of one stands for which of the other."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hopcompat import _compat
from hopcompat._errors import describe
from hopcompat._state.paths import MISSING, Kind, Path, children, field, show, state_of

PLAIN = (type(None), bool, int, float, str)
# Of what every module has, only the mode and the hooks of a call change what it computes.
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | _compat.MODULE_CACHES


def attributes(module: nn.Module) -> dict[str, Any]:
    held = vars(module)
    found = {key: held[key] for key in held if key not in _BOOKKEEPING}
    for table in _compat.MODULE_TABLES:
        found.update(held[table])
    return found


def members(value: object) -> dict[Any, Any]:
    """What an object holds, by the step of a path that leads to each."""
    if isinstance(value, nn.Module):
        return attributes(value)
    found: dict[Any, Any] = {}
    for kind, held, _, key in children(value):
        if kind is Kind.ATTRIBUTES:
            found.update(held)
        elif kind is Kind.ITEMS or kind is Kind.ELEMENTS:
            found.update({(k,): item for k, item in (held.items() if kind is Kind.ITEMS else enumerate(held))})
        elif kind is Kind.CELL:
            found[key] = field(held, "cell_contents")
        elif kind is Kind.PART or kind is Kind.FIELD:
            found[key] = held
    return found


class Difference(NamedTuple):
    path: Path
    ours: object
    theirs: object

    def __str__(self) -> str:
        return f"`layer{show(self.path)}` is {_brief(self.ours)} in one and {_brief(self.theirs)} in the other"


def _same_type(a: Tensor, b: Tensor) -> bool:
    return describe(a) == describe(b)


class Comparison:
    def __init__(
        self,
        matters: Callable[[nn.Module, str], bool] = lambda module, name: True,
        stands_for: Callable[[Tensor, Tensor], bool] = _same_type,
    ) -> None:
        """`matters` is asked of each attribute of our modules, and `stands_for` of our tensor and theirs."""
        self._matters, self._stands_for = matters, stands_for
        self.pairs: dict[int, Any] = {}  # by the id of each of our parts, theirs

    def difference(self, ours: object, theirs: object) -> Difference | None:
        """The first. If there is none, `pairs` is complete."""
        with _compat.disable_torch_function():
            return next(self._values(ours, theirs, ()), None)

    def _values(self, a: Any, b: Any, path: Path) -> Iterator[Difference]:
        if issubclass(type(a), (*PLAIN, torch.SymInt)):
            alike = type(a) is type(b) and repr(a) == repr(b)
        elif type(a) is type(b) is tuple and len(a) == len(b):
            return (yield from self._items(enumerate(a), enumerate(b), path))
        elif type(a) is type(b) is types.MethodType and a.__func__ is b.__func__:
            return (yield from self._values(a.__self__, b.__self__, (*path, "__self__")))
        elif id(a) in self.pairs:
            alike = self.pairs[id(a)] is b
        else:
            self.pairs[id(a)] = b
            alike = a is b or (yield from self._objects(a, b, path))
        if not alike:
            yield Difference(path, a, b)

    def _objects(self, a: Any, b: Any, path: Path) -> Any:
        """Yields the differences inside, and returns whether the two could be looked into or are equal."""
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return self._stands_for(a, b)
        if isinstance(a, nn.Module) and isinstance(b, nn.Module):
            if _compat.module_class(a) is not _compat.module_class(b):
                return False
            yield from self._modules(a, b, path)
        elif type(a) is not type(b):
            return False
        elif isinstance(a, types.FunctionType) and a.__code__ is not b.__code__:
            return False  # Lambdas that each layer has made are alike if what they close over is.
        elif not (held := children(a)) or isinstance(a, (set, frozenset)):
            return (a.tolist() == b.tolist() if hasattr(a, "tolist") else a == b) is True
        elif held[-1].kind is Kind.STATE:
            return isinstance(a, np.ndarray) and state_of(a) == state_of(b)
        else:
            ours, theirs = members(a), members(b)
            if [step for step in ours if type(step) is tuple] != [step for step in theirs if type(step) is tuple]:
                return False
            yield from self._tables(ours, theirs, path)
        return True

    def _modules(self, a: nn.Module, b: nn.Module, path: Path) -> Iterator[Difference]:
        self.pairs[id(vars(a))] = vars(b)
        self.pairs.update({id(vars(a)[table]): vars(b)[table] for table in _compat.MODULE_TABLES})
        ours, theirs = ({k: v for k, v in attributes(module).items() if self._matters(a, k)} for module in (a, b))
        yield from self._tables(ours, theirs, path)
        if [*ours] != [*theirs] and [*_compat.submodules_of(a)] != [*_compat.submodules_of(b)]:
            yield Difference(path, a, b)  # A `Sequential` runs its members in their order.
        for name in _compat.CALL_HOOKS:
            if vars(a)[name] or vars(b)[name]:
                yield from self._values((*vars(a)[name].values(),), (*vars(b)[name].values(),), (*path, name))

    def _items(self, a: Iterable[tuple[Any, Any]], b: Iterable[tuple[Any, Any]], path: Path) -> Iterator[Difference]:
        return self._tables({(key,): item for key, item in a}, {(key,): item for key, item in b}, path)

    def _tables(self, a: dict[Any, Any], b: dict[Any, Any], path: Path) -> Iterator[Difference]:
        for step in {**a, **b}:
            ours, theirs = a.get(step, MISSING), b.get(step, MISSING)
            if (ours is MISSING) != (theirs is MISSING):
                yield Difference((*path, step), ours, theirs)
            elif ours is not theirs or type(ours) not in PLAIN:
                yield from self._values(ours, theirs, (*path, step))


def _brief(value: object) -> str:
    if value is MISSING:
        return "absent"
    return repr(value) if issubclass(type(value), PLAIN) else describe(value)
