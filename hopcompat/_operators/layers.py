"""`scan_layers`: a stack of layers as one loop over their tensors."""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hopcompat import _torch
from hopcompat._call import Call
from hopcompat._errors import ArgumentError, StateError, describe, fail
from hopcompat._operators.routing import device_of, lower, lowers, operate
from hopcompat._operators.values import Carry
from hopcompat._results import same_type
from hopcompat._torch import pytree

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, type)
# What every module has. Of that, only the mode and the forward hooks change what a call computes.
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", *_torch.FORWARD_HOOKS} | _torch.MODULE_CACHES


def scan_layers(layers: Iterable[nn.Module], x: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply layers of one structure in turn, tracing only the first::

        for layer in layers:
            x = layer(x, *args, **kwargs)
        return x

    Each layer's own parameters get their gradients, and its own buffers are updated. The layers may differ only in
    their tensors' values. Each keeps the type of `x`, which may be a pytree.
    """
    return operate(_scan_layers, layers, x, args, kwargs)


def _scan_layers(layers: Any, x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    layers = list(layers)
    for number, layer in enumerate(layers):
        if not isinstance(layer, nn.Module):
            fail(ArgumentError, f"`layers[{number}]` is a {describe(layer)}, not a module. Use `scan` for functions.")
    device = device_of(pytree.tree_leaves((x, args, kwargs)), layers)
    carry = Carry([x], device, "The layer", lambda: ["x"])
    contents = [_Contents(layer) for layer in layers]
    _check_alike(contents)
    if not layers or not lowers(device):
        (x,) = carry.pack([tensor.clone() for tensor in carry.tensors])
        for layer in layers:
            (x,) = carry.check((layer(x, *args, **kwargs),))
        return x

    places = contents[0].places
    before = {path: holder[key] for path, (holder, key) in places.items()}
    columns = _columns(contents)
    # The body names the first layer's tensors and gets each layer's in turn. An argument must stay what it is.
    args, kwargs = pytree.tree_map_only(
        Tensor, lambda t: t.clone() if any([t is c[0] for c in columns]) else t, (args, kwargs)
    )

    def step(state: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], dict[str, Tensor]]:
        new = carry.unpack((layers[0](carry.pack(state)[0], *args, **kwargs),))
        assigned = {}
        for path, (holder, key) in places.items():
            if holder[key] is not before[path] and same_type(holder[key], before[path]):
                assigned[path] = holder[key]
                holder[key] = before[path]
        return new, assigned

    trips = torch.arange(len(layers), device=device)
    call = Call("scan_layers", [step], carry.tensors, [trips], columns, None, None, carry.names(), ["(layer)"])
    final, assigned = lower(call)
    for path, stacked in assigned.items():
        holders = [content.places[path][0] for content in contents]
        if any([holder is holders[0] for holder in holders[1:]]):
            fail(StateError, f"The layers share the module that assigns `layer{path}`. Write it with `copy_` instead.")
        for holder, value in zip(holders, stacked.unbind()):
            key = places[path][1]
            if path in contents[0].buffers and torch.compiler.is_exporting():
                holder[key].copy_(value.detach())
            else:
                holder[key] = value.clone()
    return carry.pack(final)[0]


class _Contents:
    """All that a layer holds, by path: where each tensor is, and every other value."""

    def __init__(self, layer: nn.Module) -> None:
        self.places: dict[str, tuple[Any, Any]] = {}
        self.buffers: list[str] = []
        self.values: dict[str, Any] = {}
        self._above: list[Any] = []
        self._module(layer, "")

    def _module(self, module: nn.Module, path: str) -> None:
        self.values[path] = _torch.module_class(module)
        self.buffers += [f"{path}.{key}" for key in _torch.buffers_of(module)]
        for table in _torch.MODULE_TABLES:
            for key in getattr(module, table):
                self._item(getattr(module, table), key, f"{path}.{key}")
        for key in module.__dict__:
            if key in _torch.FORWARD_HOOKS:
                hooks = list(getattr(module, key).values())
                for position in range(len(hooks)):
                    self._item(hooks, position, f"{path}.{key}[{position}]")
            elif key not in _BOOKKEEPING:
                self._item(module.__dict__, key, f"{path}.{key}")

    def _item(self, holder: Any, key: Any, path: str) -> None:
        value = holder[key]
        if isinstance(value, Tensor):
            self.places[path] = (holder, key)
        if isinstance(value, (Tensor, *_PLAIN, *_FUNCTIONS)):
            self.values[path] = value
            return
        if any([value is parent for parent in self._above]):
            return
        self._above.append(value)
        if isinstance(value, nn.Module):
            self._module(value, path)
        elif isinstance(value, (list, tuple, dict)):
            for inner in value if isinstance(value, dict) else range(len(value)):
                self._item(value, inner, f"{path}[{inner!r}]")
        elif isinstance(value, types.MethodType):
            self.values[path] = value.__func__
            self._item([value.__self__], 0, f"{path}.__self__")
        elif hasattr(value, "__dict__") and value.__dict__ and not hasattr(value, "func"):
            self.values[path] = type(value)
            for inner in value.__dict__:
                self._item(value.__dict__, inner, f"{path}.{inner}")
        else:
            self.values[path] = value
        self._above.pop()


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return same_type(a, b)
    if a is b:
        return True
    if isinstance(a, types.FunctionType) and isinstance(b, types.FunctionType):
        # Each layer has made its own lambda. They are alike if they close over nothing that differs.
        cells = [[cell.cell_contents for cell in f.__closure__ or ()] + list(f.__defaults__ or ()) for f in (a, b)]
        return a.__code__ is b.__code__ and _same_constants(*cells)
    if hasattr(a, "func") and hasattr(b, "func"):
        return _equal(a.func, b.func) and repr((a.args, a.keywords)) == repr((b.args, b.keywords))
    if type(a) is not type(b):
        return False
    if hasattr(a, "tolist"):
        return bool(a.tolist() == b.tolist())
    return bool(a == b) or (hasattr(a, "__dict__") and not isinstance(a, _FUNCTIONS))


def _same_constants(a: Any, b: Any) -> bool:
    if isinstance(a, (tuple, list)) and type(a) is type(b):
        return len(a) == len(b) and all([_same_constants(x, y) for x, y in zip(a, b)])
    return a is b or (isinstance(a, _PLAIN) and type(a) is type(b) and a == b)


def _check_alike(contents: list[_Contents]) -> None:
    def show(values: dict[str, Any], path: str) -> str:
        if path not in values:
            return "absent"
        return describe(values[path]) if isinstance(values[path], Tensor) else repr(values[path])

    for number, content in enumerate(contents[1:], 1):
        first, other = contents[0].values, content.values
        paths = [path for path in first if path not in other or not _equal(first[path], other[path])]
        paths += [path for path in other if path not in first]
        if paths:
            rows = [f"  layers[0]{p}: {show(first, p)}\n  layers[{number}]{p}: {show(other, p)}\n" for p in paths]
            fail(
                ArgumentError,
                f"`layers[{number}]` differs from `layers[0]`, which is the only one traced.\n{''.join(rows)}"
                "Make them alike, or call the odd layer outside `scan_layers`.",
            )


def _columns(contents: list[_Contents]) -> list[list[Tensor]]:
    """For each tensor of the first layer that not all layers share, its counterpart in each."""
    columns: dict[Tensor, tuple[str, list[Tensor]]] = {}
    for path in contents[0].places:
        column = [content.values[path] for content in contents]
        other, known = columns.setdefault(column[0], (path, column))
        if any([a is not b for a, b in zip(column, known)]):
            fail(
                ArgumentError,
                f"`layers[0]{path}` and `layers[0]{other}` are one tensor, but in another layer they are two.\n"
                "Tie them in every layer, or in none.",
            )
    return [column for _, column in columns.values() if any([t is not column[0] for t in column])]
