"""Decides between plain Python and the lowering. Everything here is traced by Dynamo too."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from hopcompat import _compat, _trees
from hopcompat._call import Request, Tree
from hopcompat._compat.transforms import is_refused_by_vmap, vmap_levels
from hopcompat._context import Programs, Under, checkpoints_outside, lower_in_recomputation, setting, switches
from hopcompat._errors import HopCompatError, warn_uncompiled
from hopcompat._operators import vmap_norms
from hopcompat._state import function_modes

P = ParamSpec("P")
T = TypeVar("T")

_CPU = torch.device("cpu")
_UNREAD = "Dynamo cannot read its body, or the function around it. `hopcompat.compile` compiles it all the same"
_DISABLED = "`torch.compiler.disable`, or a `checkpoint` with `use_reentrant=True`, is around it"


class _UnderVmap(threading.local):
    """About the operators that are running in plain eager mode under a transform."""

    depth = 0
    programs: Programs | None = None  # of what they have lowered
    failure: RuntimeError | None = None  # of the one that is being tried again


_eager = _UnderVmap()


def operator(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, except where fx or Dynamo meets it."""

    @functools.wraps(function)
    def routed(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_dynamo_compiling():
            if switches.programs is None and not _compat.in_dual_level():
                return function(*args, **kwargs)
            # Under `hopcompat.compile`, Dynamo compiles the code around an operator and never reads a body.
            # In forward mode it would take the results for tensors without tangents.
            _compat.graph_break("hopcompat runs this operator itself")
        elif switches.diversion is not None:
            return cast(T, switches.diversion(routed, args, kwargs))
        elif _is_compiled_plainly():
            switches.after_break = True
            try:
                return function(*args, **kwargs)
            finally:
                switches.after_break = False
        elif _compat.frame_callback() is None and not _compiles_without_dynamo(function.__name__):
            if not _compat.in_func_transform() or _compat.is_tracing():
                return function(*args, **kwargs)
            with vmap_norms.mended():
                call = functools.partial(function, *args, **kwargs)
                return _in_python_if_possible(call) if switches.lowered is None else call()
        return _compat.without_dynamo(_after_break, function, args, kwargs)

    _compat.never_a_frame(routed)
    return routed


def _in_python_if_possible(call: Callable[[], T]) -> T:
    """Torch's `vmap` has no `if` on lanes, and cannot write them into a carry that starts without."""
    _eager.depth += 1
    try:
        return call()
    except RuntimeError as error:
        if isinstance(error, HopCompatError) or not is_refused_by_vmap(error):
            raise
        _eager.failure = error
        with setting(lowered=True):
            return call()
    finally:
        _eager.depth, _eager.failure = _eager.depth - 1, None
        _eager.programs = _eager.programs if _eager.depth else None


def _is_compiled_plainly() -> bool:
    """Whether `hopcompat.compile` is around the operator, and nothing else that needs a thought."""
    if (programs := switches.programs) is None or switches.after_break or switches.lowered is not None:
        return False
    return _compat.frame_callback() is None and _compat.is_undisturbed() and not _compat.is_disabled(programs.entry)


def _compiles_without_dynamo(label: str) -> bool:
    """Whether `hopcompat.compile` takes an operator around which Dynamo is not running."""
    if (programs := switches.programs) is None or switches.after_break or _compat.is_tracing():
        return False
    if not _compat.is_disabled(since=programs.entry):
        return True
    if not _compat.in_checkpoint():
        warn_uncompiled(label, _DISABLED)
        return False
    # Backward runs the function again, and must find the same tensors saved.
    _compat.wrap_recomputation(functools.partial(Under, {"programs": programs}))
    return True


def _after_break(function: Callable[..., T], args: tuple[object, ...], kwargs: dict[str, object]) -> T:
    """Dynamo does not read this body. We do, and the loop stays rolled."""
    before = switches.after_break, switches.checkpoints_outside
    switches.checkpoints_outside, switches.after_break = checkpoints_outside(), True
    try:
        if not _compat.in_func_transform():
            return function(*args, **kwargs)
        with vmap_norms.mended():
            return function(*args, **kwargs)
    finally:
        switches.after_break, switches.checkpoints_outside = before


def device_of(trees: Sequence[object], functions: Sequence[object]) -> torch.device:
    """Where an operator's Python numbers and its index go: to the accelerator that its tensors are on, if any.

    Where its own tensors do not tell, those that its functions close over do. A number stays on the host if one with
    dimensions is there too, since only a 0-d tensor on the host mixes with both.
    """
    is_on_host = False
    for tree in trees:
        for value in [tree] if isinstance(tree, Tensor) else _trees.leaves(tree):
            if isinstance(value, Tensor):
                if not value.is_cpu:
                    return value.device
                is_on_host = is_on_host or value.ndim > 0
    if torch.compiler.is_dynamo_compiling():
        return _CPU
    if "torch_xla" not in sys.modules and (is_on_host or not _uses_accelerator()()):
        return _CPU
    from hopcompat._state.snapshot import Snapshot

    tensors = Snapshot(functions).tensors
    with _compat.disable_torch_function():
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu and not tensor.is_meta), _CPU)
        # A Python loop over closed-over XLA tensors would be unrolled into the lazy graph.
        if device.type == "xla" or not (is_on_host or any(tensor.is_cpu and tensor.dim() for tensor in tensors)):
            return device
    return _CPU


@functools.cache
def _uses_accelerator() -> Callable[[], bool]:
    """The function that says whether this process may have put a tensor on an accelerator."""
    device = torch.accelerator.current_accelerator()
    return bool if device is None else getattr(torch.get_device_module(device), "is_initialized", lambda: True)


def lowers(device: torch.device, checkpoints: int | None = None) -> bool:
    if torch.compiler.is_dynamo_compiling():
        return True
    wanted = switches.lowered
    if wanted is None:
        # A reentrant checkpoint runs the loop again with grad, and both runs must draw the same numbers.
        wanted = checkpoints is not None and (torch.is_grad_enabled() or _compat.in_function_forward())
    return wanted or switches.after_break or device.type == "xla" or _compat.is_tracing() or torch.jit.is_tracing()


def differs_by_lane(selector: Tensor) -> bool:
    """Python cannot branch on such a tensor, so under `vmap` even plain eager mode lowers."""
    return _compat.in_func_transform() and bool(vmap_levels(selector))


def lower(request: Request) -> tuple[list[Tensor], Tree]:
    """The final carries, and the functions' result: stacked for a scan."""
    if torch.compiler.is_dynamo_compiling():
        from hopcompat._interop import dynamo

        return dynamo.lower(request.build())
    if switches.programs is not None and switches.hooks_outside is None and _compat.is_undisturbed():
        return switches.programs.call(request)
    if function_modes.are_active():
        return function_modes.beneath(lower, request)
    if (switches.hooks_outside is not None or _compat.in_function_forward()) and _compat.runs_for_real():
        lower_in_recomputation()
    if switches.programs is not None and _compat.runs_for_real():
        return switches.programs.call(request)
    from hopcompat._program import transform_eager
    from hopcompat._program.execute import execute
    from hopcompat._program.stage import stage

    if _eager.failure is not None and _compat.runs_for_real():
        return transform_eager.after_failure(request, _eager.failure)
    if _eager.depth > 1 and _compat.runs_for_real():
        _eager.programs = _eager.programs or transform_eager.programs()
        return _eager.programs.call(request)
    staged = stage(request.build())
    if switches.after_break and not _compat.is_tracing() and staged.program.cause is None:
        warn_uncompiled(staged.program.label, _UNREAD)
    return execute(staged.program, staged.arguments)
