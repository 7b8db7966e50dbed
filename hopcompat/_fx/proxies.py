"""Proxies that keep the writes, and the reads of `training`, that stock ones lose."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Node, Proxy
from torch.fx.proxy import Attribute
from torch.overrides import TorchFunctionMode

from hopcompat import _compat
from hopcompat._errors import TraceError

_AUGMENTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")


def in_place(name: str, target: Any, value: Any) -> Any:
    """fx would write `operator.iadd` as `a += b`, which changes what `a` means for later nodes if it is a number."""
    return getattr(operator, name)(target, value)


class Value(Proxy):
    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(Tensor, name) and name not in vars(Proxy):
            raise TraceError(f"it assigns a tensor's `.{name}`")
        super().__setattr__(name, value)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, index, value), {})

    def _augment(self, value: Any, name: str) -> Any:
        """Stock fx reads `a += b` as `a = a + b`, which a view of `a` or another name for it would miss."""
        result = self.tracer.create_proxy("call_function", in_place, (name, self, value), {})
        return self if self.node.op == "get_attr" else result


for _name in _AUGMENTED:
    setattr(Value, f"__i{_name}__", functools.partialmethod(Value._augment, name=f"i{_name}"))


class _Attribute(Attribute, Value):
    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)


class Mode(Value):
    """A module's `training`. It makes a node only where it is used."""

    def __init__(self, tracer: Any, path: str) -> None:
        self.tracer, self._target = tracer, f"{path}.training" if path else "training"

    @property
    def node(self) -> Node:  # type: ignore[override]
        return self.tracer.create_node("get_attr", self._target, (), {})

    def __bool__(self) -> bool:
        raise TraceError("it branches on `training`")


class Recording(TorchFunctionMode):
    """Records the calls that have no proxy among their arguments. Stock fx runs those once, while it traces.

    That freezes `torch.rand(3)`, and both applies and loses a write to a tensor from `named_buffers()` or a list.
    """

    def __init__(self, lift: Callable[[Tensor], Proxy], record: Callable[..., Proxy]) -> None:
        super().__init__()
        self._lift, self._record = lift, record

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__set__":
            raise TraceError(f"it assigns a tensor's `.{func.__self__.__name__}`")
        if name == "__get__":
            return getattr(self._lift(args[0]), func.__self__.__name__)
        if name == "__hash__":
            return func(*args, **kwargs)
        leaves = _compat.pytree.tree_leaves((args, kwargs))
        if any(isinstance(leaf, Tensor) for leaf in leaves):
            args, kwargs = _compat.pytree.tree_map_only(Tensor, self._lift, (args, kwargs))
            return Proxy.__torch_function__(func, types, args, kwargs)
        result = func(*args, **kwargs)
        return self._record("call_function", func, args, kwargs) if isinstance(result, Tensor) else result
