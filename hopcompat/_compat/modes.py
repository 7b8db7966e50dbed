"""What surrounds a call: tracers, modes, hooks and settings."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad

from hopcompat._compat.names import private

_thread = threading.local()
_DEVICES = ("cpu", "cuda", "xla", "mps", "xpu", "hpu", "ipu", "mtia", "maia", "privateuseone")
_AUTOCAST = [kind for kind in _DEVICES if torch.amp.autocast_mode.is_autocast_available(kind)]


def fake_mode() -> Any:
    """The active fake tensor mode, or None."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)


def is_tracing() -> bool:
    """Whether this thread's operators go to a tracer below Dynamo: AOTAutograd, export, `make_fx` or our own."""
    if not torch._C._len_torch_dispatch_stack():
        return False
    return fake_mode() is not None or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_exporting() -> bool:
    # torch's flag is one for all threads.
    return torch.compiler.is_exporting() and fake_mode() is not None


def export_is_running() -> bool:
    """`torch.compiler.is_exporting()`, for code that Dynamo traces. On 2.9 it takes that for true in `compile` too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_compiling() -> bool:
    """Whether the graph being traced stays in this process, so that it may hold operators of ours."""
    return fake_mode() is not None and not torch.compiler.is_exporting()


in_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def profiled(name: str) -> contextlib.AbstractContextManager[object]:
    """A range in the profile. A tracer would record it as a call."""
    return torch.profiler.record_function(name) if runs_for_real() else contextlib.nullcontext()


def is_transformed() -> bool:
    """Whether a `torch.func` transform or a forward-mode level is around."""
    return torch._C._are_functorch_transforms_active() or in_dual_level()


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def runs_for_real() -> bool:
    """Whether operators compute values, under no tracer."""
    return not (torch._C._is_tracing() or (torch._C._len_torch_dispatch_stack() and is_tracing()))


def is_undisturbed() -> bool:
    """Whether no tracer, mode, transform or `autograd.Function` is around."""
    native = torch._C
    return not (
        native._len_torch_dispatch_stack()
        or native._len_torch_function_stack()
        or native._is_tracing()
        or native._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or not (native._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    )


def function_modes() -> list[Any]:
    """From the outermost."""
    count = torch._C._len_torch_function_stack()
    return [torch._C._get_function_stack_at(i) for i in range(count)] if count else []


@contextlib.contextmanager
def function_modes_off(is_hidden: Callable[[Any], bool]) -> Iterator[list[Any]]:
    """Gives the modes that it hides."""
    modes = function_modes()
    _set_function_modes([mode for mode in modes if not is_hidden(mode)])
    try:
        yield [*filter(is_hidden, modes)]
    finally:
        _set_function_modes(modes)


def _set_function_modes(modes: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


SETTINGS = (
    *("grad mode", "inference mode", "being under a transform", "the default dtype", "the default device", "autocast"),
    *("deterministic algorithms", "attention's fast path", "oneDNN", "cuDNN", "flash attention"),
    *("memory-efficient attention", "cuDNN's attention", "plain attention", "the precision of products"),
    *("the precision of convolutions", "the precision of recurrent layers"),
)


def settings() -> tuple[object, ...]:
    """The values of the `SETTINGS`, which change the operators that a body calls. Each warm call reads them."""
    native = torch._C
    has_autocast = native._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        native._are_functorch_transforms_active() or forward_ad._current_level >= 0,
        torch.get_default_dtype(),
        native._len_torch_function_stack() and [getattr(mode, "device", None) for mode in function_modes()],
        has_autocast
        and [(kind, torch.get_autocast_dtype(kind)) for kind in _AUTOCAST if torch.is_autocast_enabled(kind)],
        native._get_deterministic_algorithms(),
        torch.backends.mha._is_fastpath_enabled,
        native._get_mkldnn_enabled(),
        native._get_cudnn_enabled(),
        native._get_flash_sdp_enabled(),
        native._get_mem_efficient_sdp_enabled(),
        native._get_cudnn_sdp_enabled(),
        native._get_math_sdp_enabled(),
        native._get_fp32_precision_getter("cuda", "matmul"),
        native._get_fp32_precision_getter("cuda", "conv"),
        native._get_fp32_precision_getter("cuda", "rnn"),
    )


@contextlib.contextmanager
def outer_modes_off() -> Iterator[None]:
    """Hide what follows from every tracer around it. The default device stays."""
    device = private("DeviceContext")
    with function_modes_off(lambda mode: not isinstance(mode, device)), private("disable_dispatch_modes")() as off:
        before = getattr(_thread, "suspended", ())
        _thread.suspended = (*before, *off)
        try:
            yield
        finally:
            _thread.suspended = before


def suspended_modes() -> tuple[Any, ...]:
    """The dispatch modes that `outer_modes_off` is hiding."""
    return getattr(_thread, "suspended", ())


def forget_other_threads() -> None:
    """In a forked child: free Dynamo's lock, and clear the flags by which torch notes that some thread has a mode."""
    private("compile_lock")._at_fork_reinit()
    flags = vars(torch.utils._python_dispatch)
    flags.update({name: False for name in flags if name.startswith("_is_in_") and flags[name] is True})


def symint(shape_env: Any, symbol: Any) -> Any:
    """The symbolic number for a sympy symbol."""
    examples = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    if symbol in examples:  # Without its example value, Inductor could not guard on it.
        return shape_env.create_symintnode(symbol, hint=int(examples[symbol]))
    # A size that depends on the data is renamed in each trace. Take the first that the graph knows, from forward.
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    traced = (node.meta.get("val") for node in (mode.tracer.graph.nodes if mode else ()))
    found = (value for value in traced if isinstance(value, torch.SymInt) and value.node.expr == symbol)
    return next(found, shape_env.create_symintnode(symbol, hint=None))


def allow_item_in_this_compilation() -> None:
    """Inductor turns a scan into a loop that calls `.item()`, which on 2.9 it may trace only if the user said so."""
    shape_env = getattr(fake_mode(), "shape_env", None)
    if shape_env is not None and not shape_env.allow_scalar_outputs:
        shape_env.settings = dataclasses.replace(shape_env.settings, allow_scalar_outputs=True)


@contextlib.contextmanager
def saved_tensor_hooks_off() -> Iterator[list[Any]]:
    """Those of a surrounding `checkpoint` or `save_on_cpu` are for real tensors, not for a trace's."""
    packers = []
    with contextlib.ExitStack() as stack:
        while hooks := private("top_saved_hooks")(True):
            private("pop_saved_hooks")()
            stack.callback(private("push_saved_hooks"), *hooks)
            packers.append(hooks[0])
        yield packers


def in_checkpoint() -> bool:
    """Whether `torch.utils.checkpoint`, without `use_reentrant`, is running or recomputing its function."""
    hooks = private("top_saved_hooks")(True)
    return bool(hooks) and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def count_saved_tensor_hooks() -> int:
    with saved_tensor_hooks_off() as packers:
        return len(packers)


def wrap_recomputation(wrap: Callable[[Any], Any], outside: int = 0) -> None:
    """Put `wrap`, once, around what backward will call for each running `checkpoint` within that many hooks."""
    with saved_tensor_hooks_off() as packers:
        inner = packers[::-1][outside:]
        for frame in [cell.cell_contents for packer in inner for cell in getattr(packer, "__closure__", None) or ()]:
            if hasattr(frame, "recompute_fn") and not hasattr(frame, "hopcompat"):
                frame.recompute_fn, frame.hopcompat = wrap(frame.recompute_fn), True


@contextlib.contextmanager
def checkpoint_mode_off() -> Iterator[None]:
    """Selective checkpointing, which 2.16 uses for every compiled `checkpoint`, has no rule for the stock loops."""
    with contextlib.ExitStack() as stack:
        while type(private("current_dispatch_mode")()).__module__ == "torch.utils.checkpoint":
            stack.enter_context(private("pop_dispatch_mode")())
        yield


def functionalization_on() -> Any:
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False)


@contextlib.contextmanager
def assignment_hook_off() -> Iterator[None]:
    """Export watches assignments to buffers through a global hook, which fails on a tensor of another trace."""
    removed = remove_assignment_hooks()
    try:
        yield
    finally:
        torch.nn.modules.module._global_buffer_registration_hooks.update(removed)


def remove_assignment_hooks() -> dict[int, Any]:
    """Up to 2.11 an export that fails leaves its hook behind, and Dynamo then fails on every assignment to a buffer."""
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    keys = [key for key, hook in hooks.items() if getattr(hook, "__name__", "") == "_map_assigned_buffer_to_proxy"]
    return {key: hooks.pop(key) for key in keys}


@contextlib.contextmanager
def full_precision(device: str) -> Iterator[None]:
    """No TF32 and no bfloat16 in place of float32."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as stack:
        # torch refuses to read its older switches once the newer ones disagree with them.
        for holder in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn) if device == "cuda" else ():
            stack.callback(setattr, holder, "fp32_precision", holder.fp32_precision)
            holder.fp32_precision = "ieee"
        if device == "cpu" and backends.mkldnn.matmul.fp32_precision not in ("none", "ieee"):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        if device == "xla":
            xla = importlib.import_module("torch_xla")._XLAC
            stack.callback(xla._xla_set_mat_mul_precision, xla._xla_get_mat_mul_precision())
            xla._xla_set_mat_mul_precision("highest")
        yield
