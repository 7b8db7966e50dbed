"""The tracer. It tries each submodule, and takes back the attempt if a graph would not mean the same."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node, Proxy, Tracer
from torch.fx.node import map_aggregate
from torch.fx.proxy import Attribute

from hopcompat import _compat, _context
from hopcompat._compat import export as export_compat
from hopcompat._errors import TraceError
from hopcompat._fx import writes
from hopcompat._fx.deferred import defer
from hopcompat._fx.proxies import Mode, Recording, Value, in_place
from hopcompat._state.snapshot import Change, Snapshot

_DEVICES = ("cpu", "cuda", "hpu", "ipu", "maia", "mps", "mtia", "privateuseone", "xla", "xpu")
_AUTOCAST_DEVICES = [device for device in _DEVICES if torch.amp.is_autocast_available(device)]


class Finished(BaseException):
    """Ends a forward pass early. A model's own `except Exception` lets it through."""


def snapshot(output: Any) -> Any:
    """A copy, because a later layer such as `ReLU(inplace=True)` may overwrite the output."""
    return _compat.pytree.tree_map_only(Tensor, Tensor.clone, output)


class FaithfulTracer(Tracer):
    """Traces a root that it may add members to. With `features`, the graph ends once it has those modules' outputs."""

    def __init__(self, features: dict[str, nn.Module] | None = None, whole: bool = False) -> None:
        super().__init__()
        self.found: dict[str, Any] = {}
        self._features, self._whole = features or {}, whole
        self._wanted = set(self._features.values())
        self._added: dict[str, nn.Module] = {}

    def trace(self, root: Any, concrete_args: dict[str, Any] | None = None) -> Graph:
        torch.fx.node.has_side_effect(in_place)
        self._paths = {module: path for path, module in root.named_modules()}
        self._targets = {id(tensor): name for name, tensor in (*root.named_parameters(), *root.named_buffers())}
        self._lasting = Snapshot([root]).names
        modes = {module: module.training for module in self._paths}
        try:
            for module, path in self._paths.items():
                vars(module)["training"] = Mode(self, path)
            with _context.setting(diversion=self._operator), torch.inference_mode(False), torch.enable_grad():
                self._context = _modes()
                graph = super().trace(root, concrete_args)
        finally:
            for module, mode in modes.items():
                module.training = mode
        writes.remove_unseen(graph, root)
        for node in graph.find_nodes(op="call_module"):
            if node.target in self._added:
                root.add_module(node.target, self._added[node.target].train(root.training))
        return graph

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        if self._whole:
            # Not the signature of `forward`, which stock fx fails to take apart behind some decorators.
            rest = [self.create_proxy("placeholder", name, (), {}) for name in ("*args", "**kwargs")]
            call = functools.partial(_apply, root_fn)
            return (lambda *args: self._defer("whole", call, args)), [self.root, *rest]
        function, arguments = super().create_args_for_root(root_fn, is_module, concrete_args)

        @functools.wraps(function)
        def run(root: nn.Module, *args: Any) -> Any:
            try:
                with Recording(self._lift, self.create_proxy):
                    return self._stateless(root, lambda: function(root, *args))
            except Finished:
                return {key: self.found[key] for key in self._features}

        return run, arguments

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        output = super().call_module(m, lambda *a, **k: self._attempt(m, forward, a, k), args, kwargs)
        for key in [key for key, module in self._features.items() if module is m and key not in self.found]:
            self.found[key] = self.create_proxy("call_function", snapshot, (output,), {})
            if len(self.found) == len(self._features):
                raise Finished
        return output

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        opaque = export_compat.is_norm(m) or export_compat.has_hooks(m)
        return (opaque or super().is_leaf_module(m, module_qualified_name)) and not self._holds_feature(m)

    def _holds_feature(self, module: nn.Module) -> bool:
        return bool(self._wanted) and any(
            inner in self._wanted for inner in itertools.islice(module.modules(), 1, None)
        )

    def _attempt(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # An argument such as `x.shape` makes its node when first used. That node must outlive the attempt.
        map_aggregate((args, kwargs), lambda value: value.node if isinstance(value, Attribute) else None)
        count, found = len(self.graph.nodes), len(self.found)
        try:
            return self._stateless(module, lambda: forward(*args, **kwargs))
        except Exception:
            # A node could not hand back what the module does to a list or a dict that it is given.
            mutable = any(isinstance(value, (list, dict)) for value in (*args, *kwargs.values()))
            if mutable or self._holds_feature(module) or len(self.found) > found:
                raise
        while len(self.graph.nodes) > count:
            self.graph.erase_node(next(iter(reversed(self.graph.nodes))))
        return self.create_proxy("call_module", self._paths[module], args, kwargs)

    def _stateless(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        """Make the call, which must not change a Python object: a graph would not do that again."""
        closure = Snapshot([module])
        try:
            return call()
        finally:
            if changes := [change for change in closure.restore() if not self._is_harmless(change)]:
                raise TraceError(f"it changes `{changes[0].name.removeprefix('body.')}`")

    def _is_harmless(self, change: Change) -> bool:
        """`self.count += 1` assigns the tensor to itself, and fx keeps its constants on the root."""
        if change.slot is not None and str(change.slot.key).startswith("_tensor_constant"):
            change.slot.set(change.after)
            return True
        after = change.after
        if type(after) is not Value or after.node.op != "get_attr" or not isinstance(change.before, Tensor):
            return False
        return self._targets.get(id(change.before)) == after.node.target

    def _operator(self, operator: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> Proxy:
        return self._defer(operator.__name__, functools.partial(_call, operator), (args, kwargs))

    def _defer(self, label: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Proxy:
        module, inputs = defer(function, args, self._paths, self._lasting)
        names = (f"{label}_{number}" for number in itertools.count())
        name = next(name for name in names if name not in self._added and name not in dir(self.root))
        self._added[name] = module
        return self.create_proxy("call_module", name, tuple(inputs), {})

    def _lift(self, tensor: Tensor) -> Proxy:
        node: Any = self.create_arg(tensor)
        self._targets[id(tensor)] = node.target
        return self.proxy(node)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        # Each read is a node of its own, because a loop in between may have assigned the buffer.
        if not isinstance(attr_val, Tensor) or id(attr_val) not in self._targets:
            return attr_val
        return self.create_proxy("get_attr", self._targets[id(attr_val)], (), {})

    def proxy(self, node: Node) -> Proxy:
        return Value(node, self)

    def create_node(self, kind: str, *args: Any, **kwargs: Any) -> Node:
        if kind.startswith("call") and _modes() != self._context:
            raise TraceError("it has a `no_grad` or `autocast` block")
        return super().create_node(kind, *args, **kwargs)


def _call(operator: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    return operator(*args, **kwargs)


def _apply(forward: Callable[..., Any], root: nn.Module, args: Any, kwargs: Any) -> Any:
    return forward(root, *args, **kwargs)


def _modes() -> tuple[object, ...]:
    casts = [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in _AUTOCAST_DEVICES]
    return torch.is_grad_enabled(), *casts
