"""Which attributes of its modules a layer uses while it is traced. Layers may differ in all others."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from hopcompat import _compat
from hopcompat._ir.tracer import lock

_ACCESSORS = ("__getattribute__", "__setattr__", "__delattr__")
_EVERYTHING = frozenset({"__dict__", "__getstate__", "__reduce_ex__"})
# These look into `__dict__` only for a name that they were asked for, or to keep their books.
_KEEPERS = ("torch.", "hopcompat.")


class Reads:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        # By the id of a module's `__dict__`, which export's proxies for the module share.
        self._names: dict[int, set[str]] = {id(vars(module)): set() for module in self._modules}

    def may_use(self, module: nn.Module, name: str) -> bool:
        names = self._names.get(id(vars(module)))
        if names is None or name in names or not names.isdisjoint(_EVERYTHING):
            return True
        return name not in vars(module) and not names.isdisjoint(_compat.MODULE_TABLES)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The modules' classes note each access meanwhile, and otherwise do what they did."""
        with lock, contextlib.ExitStack() as undo:
            for cls in {_compat.module_class(module) for module in self._modules}:
                for accessor in _ACCESSORS:
                    if accessor in vars(cls):
                        undo.callback(setattr, cls, accessor, vars(cls)[accessor])
                    else:
                        undo.callback(delattr, cls, accessor)
                    setattr(cls, accessor, self._noting(getattr(cls, accessor)))
            yield

    def _noting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def access(module: nn.Module, name: str, *value: object) -> Any:
            names = self._names.get(id(object.__getattribute__(module, "__dict__")))
            if names is not None and (name != "__dict__" or not _caller().startswith(_KEEPERS)):
                names.add(name)
            return original(module, name, *value)

        return access


def _caller() -> str:
    """The module whose code makes the access that is being noted."""
    return str(sys._getframe(2).f_globals.get("__name__"))
