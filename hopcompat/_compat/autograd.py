"""The backward that is running, and the hooks on tensors."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

Hook = Callable[[Tensor], Tensor | None]
Hooks = dict[int, Hook]
Edge = tuple[Node, int]  # a node, and which of its forward's results

current_backward = torch._C._current_graph_task_id


def reaches_all_leaves() -> bool:
    """False in `autograd.grad`, and in a `backward` with `inputs`."""
    return torch.autograd._is_checkpoint_valid()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hooks_of(tensor: Tensor) -> Hooks | None:
    return tensor._backward_hooks


def new_hooks(tensor: Tensor) -> Hooks:
    """Gives a result an empty table of hooks, which `register_hook` will add to. A node runs its tables in order."""
    hooks: Hooks = OrderedDict()
    tensor._backward_hooks = hooks  # type: ignore[assignment]
    tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]
    return hooks


def notes_on(node: Node) -> dict[object, object]:
    """A table that lives as long as the node."""
    return cast("dict[object, object]", node.metadata)


def is_custom(node: Node) -> bool:
    """Whether it belongs to an `autograd.Function` that is written in Python."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def function_of(node: Node) -> type | None:
    return getattr(node, "_forward_cls", None)


class Request(NamedTuple):
    roots: list[Edge]
    wanted: list[Edge]  # where gradients are asked for, apart from leaves


def requests() -> Request:
    """What the running calls of `backward` and `autograd.grad` were given.

    The engine does not tell. A device's backward has a thread of its own, so the callers are looked for in all threads.
    """
    found = Request([], [])
    for top in sys._current_frames().values():
        frame: FrameType | None = top
        while frame is not None:
            if frame.f_code.co_name == "_engine_run_backward":
                given = frame.f_locals
                found.roots.extend(_edges(given["t_outputs"]))
                found.wanted.extend(_edges(given["args"][3] if len(given["args"]) > 3 else given["kwargs"]["inputs"]))
            frame = frame.f_back
    return found


def _edges(values: tuple[Tensor | GradientEdge, ...] | None) -> list[Edge]:
    pairs = [(v.grad_fn if isinstance(v, Tensor) else v.node, v.output_nr) for v in values or ()]
    return [(node, number) for node, number in pairs if node is not None]
