"""The backward that is running, and the hooks on tensors."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from hopcompat._compat.frames import never_a_frame, without_dynamo

P = ParamSpec("P")
T = TypeVar("T")
Hook = Callable[[Tensor | None], Tensor | None]
Hooks = dict[int, Hook]
Edge = tuple[Node, int]  # a node, and which of its forward's results

_ENGINE = "_engine_run_backward"

_apply = vars(torch._C._FunctionBase)["apply"]
_is_wrapper: Callable[[Any], bool] = torch._C._functorch.is_functorch_wrapped_tensor
current_backward = torch._C._current_graph_task_id


def apply(function: type[torch.autograd.Function], *arguments: object) -> tuple[Tensor, ...]:
    """`function.apply`, without its Python, which is for `torch.func`."""
    if torch._C._are_functorch_transforms_active() or any(map(_is_wrapper, arguments[1:])):
        return function.apply(*arguments)
    return _apply.__get__(None, function)(*arguments)


def newest_node() -> int:
    """The number of the node that this thread has made last. An operator's is made before its kernel is called."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_node() -> int | None:
    """The number of the node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hooks_of(tensor: Tensor) -> Hooks | None:
    return tensor._backward_hooks  # type: ignore[return-value]


def new_hooks(tensor: Tensor) -> Hooks:
    """Gives a result an empty table of hooks, which `register_hook` will add to. A node runs its tables in order."""
    hooks: Hooks = OrderedDict()
    tensor._backward_hooks = hooks  # type: ignore[assignment]
    tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]
    return hooks


class OwnHook:
    """A hook on a tensor that only wants to know when backward comes. Saving the tensor does not warn of it."""

    __torch_unserializable__ = True

    def __call__(self, _: Tensor | None) -> None:
        without_dynamo(self.run)

    def run(self) -> None:
        raise NotImplementedError


never_a_frame(OwnHook.__call__)


def outside_dynamo(hook: Callable[P, T]) -> Callable[P, T]:
    """Dynamo would compile a hook if `backward` is called from a compiled function."""

    def plain(*args: P.args, **kwargs: P.kwargs) -> T:
        return without_dynamo(hook, *args, **kwargs)

    return plain


never_a_frame(outside_dynamo(print))


def shape_of_result(node: Node | None, position: int) -> list[int]:
    return node._input_metadata[position].shape  # type: ignore[union-attr]


def notes_on(node: Node) -> dict[object, object]:
    """A table that lives as long as the node."""
    return cast("dict[object, object]", node.metadata)


def is_custom(node: Node) -> bool:
    """Whether it belongs to an `autograd.Function` that is written in Python."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def skip_once(node: Node) -> None:
    """The next time that the engine calls this custom node, it gives None for all inputs without running."""
    own, nothing = vars(node), (None,) * len(node.needs_input_grad)  # type: ignore[attr-defined]

    def skip(*_: object) -> tuple[None, ...]:
        del own["apply"], own["apply_boxed"]
        return nothing

    own.update(apply=skip, apply_boxed=skip)


@contextlib.contextmanager
def wrapped(node: Node, wrapper: Callable[..., object]) -> Iterator[None]:
    """In here the engine calls `wrapper(backward, *cotangents)` for this custom node."""
    vars(node)["apply"] = functools.partial(wrapper, node.apply)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del vars(node)["apply"]


def function_of(node: Node) -> type | None:
    return getattr(node, "_forward_cls", None)


def roots() -> list[Edge]:
    """Where the running backward started."""
    return [edge for given in _engine_calls() for edge in _edges(given["t_outputs"])]


def wanted() -> list[Edge]:
    """Where it was asked for gradients, apart from leaves: the `inputs` of `autograd.grad` or `backward`."""
    found: list[Edge] = []
    for given in _engine_calls():
        if inputs := given["args"][3] if len(given["args"]) > 3 else given["kwargs"].get("inputs"):
            found += _edges(inputs)
    return found


def _engine_calls() -> list[dict[str, Any]]:
    """The engine does not tell what it was given, so that is read from the frame that called it.

    A device's backward has a thread of its own. Its caller is then among the threads that wait in that frame.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name != _ENGINE:
        frame = frame.f_back
    if frame is not None:
        return [frame.f_locals]
    # No variable may hold these. This frame is among them, and that cycle would keep its callers' tensors alive.
    return [top.f_locals for top in sys._current_frames().values() if top.f_code.co_name == _ENGINE]


def _edges(values: tuple[Tensor | GradientEdge, ...]) -> list[Edge]:
    pairs = [(v.grad_fn if isinstance(v, Tensor) else v.node, v.output_nr) for v in values]
    return [(node, number) for node, number in pairs if node is not None]


def is_torchs_hook(hook: Hook) -> bool:
    """Torch's own hooks, as for sharding or profiling, want to know that backward has come, and expect None."""
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return module.startswith(("torch.distributed.", "torch.autograd.", "torch.utils."))


def is_freed(node: Node) -> bool:
    """Whether a backward has released what the node saved. No hook runs. Torch 2.9 tells it only of custom nodes."""
    try:
        for name in _saved_names(type(node)):
            saved = getattr(node, f"_raw{name}")
            if getattr(saved, "data", True) is None and saved.unpack_hook is None:
                getattr(node, name)  # A tensor that was never needed has no data either, and reads as None.
    except RuntimeError:
        return True
    return False


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]
