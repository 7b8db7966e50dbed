"""`torch.fx` graphs that keep a model's state, its train and eval modes, and its loops."""

from __future__ import annotations

import contextlib
import difflib
import functools
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from hopcompat import _compat, _context
from hopcompat._compat import export as export_compat
from hopcompat._errors import ArgumentError, TraceError, describe, fail

__all__ = ["feature_extractor", "symbolic_trace"]


def symbolic_trace(module: nn.Module) -> GraphModule:
    """`torch.fx.symbolic_trace`, with a result that follows `train()` and `eval()` and keeps every write.

    Each hopcompat operator is one node. So is each BatchNorm and InstanceNorm, and any other submodule that a graph
    cannot hold. The result shares the model's tensors and submodules, and has its `state_dict` keys.
    """
    from hopcompat._fx.tracer import FaithfulTracer

    _check_module(module)
    if not export_compat.is_norm(module):
        try:
            return _trace(module, FaithfulTracer())
        except Exception as error:  # a proxy can fail in any way in code that expects a tensor
            warnings.warn(
                f"The whole of `{type(module).__name__}.forward` is one node, because it cannot be traced: {error}\n"
                "Move that part into a submodule, and only the submodule will be.",
                stacklevel=2,
            )
    return _trace(module, FaithfulTracer(whole=True))


def feature_extractor(
    module: nn.Module, return_nodes: Sequence[str] | Mapping[str, str], *, example_args: Sequence[Any] | None = None
) -> nn.Module:
    """A module that takes the model's arguments and returns a dict of the named submodules' outputs.

    It runs the model until each of them has been called once, and no further. It shares the model's tensors and
    submodules, and has its `state_dict` keys.

    Args:
        module: The model.
        return_nodes: Names as in `named_modules()`, or a dict from those to the keys that the result is to have.
        example_args: Arguments for a model that cannot be traced. The result then runs the model's own `forward`
            and is not a graph. The example shows that each named submodule is called.
    """
    from hopcompat._fx.tracer import FaithfulTracer

    _check_module(module)
    paths = _paths(module, return_nodes)
    if example_args is not None:
        if not isinstance(example_args, (tuple, list)):
            fail(ArgumentError, f"`example_args` must be a tuple, but it is a {describe(example_args)}. Write `(x,)`.")
        extractor = _Watching(module, paths)
        _rehearse(extractor, example_args)
        return extractor
    tracer = FaithfulTracer({key: module.get_submodule(path) for key, path in paths.items()})
    try:
        traced = _trace(module, tracer)
    except Exception as error:
        fail(
            TraceError,
            f"`{type(module).__name__}` cannot be traced as far as the features: {error}\n"
            "Pass `example_args=(x, ...)`, and the extractor runs the model's own `forward`.",
        )
    _check_called(paths, tracer.found)
    export_compat.drop_output_hooks(traced)
    return traced


def _check_module(module: Any) -> None:
    if not isinstance(module, nn.Module):
        fail(ArgumentError, f"`module` is a {describe(module)}. Call it from the `forward` of an `nn.Module`.")


def _trace(module: nn.Module, tracer: Any) -> GraphModule:
    from hopcompat._fx.deferred import Traced

    # Tracing adds constants and operators to the root, which must not be the user's.
    root = object.__new__(type(module))
    vars(root).update(export_compat.own_attributes(module))
    return Traced.of(root, tracer.trace(root), type(tracer))


def _paths(module: nn.Module, return_nodes: Any) -> dict[str, str]:
    """The submodule's name for each key of the result."""
    if isinstance(return_nodes, str) or not return_nodes:
        fail(ArgumentError, f"`return_nodes` is {return_nodes!r}. It must be a list or a dict of at least one name.")
    keys = dict(return_nodes) if isinstance(return_nodes, Mapping) else {name: name for name in return_nodes}
    names = [name for name, _ in module.named_modules(remove_duplicate=False) if name]
    for name in keys:
        if name not in names:
            nearest = ", ".join(f"`{near}`" for near in difflib.get_close_matches(str(name), names, n=5, cutoff=0))
            fail(ArgumentError, f"The model has no submodule `{name}`. The nearest are: {nearest or 'none'}.")
    if len(set(keys.values())) < len(keys):
        fail(ArgumentError, f"`return_nodes` gives two submodules the same key: {keys}.")
    return {key: name for name, key in keys.items()}


def _check_called(paths: dict[str, str], found: dict[str, Any]) -> None:
    for key in [key for key in paths if key not in found]:
        fail(
            ArgumentError,
            f"The model does not call `{paths[key]}` outside a loop or a branch, so it has no output to give.\n"
            "For a container such as a `ModuleList`, name one of its items. From a loop, return the value with `scan`.",
        )


class _Watching(nn.Module):
    """Runs the model's own `forward`, with hooks on the named submodules for the length of the call."""

    def __init__(self, module: nn.Module, paths: dict[str, str]) -> None:
        super().__init__()
        # The model's members become this module's, under their own names.
        vars(self).update({table: vars(module)[table] for table in export_compat.MEMBER_TABLES})
        vars(self).update(_model=module, _paths=paths, training=module.training)

    def train(self, mode: bool = True) -> _Watching:
        vars(self)["_model"].train(mode)
        self.training = mode
        return self

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        from hopcompat._fx.tracer import Finished, snapshot

        model, paths = vars(self)["_model"], vars(self)["_paths"]
        found: dict[str, Any] = {}
        thread = threading.get_ident()
        depth = [0]

        def nested(operator: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
            """A call inside a body is no feature: under a compiler it has no value outside its loop."""
            depth[0] += 1
            try:
                return operator.__wrapped__(*args, **kwargs)
            finally:
                depth[0] -= 1

        def keep(key: str, _: nn.Module, __: Any, output: Any) -> None:
            if threading.get_ident() == thread and not depth[0] and key not in found:
                found[key] = snapshot(output)
                if len(found) == len(paths):
                    raise Finished

        with contextlib.ExitStack() as stack, contextlib.suppress(Finished), _context.setting(diversion=nested):
            for key, path in paths.items():
                stack.enter_context(model.get_submodule(path).register_forward_hook(functools.partial(keep, key)))
            model(*args, **kwargs)
        _check_called(paths, found)
        return {key: found[key] for key in paths}


def _rehearse(extractor: nn.Module, args: Sequence[Any]) -> None:
    """Call it once, and put back whatever that changed."""
    from hopcompat._state.snapshot import Snapshot

    closure = Snapshot([extractor])
    tensors = [tensor for tensor in closure.tensors if not nn.parameter.is_lazy(tensor)]
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(devices):
        saved = [tensor.clone() for tensor in tensors]
        try:
            extractor(*_compat.pytree.tree_map_only(Tensor, Tensor.clone, args))
        finally:
            closure.restore()
            for tensor, value in zip(tensors, saved):
                if not torch.equal(tensor, value):
                    tensor.copy_(value)
