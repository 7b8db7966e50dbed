"""`torch.func`'s levels, forward mode, and the insides of `autograd.Function`."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch._functorch import eager_transforms, pyfunctorch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from hopcompat._compat.modes import in_dual_level

_native: Any = torch._C
_functorch = _native._functorch

# A `Function` for the innermost level alone. It must unwrap its tensors and leave that level by itself.
OneLevelFunction: Any = _SingleLevelFunction
one_level_functions = enable_single_level_autograd_function
set_forward_mode = forward_ad._set_fwd_grad_enabled


class Level(NamedTuple):
    """One `torch.func` transform."""

    kind: Literal["Vmap", "Grad", "Jvp", "Functionalize"]
    number: int
    interpreter: Any

    @property
    def lanes(self) -> int:
        return self.interpreter.batch_size()

    def left(self) -> contextlib.AbstractContextManager[object]:
        """Inside, the next transform is the innermost."""
        return self.interpreter.lower()

    def unwrap(self, tensor: Tensor) -> Tensor:
        return _functorch._unwrap_for_grad(tensor, self.number)

    def wrap(self, tensor: Tensor) -> Tensor:
        return _functorch._wrap_for_grad(tensor, self.number)

    def lift(self, tensor: Tensor) -> Tensor:
        """As a tensor of this level, which tells no outer level's `requires_grad` or tangent for its own."""
        return tensor if _functorch.maybe_get_level(tensor) == self.number else self.wrap(tensor)

    def unbatch(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        return _functorch._unwrap_batched(tensor, self.number)

    def batch(self, tensor: Tensor, dim: int | None) -> Tensor:
        return tensor if dim is None else _functorch._add_batch_dim(tensor, dim, self.number)


def innermost_level() -> Level | None:
    if _functorch.peek_interpreter_stack() is None:
        return None
    interpreter = pyfunctorch.retrieve_current_functorch_interpreter()
    return Level(interpreter.key().name, interpreter.level(), interpreter)  # type: ignore[arg-type]


def in_vmap() -> bool:
    return any(level.key().name == "Vmap" for level in _functorch.get_interpreter_stack() or ())


_new_grad_level = eager_transforms.grad_increment_nesting
_grad_lock = threading.Lock()
# By thread, what `inside_grad_levels` was given
_inside_grad: dict[int, Callable[[], contextlib.AbstractContextManager[object]]] = {}


@contextlib.contextmanager
def inside_grad_levels(context: Callable[[], contextlib.AbstractContextManager[object]]) -> Iterator[None]:
    """On this thread, `torch.func.grad` and `vjp` call their function inside `context()`. An outer use goes first."""
    if (thread := threading.get_ident()) in _inside_grad:
        yield
        return
    with _grad_lock:
        _inside_grad[thread], eager_transforms.grad_increment_nesting = context, _grad_level_with_context
    try:
        yield
    finally:
        with _grad_lock:
            del _inside_grad[thread]
            if not _inside_grad:
                eager_transforms.grad_increment_nesting = _new_grad_level


@contextlib.contextmanager
def _grad_level_with_context() -> Iterator[int]:
    context = _inside_grad.get(threading.get_ident()) if in_vmap() else None
    with _new_grad_level() as level, (context or contextlib.nullcontext)():
        yield level


def without_dead_wrapper(tensor: Tensor) -> Tensor:
    """A transform that has returned leaves its wrappers on what it saved."""
    while (inner := _functorch.unwrap_if_dead(tensor)) is not tensor:
        tensor = inner
    return tensor


def vmap_levels(tensor: Tensor) -> set[int]:
    """Those for which it has a value in each lane."""
    levels = set()
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            levels.add(_functorch.maybe_get_level(tensor))
        tensor = _functorch.get_unwrapped(tensor)
    return levels


def is_refused_by_vmap(error: RuntimeError) -> bool:
    """Whether it is what `vmap` raises for an `if` on lanes, or for a write of lanes to a tensor that has none."""
    text = str(error)
    return ("vmap" in text and "randomness" not in text) or "doesn't match the broadcast shape" in text


@contextlib.contextmanager
def vmap_fallback_off() -> Iterator[None]:
    """An operator without a batching rule then raises, and is not called once for each lane."""
    before = _functorch._is_vmap_fallback_enabled()
    _functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        _functorch._set_vmap_fallback_enabled(before)


# `autograd.grad(is_grads_batched=True)` and `autograd.functional` vectorize with an older `vmap`.

is_legacy_batched = _functorch.is_legacy_batchedtensor


def legacy_level(tensor: Tensor) -> int | None:
    """None if it has lanes at several. The thread that runs backward need not know which levels are open."""
    return next((n for n in range(8) if not is_legacy_batched(torch._remove_batch_dim(tensor, n, 1, 0))), None)


def legacy_unbatch(tensor: Tensor, level: int) -> tuple[Tensor, int | None]:
    return (torch._remove_batch_dim(tensor, level, 1, 0), 0) if is_legacy_batched(tensor) else (tensor, None)


def legacy_batch(tensor: Tensor, dim: int | None, level: int) -> Tensor:
    return tensor if dim is None else torch._add_batch_dim(tensor, dim, level)


def legacy_vmap_off() -> contextlib.AbstractContextManager[object]:
    return _native._ExcludeDispatchKeyGuard(_native.DispatchKeySet(_native._parse_dispatch_key("VmapMode")))


def forward_mode_is_on() -> bool:
    """`no_grad` leaves it on. `inference_mode`, and the `forward` of a `Function`, switch it off."""
    return torch._C._is_fwd_grad_enabled()


@contextlib.contextmanager
def forward_mode() -> Iterator[None]:
    """Levels do not nest, so one that is open is used."""
    with contextlib.nullcontext() if in_dual_level() else forward_ad.dual_level(), set_forward_mode(True):
        yield


@contextlib.contextmanager
def dual_level_hidden() -> Iterator[None]:
    """Some kernels for writes in place print a tensor while they choose an overload. Inside a level that fails."""
    if (level := forward_ad._current_level) < 0:
        yield
        return
    forward_ad._current_level = -1
    try:
        yield
    finally:
        forward_ad._current_level = level


def keeps_graph() -> bool:
    """Whether the backward that is running has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def has_saved_tensor_hooks() -> bool:
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(True))


def raises_in_backward(tensor: Tensor) -> bool:
    """Whether it comes from a backward that is `once_differentiable`."""
    return tensor.grad_fn is not None and tensor.grad_fn.name() == "torch::autograd::Error"


def saved_values(node: Any) -> tuple[object, ...]:
    """The tensors and numbers that one of autograd's nodes holds for its backward."""
    return tuple([getattr(node, name) for name in _saved_names(node.__class__)])


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_saved_")]


def incoming_types(node: Any) -> list[tuple[list[int], torch.dtype]]:
    return [(like.shape, like.dtype) for like in node._input_metadata]
