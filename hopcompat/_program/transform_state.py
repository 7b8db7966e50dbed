"""State under a transform. The transform must see each write, and cannot follow every one."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

from hopcompat import _compat
from hopcompat._compat.transforms import vmap_levels
from hopcompat._errors import StateError, fail
from hopcompat._program.program import Arguments, Input, Program
from hopcompat._trace.variables import Role


def check_state(program: Program, arguments: Arguments, new: dict[Input, Tensor]) -> None:
    """Another attribute or variable may be given a tensor with lanes, as it may in Python."""
    places = zip(arguments.places, program.assigned)
    shared = tuple(place.name for place, (form, _) in places if place.is_buffer or form.kinds)
    for target, value in new.items():
        if target.role in (Role.CAPTURED, Role.LAYER) or (target.role is Role.REBOUND and target.name in shared):
            _check_lanes(target.name, arguments.tensors[target.sources[0]], value)


def _check_lanes(name: str, old: Tensor, new: Tensor) -> None:
    if vmap_levels(new) - vmap_levels(old):
        fail(
            StateError,
            f"Under `vmap`, the body gives `{name}` another value in each lane, but the lanes share it.\n"
            "Give each lane a copy and pass the copies to `vmap`, as `torch.func.stack_module_state` and "
            "`functional_call` do, or make it a carry.",
        )


def write(name: str, target: Tensor, value: Tensor, quiet: bool) -> None:
    tracked = _compat.tracked_layer(target)
    hidden = tuple([t for t in (target, _compat.func_unwrapped(target)) if quiet and not t.is_inference()])
    try:
        with (
            _compat.preserve_version(hidden),
            torch.no_grad() if tracked.requires_grad and tracked.is_leaf else contextlib.nullcontext(),
        ):
            target.copy_(value)
    except RuntimeError as error:
        if "captured Tensor" not in str(error):
            raise
        fail(
            StateError,
            f"The body writes `{name}`, which `torch.func` forbids for a tensor from outside its function.\n"
            "Pass it to that function as an argument, or clone it there. `functional_call` puts it in place.",
        )
