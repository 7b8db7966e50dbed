"""The private torch names, and the differences between releases, that only export, ONNX and fx meet."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch

from hopcompat import _compat

# The opset that torch's ONNX exporter translates to. Lower ones are converted from it.
ONNX_BASE_OPSET = 18
# The entries of a module's `__dict__` that decide its `state_dict`
MEMBER_TABLES = (*_compat.MODULE_TABLES, "_non_persistent_buffers_set")


def intercept_calls(module: torch.nn.Module, around: Callable[[Callable[[], Any]], Any]) -> None:
    """Hand each outermost call of the module, hooks included, to `around` as a function without arguments."""

    def call(*args: Any, **kwargs: Any) -> Any:
        del vars(module)["_call_impl"]
        try:
            return around(lambda: module._call_impl(*args, **kwargs))
        finally:
            vars(module)["_call_impl"] = call  # 2.9 refuses a model that loses an attribute.

    vars(module).update(_call_impl=call, _compiled_call_impl=None)


@contextlib.contextmanager
def keeping_nested_graphs() -> Iterator[None]:
    """Where a model changes the grad mode, 2.9 to 2.16 take the graphs inside a loop's graph for unused."""
    original = torch.fx.GraphModule.delete_all_unused_submodules

    def delete(module: torch.fx.GraphModule) -> None:
        graphs = [getattr(module, node.target, None) for node in module.graph.find_nodes(op="get_attr")]
        nested = [inner for graph in graphs if isinstance(graph, torch.nn.Module) for inner in graph.modules()]
        children = [(graph, dict(graph._modules)) for graph in nested]
        original(module)
        for graph, held in children:
            graph._modules.update(held)

    torch.fx.GraphModule.delete_all_unused_submodules = delete  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        torch.fx.GraphModule.delete_all_unused_submodules = original  # type: ignore[method-assign]


@contextlib.contextmanager
def allowing_repeated_operands() -> Iterator[None]:
    """Two sizes of one `Dim` end up as one node. 2.9 to 2.16 then give two parameters of a `cond`'s graph one name."""
    utils: Any = importlib.import_module("torch._export.utils")
    original = utils._name_hoo_subgraph_placeholders

    def name(module: torch.fx.GraphModule) -> None:
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
            _merge_operands(module, node)
        original(module)

    utils._name_hoo_subgraph_placeholders = name
    try:
        yield
    finally:
        utils._name_hoo_subgraph_placeholders = original


def _merge_operands(module: torch.fx.GraphModule, cond: Any) -> None:
    operands = list(cond.args[3])
    for side in cond.args[1:3]:
        graph = getattr(module, side.target).graph
        parameters = graph.find_nodes(op="placeholder")
        for parameter, operand in zip(parameters, operands):
            if (first := parameters[operands.index(operand)]) is not parameter:
                parameter.replace_all_uses_with(first)
                graph.erase_node(parameter)
    cond.update_arg(3, tuple(dict.fromkeys(operands)))


def meta_of_new_node(node: torch.fx.Node, value: torch.Tensor) -> dict[str, Any]:
    """What export's verifier and serializer ask of every call."""
    return {"val": value, "nn_module_stack": {}, "torch_fn": (node.name, str(node.target))}


def hides_writes(node: torch.fx.Node) -> bool:
    """Whether an exported call may write although fx takes it for pure: a norm, or a `no_grad` or `autocast` block."""
    flags = {torch.ops.aten.batch_norm.default: "training", torch.ops.aten.instance_norm.default: "use_input_stats"}
    if node.target in flags:
        arguments = _compat.bound_arguments(node.target, node.args, dict(node.kwargs))
        return arguments["running_mean"] is not None and bool(arguments[flags[node.target]])
    return getattr(node.target, "__name__", "") in ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def written_nodes(node: Any) -> list[torch.fx.Node]:
    """The arguments that the schema of a node's operator says it writes."""
    values = _compat.bound_arguments(node.target, node.args, dict(node.kwargs))
    written = [values[a.name] for a in node.target._schema.arguments if a.alias_info and a.alias_info.is_write]
    return _compat.pytree.tree_leaves(written)


def no_grad_inputs(node: Any) -> list[tuple[torch.fx.Node, torch.fx.Node]]:
    """If `node` is a `no_grad` block, each of its arguments with the input of the block's graph that stands for it."""
    if getattr(node.target, "__name__", "") != "wrap_with_set_grad_enabled" or node.args[0]:
        return []
    block = getattr(node.graph.owning_module, node.args[1].target)
    return list(zip(node.args[2:], block.graph.find_nodes(op="placeholder"), strict=True))


def is_assertion(target: Any) -> bool:
    return getattr(target, "overloadpacket", None) is torch.ops.aten._assert_async


def onnx_translation(operator: str) -> Callable[..., Any] | None:
    """How torch's ONNX exporter translates the higher-order operator of that name. 2.9 lacks `while_loop`."""
    path = "torch.onnx._internal.exporter._torchlib.ops.hop"
    try:
        return getattr(importlib.import_module(path), f"higher_order_{operator}", None)
    except ImportError:
        raise _compat.missing(path) from None


def onnx_repairs() -> dict[Any, Any]:
    """Translations to use in the place of the exporter's own."""
    if (translate := onnx_translation("while_loop")) is None:
        return {}

    def while_loop(test: Any, body: Any, carries: Any, others: Any) -> Any:
        results = translate(test, body, carries, others)
        # 2.11 to 2.16 stamp the first call of the test with ONNX's opset, not with that of its own domain. A loop
        # that holds a branch or another loop then fails with "Opset mismatch when inlining".
        results[0].producer().inputs[1].producer().version = None
        return results

    return {_compat.while_loop_op: while_loop}


def is_norm(module: torch.nn.Module) -> bool:
    """Whether it is a BatchNorm or an InstanceNorm, of any dimension or subclass."""
    return isinstance(module, torch.nn.modules.batchnorm._NormBase)


def own_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """A copy of the module's `__dict__`, with tables of members and hooks that can change without it."""
    tables = vars(torch.nn.Module())
    return {
        name: value.copy() if name in tables and isinstance(value, (dict, set)) else value
        for name, value in vars(module).items()
        if name not in ("forward", "_compiled_call_impl")
    }


def drop_output_hooks(module: torch.nn.Module) -> None:
    module._forward_hooks.clear()


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def has_hooks(module: torch.nn.Module) -> bool:
    tables = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(vars(module).get(table) for table in tables)


def autograd_state() -> Literal["on", "off", "custom"]:
    """How autograd sees a call made now: it follows it, it is switched off, or a `Function` has its own backward."""
    if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        return "custom"  # `Function.apply` switches forward mode off as well, which `no_grad` does not.
    return "on" if torch.is_grad_enabled() else "off"


def is_grad_switch(function: object) -> bool:
    """Whether this is the call through which a function mode sees `no_grad` and `enable_grad`."""
    return function is torch._C._set_grad_enabled


def is_checkpoint(function: type) -> bool:
    """Whether an `autograd.Function` is torch's or torch_xla's reentrant checkpoint."""
    modules = ("torch.utils.checkpoint", "torch_xla.utils.checkpoint")
    return function.__name__ == "CheckpointFunction" and function.__module__ in modules


def scan_backward_redraws() -> bool:
    """On 2.9 `scan` runs its step again in backward, with other random numbers."""
    return _compat.is_before("2.10")


def scan_backward_cuts_carries() -> bool:
    """From 2.9 to 2.12 `scan` passes no gradient from step to step through a carry that starts without grad."""
    return _compat.is_before("2.13")


def aotinductor_inlines(buffer: torch.Tensor) -> bool:
    """On 2.9 it turns a small buffer into a literal, written or not and whatever reads it. 2.13 does not."""
    return _compat.is_before("2.13") and buffer.dim() <= 1 and buffer.numel() <= 8


def cond_needs_one_device() -> bool:
    """On 2.9 Inductor takes all results of a `cond` to be on its predicate's device. 2.13 asks each result."""
    return _compat.is_before("2.13")


def move_to_copy(tensor: torch.Tensor) -> torch.Tensor | None:
    """Let `tensor`, an input of the graph that export is tracing, stand for a copy that is made at the graph's start.

    Returns a new tensor that stands for the input itself, or None if `tensor` is no input.
    """
    proxies = importlib.import_module("torch.fx.experimental.proxy_tensor")
    tracer = proxies.get_proxy_mode().tracer
    slot = proxies.get_proxy_slot(tensor, tracer, None)
    node = None if slot is None else slot.proxy.node
    # After a call that returns its argument, such as `add_` or `contiguous`, a tensor stands for that call's result.
    while node is not None and _may_return_argument(node.target):
        node = node.args[0]
    if node is None or node.op != "placeholder" or _layout(node.meta["val"]) != _layout(tensor):
        return None
    users, successor = list(node.users), tensor.clone()
    copy = proxies.get_proxy_slot(successor, tracer)
    copy.proxy.node.args = (node,)
    tracer.graph.find_nodes(op="placeholder")[-1].append(copy.proxy.node)
    for user in users:
        user.replace_input_with(node, copy.proxy.node)
    tracer.tensor_tracker[tensor] = copy
    tracer.tensor_tracker[successor] = dataclasses.replace(slot, proxy=tracer.proxy(node))
    return successor


def _may_return_argument(target: Any) -> bool:
    return isinstance(target, _compat.OpOverload) and (target.is_view or _compat.is_mutable(target))


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def run_while_dynamo_traces(function: Callable[[], None]) -> None:
    """What `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]


@contextlib.contextmanager
def intercept_functions(around: Callable[[type, Sequence[Any], Callable[[], Any]], Any]) -> Iterator[None]:
    """On this thread, `around(function, args, call)` takes the place of each `autograd.Function`'s `apply`."""
    owner, thread = _compat.function_apply_owner(), threading.get_ident()
    original = vars(owner).get("apply")
    inner = original or vars(_compat.FunctionBase)["apply"]

    def apply(cls: type, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(inner.__get__(None, cls), *args, **kwargs)
        return around(cls, args, call) if threading.get_ident() == thread else call()

    owner.apply = classmethod(apply)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        if original is None:
            del owner.apply  # type: ignore[attr-defined]
        else:
            owner.apply = original  # type: ignore[attr-defined]


@contextlib.contextmanager
def module_calls_unrecorded() -> Iterator[None]:
    """Export notes which module is running, and loses count if an exception leaves one. Our traces raise many."""
    recording = torch.nn.Module.__call__
    torch.nn.Module.__call__ = torch.nn.Module._wrapped_call_impl  # type: ignore[method-assign]
    try:
        yield
    finally:
        torch.nn.Module.__call__ = recording  # type: ignore[method-assign]


def constant_value(fake: torch.Tensor) -> torch.Tensor | None:
    """The value of a tensor that export has computed from constants alone, with no write on the way."""
    mode: Any = next((mode for mode in _compat.suspended_modes() if hasattr(mode, "tracer")), None)
    slot = None if mode is None else mode.tracer.tensor_tracker.get(fake)
    if slot is None:
        return getattr(fake, "constant", None)
    values: dict[torch.fx.Node, Any] = {}

    def value(node: torch.fx.Node) -> Any:
        if node not in values:
            target: Any = node.target
            is_written = any(getattr(getattr(user.target, "_schema", None), "is_mutable", False) for user in node.users)
            is_random = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
            if node.op not in ("get_attr", "call_function") or is_written or is_random or len(values) > 64:
                raise LookupError
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), value)
            is_held = node.op == "get_attr"
            values[node] = operator.attrgetter(target)(mode.tracer.root) if is_held else target(*args, **kwargs)
            if isinstance(values[node], torch.nn.Module) or _compat.is_fake(values[node]):
                raise LookupError
        return values[node]

    with _compat.outer_modes_off(), contextlib.suppress(LookupError):
        return value(slot.proxy.node)
    return None
